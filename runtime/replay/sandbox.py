"""Gives a replay copies of the program's tensors, and lifts its arithmetic to a wider dtype."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradlint.core import ops
from gradlint.runtime import internals
from gradlint.runtime.internals.dtypes import is_inexact
from gradlint.runtime.internals.trees import options_in, replace_leaves, tensors_in
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.replay.coverage import CoverageMeter
from gradlint.runtime.replay.unrounding import Unrounding

NARROWING_CASTS = frozenset({"float", "half", "bfloat16", "cfloat", "chalf"})
_ALLOCATIONS = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)
_DRAWS = frozenset({"rand", "randn", "rand_like", "randn_like", "uniform", "exponential"})
INTEGER_CAST = "a cast to integers"
_CASTS = frozenset({"to", "type", "char", "byte", "short", "int", "long"})
_FLAT = frozenset({Tensor, int, float, bool, str, type(None), torch.Size})
_BOUNDS = ops.CLAMPS | ops.EXTREMES
_GUARDING = _BOUNDS | {"add", "__add__", "__radd__", "__iadd__", "gt", "ge", "lt", "le"}


def widened(dtype: torch.dtype, wide: torch.dtype | None) -> torch.dtype:
    if wide is None or not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize == 1:
        return dtype
    return torch.promote_types(dtype, wide)


class Sandbox(TorchFunctionMode):
    """Swaps the program's tensors for a run's private copies wherever foreign code finds them."""

    work = 0
    """The torch calls of all replays so far: a cost that does not depend on the machine."""

    def __init__(
        self, private_copy: Callable[[Tensor], Tensor], wide: torch.dtype | None, deadline: float
    ) -> None:
        super().__init__()
        self.private_copy = private_copy
        self.drops_guards = False
        """Treat the tiny constants that guard against zero as if they were zero."""
        self.unrounding: Unrounding | None = None
        self.meter: CoverageMeter | None = None
        self.filler = 0.0
        """What memory that torch would leave uninitialised holds, so that runs repeat."""
        self.operations: Counter[str] = Counter()
        """How often each torch function was called."""
        self.real_dtype = self._default = torch.get_default_dtype()
        """What a tensor of the wide dtype was in the real call."""
        self._wide = wide
        self._deadline = deadline

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if time.monotonic() > self._deadline:
            raise ReplayRefused("its replay did not finish in time; raise `--replay-timeout`")
        name = getattr(func, "__name__", "")
        if name == "__hash__":
            return func(*args)
        Sandbox.work += 1
        # Most calls take only tensors and numbers, and a solver makes millions of them.
        kwargs, copy = kwargs or {}, self.private_copy
        is_flat = _FLAT.issuperset(map(type, (*args, *kwargs.values()) if kwargs else args))
        if is_flat:
            args = [copy(each) if type(each) is Tensor else each for each in args]
            if kwargs:
                kwargs = {key: copy(v) if type(v) is Tensor else v for key, v in kwargs.items()}
        else:
            args, kwargs = replace_leaves((tuple(args), kwargs), Tensor, copy)
        op = name.rstrip("_") if name[:1] != "_" else name
        if name == "to" and _casts_to_float8(args, kwargs):
            op = "round"
        self.operations[op] += 1
        if self.meter is not None:
            self.meter.before_op(name, args, kwargs)
        if self.unrounding is not None and op in ops.STEPS and args:
            return self.unrounding.replace(
                sum(self.operations[each] for each in ops.STEPS),
                args[0],
                lambda value: func(value, *args[1:], **kwargs).to(value.dtype),
                in_place=name.endswith("_"),
            )
        if self.drops_guards and op in _GUARDING:
            args, kwargs = replace_leaves((args, kwargs), float, _without_guard)
            if op in _BOUNDS:
                args = (*args[:1], *replace_leaves(args[1:], Tensor, _without_tensor_guard))
            if op in ops.CLAMPS:
                args, kwargs = replace_leaves((args, kwargs), float, _without_margin)
        if self._wide is not None:
            if name in NARROWING_CASTS:
                narrow = torch.complex64 if name.startswith("c") else torch.float16
                return args[0].to(widened(narrow, self._wide))
            if op in _DRAWS or name == "normal_":
                return self._draw(func, name, args, kwargs)
            if name != "view" and not is_flat:  # There a dtype reinterprets bits.
                args, kwargs = replace_leaves((args, kwargs), torch.dtype, self._widen)
        result = func(*args, **kwargs)
        if self._wide is not None and _takes_default_dtype(result, (args, kwargs)):
            # The default dtype is process-wide, so what it gives is widened afterwards.
            wide = result.detach().to(self._widen(result.dtype))
            result = wide.requires_grad_() if result.requires_grad else wide
        if name in _CASTS and args[0].is_floating_point() and _is_integer(result):
            self.operations[INTEGER_CAST] += 1
        if name in _ALLOCATIONS and result.is_floating_point() and result.layout == torch.strided:
            result.detach().fill_(self.filler)
        return result

    def _draw(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A generator gives other numbers in another dtype, so they are widened once drawn."""
        like = args[0] if args and isinstance(args[0], Tensor) else None
        asked = kwargs.get("dtype") or (self._default if like is None else like.dtype)
        real = self.real_dtype if asked is self._wide else asked
        if like is not None and name.endswith("_"):
            return like.copy_(func(like.to(real, copy=True), *args[1:], **kwargs))
        return func(*args, **{**kwargs, "dtype": real}).to(self._widen(real))

    def _widen(self, dtype: torch.dtype) -> torch.dtype:
        return widened(dtype, self._wide)

    def applied(self) -> contextlib.AbstractContextManager[None]:
        return internals.with_mode(self)


def is_sandboxed() -> bool:
    """Whether this thread runs the program's code for gradlint's sake, as a replay or a twin."""
    return any(isinstance(mode, Sandbox) for mode in internals.swap_modes(lambda stack: stack))


def with_private_copies(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For a Function that replayed code applies: no mode is shown that call."""
    for mode in internals.swap_modes(lambda stack: stack):
        if isinstance(mode, Sandbox):
            return tuple(mode.private_copy(a) if isinstance(a, Tensor) else a for a in args)
    return args


def _takes_default_dtype(result: object, arguments: tuple[Any, dict[str, Any]]) -> bool:
    if not isinstance(result, Tensor) or result.dtype is not torch.get_default_dtype():
        return False
    is_inherited = any(is_inexact(each) for each in tensors_in(arguments))
    return not (
        is_inherited or any(isinstance(each, torch.dtype) for each in options_in(arguments))
    )


def _casts_to_float8(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """That is a quantiser's rounding, which no wider dtype takes away."""
    dtypes = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)]
    return any(each.is_floating_point and each.itemsize == 1 for each in dtypes)


def _is_integer(result: object) -> bool:
    return isinstance(result, Tensor) and not is_inexact(result)


def _without_guard(value: float) -> float:
    return 0.0 if 0 < value <= tolerances.LARGEST_GUARD else value


def _without_tensor_guard(bound: Tensor) -> Tensor:
    is_guard = bound.numel() == 1 and 0 < float(bound) <= 1.001 * tolerances.LARGEST_GUARD
    return torch.zeros_like(bound) if is_guard else bound


def _without_margin(bound: float) -> float:
    """A clamp to just inside [-1, 1] guards `acos` and its kin."""
    return float(round(bound)) if 1 - tolerances.LARGEST_GUARD <= abs(bound) < 1 else bound
