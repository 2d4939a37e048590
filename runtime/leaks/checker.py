"""Follows the calls of the modules that an expectation is aimed at."""

from __future__ import annotations

import collections
import contextlib
import fnmatch
import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.config import settings_for
from gradlint.core.expectations import (
    FAILED,
    NOT_CHECKED,
    Expectation,
    ExpectationResult,
    note_answer,
)
from gradlint.core.monitor import Monitor
from gradlint.core.options import TraceOptions
from gradlint.results.process import Results
from gradlint.runtime import internals
from gradlint.runtime.internals.dtypes import is_inexact
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.leaks.axes import inputs_of, tensors_of
from gradlint.runtime.leaks.judging import judge, rule_of
from gradlint.runtime.leaks.shadow import Activation, Shadow
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.recorder import Recorder, is_capturing
from gradlint.runtime.replay.isolation import neutral_settings
from gradlint.runtime.sites import hide_own_frames, summarise
from gradlint.runtime.source.declarations import Declarations

_CALLS_PER_SHAPE = 3
"""A branch that starts at zero shows its leak only after an update."""
_MOST_CALLS = 12
_COMPILED = "modules inside compiled code cannot be followed; run with TORCH_COMPILE_DISABLE=1"
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


@dataclass(eq=False)
class _Visit:
    name: str
    expectations: list[Expectation]
    shadow: Shadow = field(default_factory=Shadow)
    failure: str | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.root: Module | None = None
        self.paths: dict[int, str] | None = None
        self.visits: list[_Visit] = []


class LeakChecker:
    def __init__(
        self, options: TraceOptions, results: Results, monitor: Monitor, recorder: Recorder
    ) -> None:
        # A kind that is given outright replaces the configuration's.
        given = {each.kind for each in options.expectations}
        configured = settings_for(options.root or ".").expectations
        asked = [*options.expectations, *(each for each in configured if each.kind not in given)]
        results.expectations = {each: {} for each in asked}
        self._results, self._monitor, self._recorder = results, monitor, recorder
        self._declarations = Declarations(options)
        self._thread = _Thread()
        self._calls = WeakIdKeyDictionary()

    def install(self, patches: Patches) -> None:
        if not self._results.expectations:
            return
        call, observe = getattr(*internals.module_call_slot()), self._recorder.observe

        @internals.never_compiled
        def call_module(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return call(module, *args, **kwargs)
            compiler = internals.set_compiler(None)
            internals.set_compiler(compiler)
            if compiler is not None:
                return call(module, *args, **kwargs)
            try:
                return self._call(call, module, args, kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise

        patches.set(*internals.module_call_slot(), call_module)
        patches.set(self._recorder, "observe", functools.partial(self._observe, observe))

    def _call(self, call: Callable[..., Any], module: Module, args: Any, kwargs: Any) -> Any:
        thread, recorder = self._thread, self._recorder
        if recorder.is_paused or internals.in_backward() or internals.is_being_traced():
            return call(module, *args, **kwargs)
        is_outermost, visit = thread.root is None, None
        if is_outermost:
            thread.root, thread.paths = module, None
        try:
            if visit := self._begin(module, args, kwargs):
                thread.visits.append(visit)
            result = call(module, *args, **kwargs)
            if visit:
                self._conclude(visit, module, result)
            return result
        finally:
            if visit:
                thread.visits.remove(visit)
            if is_outermost:
                thread.root = None

    def _names(self, module: Module) -> tuple[str, str]:
        """A module's path, with and without the outermost module's class."""
        thread = self._thread
        assert thread.root is not None
        if module is thread.root:
            return type(module).__name__, ""
        if thread.paths is None:
            thread.paths = {id(each): path for path, each in thread.root.named_modules()}
        path = thread.paths.get(id(module), type(module).__name__)
        return f"{type(thread.root).__name__}.{path}", path

    def _begin(self, module: Module, args: Any, kwargs: Any) -> _Visit | None:
        # A reentrant checkpoint trains with gradients off.
        is_training = torch.is_grad_enabled() or self._recorder.thread.scope is not None
        if not is_training or torch.is_inference_mode_enabled():
            return None
        if internals.transforms_active() or is_capturing():
            return None
        name, path = self._names(module)
        aliases = (name, path, _WRAPPERS.sub("", path), type(module).__name__)
        aimed = [
            each
            for each, answers in self._results.expectations.items()
            if (
                any(fnmatch.fnmatchcase(alias, each.module) for alias in aliases)
                if each.module
                else module is self._thread.root
            )
            and answers.get(name) != ExpectationResult(FAILED)
        ]
        calls = self._calls.setdefault(module, collections.Counter()) if aimed else None
        if calls is None or calls.total() >= _MOST_CALLS:
            return None
        visit = _Visit(name, aimed)
        with self._aside(visit):
            inputs = list(inputs_of(module, args, kwargs))
            shapes = tuple(tensor.shape for _, tensor in inputs)
            if calls[shapes] >= _CALLS_PER_SHAPE:
                return None
            calls[shapes] += 1
            for label, tensor in inputs:
                visit.shadow.add_input(label, tensor)
        return visit

    def _observe(
        self,
        observe: Callable[..., Any],
        callee: Callee,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *rest: Any,
        **options: Any,
    ) -> Any:
        visits = [visit for visit in self._thread.visits if visit.failure is None]
        is_hidden = internals.transforms_active() or internals.in_backward()
        if callee.is_pure and self._thread.root is None and not is_hidden:
            self._note_compiled(callee, args)
        if not visits or is_hidden or self._recorder.is_paused or internals.is_being_traced():
            return observe(callee, args, kwargs, *rest, **options)
        # The program's own code is never run again: the ops inside it come here one by one.
        is_op, twins = callee.kind in (Kind.BUILTIN, Kind.OPERATOR), {}
        for visit in visits if is_op else ():
            with self._aside(visit):
                site = self._recorder.sites.current()
                twins[visit] = visit.shadow.mirror(callee, args, kwargs, site)
        result = observe(callee, args, kwargs, *rest, **options)
        for visit in visits:
            with self._aside(visit):
                shadow = visit.shadow
                if visit in twins:
                    shadow.adopt(callee, args, kwargs, result, twins[visit])
                elif not is_op and _loses_track(shadow, callee, (args, kwargs), result):
                    shadow.blind_spot = f"the ops inside `{callee.name}` cannot be followed"
        return result

    def _note_compiled(self, graph: Callee, args: Sequence[Any]) -> None:
        """A compiled function may hold the outermost module, whose call is then never seen."""
        has_weights = any(isinstance(each, torch.nn.Parameter) for each in args)
        if has_weights and torch.is_grad_enabled() and not self._recorder.is_paused:
            for expectation, answers in self._results.expectations.items():
                if not expectation.module:
                    note_answer(answers, graph.name, ExpectationResult(NOT_CHECKED, _COMPILED))

    def _conclude(self, visit: _Visit, module: Module, result: object) -> None:
        for expectation in visit.expectations:
            answer, finding, outputs = None, None, []
            if visit.failure is None:
                with self._aside(visit):
                    twins = map(visit.shadow.twin_of, tensors_of(result))
                    outputs = [Activation.of(t) for t in twins if t is not None and t.requires_grad]
                    with neutral_settings():
                        answer, finding = judge(expectation, visit.name, visit.shadow, outputs)
            answer = answer or ExpectationResult(NOT_CHECKED, visit.failure or "")
            is_criterion = not expectation.module and type(module).__name__.endswith("Loss")
            if is_criterion and answer.status == NOT_CHECKED:
                continue
            with self._recorder.bookkeeping():
                note_answer(self._results.expectations[expectation], visit.name, answer)
                if finding and not self._declarations.silence(rule_of(expectation), finding, None):
                    self._results.add((finding.code, finding.path, finding.line), finding)
                self._monitor.changed()

    @contextlib.contextmanager
    def _aside(self, visit: _Visit) -> Iterator[None]:
        """Work that the program must not notice. An op may fail on the twins alone."""
        try:
            with (
                self._recorder.paused(),
                internals.unobserved(),
                internals.outside_dispatch_modes(),
                internals.outside_saved_tensor_hooks(),
                torch.inference_mode(False),
                torch.enable_grad(),
            ):
                yield
        except Exception as error:
            visit.failure = visit.failure or f"it could not be followed ({summarise(error)})"


def _loses_track(shadow: Shadow, callee: Callee, arguments: object, result: object) -> bool:
    """As in compiled code, or a Function that launches a kernel of its own."""
    results = [each for each in tensors_in(result) if is_inexact(each)]
    is_fed = callee.kind is Kind.REGION or shadow.follows(tensors_in(arguments))
    return is_fed and bool(results) and not shadow.follows(results)
