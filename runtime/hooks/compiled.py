"""`torch.compile`: dynamo must never see the tracer, and each graph is one call with a twin."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.fx import Proxy

from gradlint.core.import_hooks import when_imported
from gradlint.runtime import internals
from gradlint.runtime.compiled import graphs
from gradlint.runtime.compiled.pairing import Twins
from gradlint.runtime.hooks import regions
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.record.callee import Callee, Kind, torch_callee
from gradlint.runtime.record.recorder import Recorder
from gradlint.runtime.replay.sandbox import is_sandboxed

_RUNTIME = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FUNCTIONS = "gradlint_functions"
_traces: list[Twins] = []
"""Dynamo caches compiled graphs beyond any one trace, so they look the present one up."""


def intercept_compilation(patches: Patches, twins: Twins) -> None:
    def patch(_: ModuleType) -> None:
        _hide_from_dynamo(patches, twins.recorder)
        _record_graphs(patches)

    _traces.append(twins)
    patches.callback(_traces.remove, twins)
    patches.callback(when_imported(internals.DYNAMO, patch))


def _hide_from_dynamo(patches: Patches, recorder: Recorder) -> None:
    """The recorder stays on for what dynamo leaves to Python, but is not traced or guarded."""
    switch = getattr(*internals.frame_switch_slot())
    convert = getattr(*internals.frame_converter_slot())

    @internals.never_compiled
    def wake_and_switch(callback: object) -> Any:
        if callback is not None and internals.is_compile_wrapper(sys._getframe(1)):
            recorder.wake()
        return switch(callback)

    @functools.wraps(convert)
    def convert_unseen(converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        # Code that dynamo leaves to Python calls the hooks. A transform's may be the very
        # function that the program compiles, and stands aside by itself.
        path = frame.f_code.co_filename
        if path.startswith(_RUNTIME) and path != regions.__file__:
            return internals.frame_left_to_python()
        with internals.without_mode(recorder):
            return convert(converter, frame, *args, **kwargs)

    internals.never_compiled(Recorder.__torch_function__, nor_its_callees=True)
    patches.set(*internals.frame_switch_slot(), wake_and_switch)
    patches.set(*internals.frame_converter_slot(), convert_unseen)
    patches.set(*internals.mode_guard_slot(), internals.mode_guard_ignoring(Recorder))


def _record_graphs(patches: Patches) -> None:
    owner, name = internals.graph_compiler_slot()
    compile_graph = getattr(owner, name)
    trace_apply = getattr(*internals.traced_apply_slot())

    def trace_and_note(variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        result = trace_apply(variable, translator, args, kwargs)
        # Without the note, the graph only has no twin.
        with contextlib.suppress(Exception):
            _note_application(variable.fn_cls, args, result)
        # On the graph that is being built, so that an abandoned attempt takes its notes along.
        vars(translator.output).setdefault(_FUNCTIONS, set()).add(variable.fn_cls)
        return result

    @functools.wraps(compile_graph)
    def compile_and_wrap(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        captured = graphs.copy_of(graph)
        compiled = compile_graph(output, graph, *args, **kwargs)
        if not callable(compiled):
            return compiled
        return _RecordedGraph(
            captured, compiled, _custom_in(captured, vars(output).get(_FUNCTIONS, ()))
        )

    patches.set(*internals.traced_apply_slot(), trace_and_note)
    patches.set(owner, name, compile_and_wrap)


def _note_application(function: type, args: Sequence[Any], result: Any) -> None:
    """So that the twin applies the user's own class, and not the stand-in that dynamo traced."""
    results: list[Any] = []
    replace_leaves(internals.traced_value(result), Proxy, lambda each: results.append(each.node))
    (node,) = {source for each in results for source in each.all_input_nodes}
    given = tuple(map(internals.traced_value, args))
    if internals.is_applied_in_graph(node.target):
        named = replace_leaves(given, Proxy, lambda each: graphs.NodeName(each.node.name))
        node.meta[graphs.APPLIES] = (function, named, [each.name for each in results])


def _custom_in(graph: Any, functions: Iterable[type]) -> tuple[Callee, ...]:
    targets = {node.target for node in graph.graph.nodes if internals.schema_of(node.target)}
    operators = [callee for callee in map(torch_callee, targets) if callee.is_custom]
    return (*operators, *(Callee(each.__name__, Kind.FUNCTION, each, each) for each in functions))


class _RecordedGraph:
    """A graph has no Python side effects and takes all its weights as arguments, so it can be
    replayed eagerly, in float64."""

    def __init__(
        self, graph: Any, compiled: Callable[..., Any], applies: tuple[Callee, ...]
    ) -> None:
        self._graph, self._compiled, self._functions = graph, compiled, graphs.functions_in(graph)
        # It may be a CUDA graph, which owns its outputs' memory: a replay would overwrite them.
        exact = None if torch.cuda.is_initialized() else compiled
        self._callee = Callee(
            "a compiled graph", Kind.REGION, graph, exact=exact, is_pure=True, applies=applies
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._callee.exact is None and is_sandboxed():
            return self._graph(*args, **kwargs)
        if not _traces:
            return self._compiled(*args, **kwargs)
        twins, graph, twin = _traces[-1], self._graph, None
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(args)):
            plain = functools.partial(graphs.run_eagerly, graph, twins.recorder.sites)
            twin = twins.run(self._callee, plain, args, kwargs, self._functions)
        with internals.without_mode(twins.recorder):
            result = twins.recorder.observe(self._callee, args, kwargs, run=self._compiled)
        twins.pair(twin, result, shares_provenance=True)
        return result
