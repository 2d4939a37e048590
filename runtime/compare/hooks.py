"""Patches torch, so that an `Observer` is told what happens."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from gradlint.core.import_hooks import when_imported
from gradlint.runtime import internals
from gradlint.runtime.compare import randomness
from gradlint.runtime.compare.dataflow import SHAPE_ONLY
from gradlint.runtime.compare.observer import Observer
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record.engine import intercept_engine
from gradlint.runtime.sites import Origin, hide_own_frames, origin_of

_RUNTIME = os.path.dirname(os.path.dirname(__file__)) + os.sep
_WRITES = frozenset(
    """__setitem__ __iand__ __ior__ all_reduce broadcast all_gather all_gather_into_tensor
    reduce_scatter reduce_scatter_tensor all_to_all all_to_all_single recv""".split()
)
"""Ops that write to their first argument, although their names do not end in one underscore."""
_TENSOR_ATTRIBUTES = frozenset("data T mT H mH real imag".split())
_NO_RESULT = frozenset(
    """backward grad size dim numel stride item tolist numpy is_contiguous is_floating_point
    is_complex element_size data_ptr untyped_storage storage_offset retain_grad __len__ __bool__
    __repr__ __format__ __hash__ __deepcopy__ __reduce_ex__""".split()
)
"""Calls that compute nothing of the forward pass."""
COMPILED = "a compiled graph"


def install(observer: Observer) -> Patches:
    """Closing the result undoes it."""
    patches, mode = Patches(), _OpMode(observer)
    modes = [mode, *[randomness.WithoutDropout()] * observer.plan.without_dropout]
    randomness.seed_everything()
    _hook_modules(patches, observer)
    _hook_backward(patches, observer, modes)
    _StepHooks(observer).install(patches)
    hook_compiler = functools.partial(_hook_compiler, patches, observer, mode)
    patches.callback(when_imported(internals.DYNAMO, hook_compiler))
    internals.swap_modes(lambda stack: [*stack, *modes])
    patches.callback(internals.swap_modes, lambda stack: [m for m in stack if m not in modes])
    return patches


class _OpMode(TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, op = kwargs or {}, getattr(func, "__name__", "")
        try:
            if op == "__get__":
                op = getattr(getattr(func, "__self__", None), "__name__", "")
                if op not in _TENSOR_ATTRIBUTES:
                    result = func(*args, **kwargs)
                    if op == "grad" and _is_plain_code():
                        with self._observer.bookkeeping():
                            self._observer.note_gradient_of(args[0], result)
                    return result
            if op in _NO_RESULT or internals.is_being_traced():
                return func(*args, **kwargs)
            if op in ("__set__", "requires_grad_", "register_hook"):
                if _is_plain_code():
                    self._note_setting(op, func, args, kwargs)
                return func(*args, **kwargs)
            rate = randomness.dropout_rate(op, args, kwargs)
            return self.observe(op, func, args, kwargs, [rate] if rate else [])
        except BaseException as error:
            hide_own_frames(error)
            raise

    def _note_setting(
        self, op: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        observer, given = self._observer, [*args[1:], *kwargs.values()]
        name = func.__self__.__name__ if op == "__set__" else op
        with observer.bookkeeping():
            if name in ("grad", "data"):
                observer.note_write("an assignment", args[:1], is_gradient=name == "grad")
            elif name == "register_hook" and _is_the_programs(given[0]):
                observer.note_hook(args[0])
            elif name.startswith("requires_grad") and given == [False]:
                observer.note_frozen(args[0])

    def observe(
        self,
        op: str,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        rates: Sequence[float],
    ) -> Any:
        """`rates` are those of the dropouts that the call applies."""
        observer, inputs = self._observer, None
        is_write = op in _WRITES or (op.endswith("_") and not op.endswith("__"))
        tensors = [] if op.endswith(SHAPE_ONLY) else _plain_tensors((args, kwargs))
        with observer.bookkeeping():
            if is_write:
                observer.note_write(op, tensors)
            inputs = observer.before_op(op, tensors, rates, is_write=is_write)
        result = func(*args, **kwargs)
        with observer.bookkeeping():
            outputs = _plain_tensors(args[:1] if op in _WRITES else result)
            if not (is_write or kwargs.get("inplace") or "out" in kwargs):
                outputs = [each for each in outputs if all(each is not t for t in tensors)]
            is_random = bool(rates) or op in randomness.RANDOM_OPS
            observer.after_op(op, tensors, inputs, outputs, is_random=is_random, is_write=is_write)
        return result


def _is_plain_code() -> bool:
    return not (
        internals.is_being_traced() or internals.transforms_active() or internals.in_backward()
    )


def _plain_tensors(tree: Any) -> list[torch.Tensor]:
    """Without the wrappers of `torch.func`. Under `vmap` each holds the whole batch."""
    return [internals.layers_of(tensor)[-1] for tensor in tensors_in(tree)]


def _is_the_programs(hook: Any) -> bool:
    """FSDP and DDP register hooks of their own."""
    code = getattr(getattr(hook, "func", hook), "__code__", None)
    return code is None or origin_of(code.co_filename) is not Origin.PLUMBING


def _after(patches: Patches, owner: type, name: str, note: Callable[[Any], None]) -> None:
    """Tell `note` of the object, whenever the method has run on it."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def run_and_note(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            note(self)
        return result

    patches.set(owner, name, run_and_note)


def _hook_modules(patches: Patches, observer: Observer) -> None:
    def note(module: Module) -> None:
        with observer.bookkeeping():
            observer.places.note_module(module)

    for name in ("__init__", "__setstate__"):  # Copying and loading use the second.
        _after(patches, Module, name, note)


def _hook_backward(patches: Patches, observer: Observer, modes: list[Any]) -> None:
    def run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        names = ("roots", "gradients", "keep_graph", "create_graph", "inputs")
        given = dict(zip(names, args, strict=False)) | kwargs
        is_returned, inputs = not given.get("accumulate_grad"), tensors_in(given.get("inputs"))
        # A gradient that is differentiated again is a part of the forward pass.
        is_pass = not (
            internals.in_backward()
            or observer.is_updating
            or internals.is_being_traced()
            or (is_returned and given.get("create_graph"))
        )
        if is_pass:
            with observer.bookkeeping():
                observer.before_backward(*args[:2])
        elif internals.transforms_active() and not internals.is_being_traced():
            with observer.bookkeeping():
                observer.note_transformed_pass(_plain_tensors(args[0]))
        # `backward` took the modes off, but checkpoints run forward again inside it.
        with internals.modes(lambda stack: [*(m for m in stack if m not in modes), *modes]):
            result = run(*args, **kwargs)
        if is_pass:
            with observer.bookkeeping():
                pairs = list(zip(inputs, result, strict=False)) if is_returned else None
                observer.after_backward(pairs and [pair for pair in pairs if pair[0].is_leaf])
                for pair in pairs or ():
                    observer.note_gradient_of(*pair)
        return result

    intercept_engine(patches, run_backward)


class _StepHooks:
    """Hooks on optimiser steps.

    Where optimisers wrap each other, the outermost one's step counts.
    """

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._depth = 0
        self._overflowed = False

    def install(self, patches: Patches) -> None:
        patches.callback(register_optimizer_step_pre_hook(self._begin).remove)
        patches.callback(register_optimizer_step_post_hook(self._end).remove)
        _after(patches, Optimizer, "__init__", self._note_optimiser)
        _after(patches, LRScheduler, "step", self._note_scheduler)
        step = torch.amp.GradScaler.step

        @functools.wraps(step)
        def step_or_skip(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            seen = self._observer.steps_seen
            result = step(scaler, optimizer, *args, **kwargs)
            if self._observer.steps_seen == seen and not self._observer.log.at_backward:
                self._skipped(optimizer)
            return result

        patches.set(torch.amp.GradScaler, "step", step_or_skip)

    def _note_optimiser(self, optimiser: Optimizer) -> None:
        with self._observer.bookkeeping():
            self._observer.optimiser_built(optimiser)

    def _note_scheduler(self, _: LRScheduler) -> None:
        self._observer.scheduled = self._observer.places.line()

    def _skipped(self, optimiser: Optimizer) -> None:
        """A guided run takes the step after all, with the reference's gradients."""
        self._overflowed = True
        if self._observer.plan.guide:
            optimiser.step()
        else:
            self._take_gradients(optimiser)
        self._overflowed = self._observer.is_updating = False

    def _take_gradients(self, optimiser: Optimizer) -> None:
        if not self._observer.is_updating:
            with self._observer.bookkeeping():
                self._observer.before_step(optimiser, overflowed=self._overflowed)
            self._observer.is_updating = True

    def _begin(self, optimiser: Optimizer, args: Any, kwargs: Any) -> Any:
        _leave_compiled_code()
        self._depth += 1
        if self._depth > 1:
            return None
        if not any(map(callable, (*args[1:], *kwargs.values()))):
            return self._take_gradients(optimiser)

        def watched(argument: Any) -> Any:
            def closure(*args: Any, **kwargs: Any) -> Any:
                loss = argument(*args, **kwargs)
                self._take_gradients(optimiser)
                return loss

            return closure if callable(argument) else argument

        return (args[0], *map(watched, args[1:])), {k: watched(v) for k, v in kwargs.items()}

    def _end(self, optimiser: Optimizer, args: Any, kwargs: Any) -> None:
        _leave_compiled_code()
        self._depth -= 1
        if not self._depth:
            self._observer.is_updating = False


def _leave_compiled_code() -> None:
    """A compiled optimiser step must call the hooks for real, and not trace them."""
    if torch.compiler.is_compiling():
        sys.modules[internals.DYNAMO].graph_break()


def _hook_compiler(patches: Patches, observer: Observer, mode: _OpMode, _: ModuleType) -> None:
    """Dynamo never sees the mode, and the mode sees each compiled graph as one op."""
    convert = getattr(*internals.frame_converter_slot())
    compile_graph = getattr(*internals.graph_compiler_slot())

    @functools.wraps(convert)
    def convert_unseen(converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if observer.plan.is_eager or frame.f_code.co_filename.startswith(_RUNTIME):
            return internals.frame_left_to_python()
        with internals.without_mode(mode):
            return convert(converter, frame, *args, **kwargs)

    @functools.wraps(compile_graph)
    def compile_and_wrap(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        dtypes, rates, is_random = _contents_of(graph)
        compiled = compile_graph(output, graph, *args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            observer.note_compiled(dtypes, is_random=is_random)
            with internals.without_mode(mode):
                return mode.observe(COMPILED, compiled, args, kwargs, rates)

        return run if callable(compiled) else compiled

    internals.never_compiled(_OpMode.__torch_function__, nor_its_callees=True)
    internals.never_compiled(_StepHooks._take_gradients, nor_its_callees=True)
    patches.set(*internals.frame_converter_slot(), convert_unseen)
    patches.set(*internals.graph_compiler_slot(), compile_and_wrap)
    patches.set(*internals.mode_guard_slot(), internals.mode_guard_ignoring(_OpMode))


def _contents_of(graph: Any) -> tuple[list[torch.dtype], list[float], bool]:
    """The dtypes that a graph computes in, the rates of its dropouts, and whether it draws."""
    parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
    nodes = [node for part in parts for node in part.graph.nodes]
    examples = tensors_in([node.meta.get("example_value") for node in nodes])
    calls = [(getattr(n.target, "__name__", str(n.target)), n.args, n.kwargs) for n in nodes]
    rates = [rate for call in calls if (rate := randomness.dropout_rate(*call))]
    draws = any(op in randomness.RANDOM_OPS for op, _, _ in calls)
    dtypes = {each.dtype for each in examples if each.is_floating_point()}
    return list(dtypes), rates, draws
