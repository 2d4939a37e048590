"""`torch.compile`: dynamo must never see the tracer, and each graph is one call with a twin."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.fx import Proxy

from gradlint.launch.import_hooks import when_imported
from gradlint.runtime import internals
from gradlint.runtime.hooks.patches import Patches
from gradlint.runtime.record.callee import Callee, Kind, torch_callee
from gradlint.runtime.record.recorder import Recorder
from gradlint.runtime.sites import Origin, origin_of
from gradlint.runtime.trees import replace_leaves, tensors_in
from gradlint.runtime.twins import graphs
from gradlint.runtime.twins.pairing import Twins

_FUNCTIONS = "gradlint_functions"
_traces: list[Twins] = []
"""Dynamo caches compiled graphs beyond any one trace, so they look the present one up."""


def intercept_compilation(patches: Patches, twins: Twins) -> None:
    def patch(_: ModuleType) -> None:
        _hide_from_frames(patches, twins.recorder)
        _record_graphs(patches)

    _traces.append(twins)
    patches.callback(_traces.remove, twins)
    patches.callback(when_imported(internals.DYNAMO, patch))


class _Entered(threading.local):
    def __init__(self) -> None:
        self.frames: list[tuple[FrameType, list[Any]]] = []
        """Compiled and excluded functions in turn, each with the modes that were on before it."""


def _hide_from_frames(patches: Patches, recorder: Recorder) -> None:
    owner, name = internals.frame_switch_slot()
    switch, entered = getattr(owner, name), _Entered()

    @internals.never_compiled
    def switch_and_hide(callback: object) -> Any:
        # Such a function calls the switch twice: on its way in, and on its way out.
        caller, frames = sys._getframe(1), entered.frames
        if frames and caller is frames[-1][0]:
            modes = frames.pop()[1]
            internals.swap_modes(lambda _: modes)
        elif len(frames) % 2 == 0:
            if callback is not None and internals.is_compile_wrapper(caller):
                recorder.wake()
                modes = internals.swap_modes(lambda on: [m for m in on if m is not recorder])
                frames.append((caller, modes))
        elif recorder in frames[-1][1] and _is_programs(internals.excluded_in(caller)):
            frames.append((caller, internals.swap_modes(lambda on: [*on, recorder])))
        return switch(callback)

    patches.set(owner, name, switch_and_hide)


def _is_programs(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and origin_of(code.co_filename) in (Origin.USER, Origin.PACKAGE)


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
        if not _traces:
            return self._compiled(*args, **kwargs)
        twins, graph, twin = _traces[-1], self._graph, None
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(args)):
            plain = functools.partial(graphs.run_eagerly, graph, twins.recorder.sites)
            twin = twins.run(self._callee, plain, args, kwargs, self._functions)
        result = twins.recorder.observe(self._callee, args, kwargs, run=self._compiled)
        twins.pair(twin, result, shares_lineage=True)
        return result
