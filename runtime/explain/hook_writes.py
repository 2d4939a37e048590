"""Tells a hook that edits its gradient on purpose from one that only means to look at it."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Sequence
from types import FrameType

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.record.memory import storage_of
from gradlint.runtime.sites import Origin, line_of, origin_of
from gradlint.runtime.source.hooks import is_rebound, use_at

_MEASURES = frozenset(
    """abs absolute pow float_power square sqrt rsqrt reciprocal log log2 log10 log1p exp exp2
    cumsum gt ge lt le eq ne""".split()
)
"""Ops whose results describe a gradient, and are no use as one."""
_ARITHMETIC = frozenset("mul multiply div divide truediv true_divide add sub subtract neg".split())
_APPLYING = ("mul", "multiply", "add")
"""With a tensor, these apply a mask or noise."""


def hook_frames() -> list[FrameType]:
    """From the line that is running out to the hook. Empty if the engine has called no hook."""
    frames: list[FrameType] = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if internals.is_engine_entry(frame):
            break
        origin = origin_of(frame.f_code.co_filename)
        if origin is Origin.CHECKPOINT or (frames and internals.is_backward_entry(frame)):
            return []
        if origin is not Origin.PLUMBING:
            frames.append(frame)
    return frames


def was_given(hook: FrameType, tensor: Tensor) -> bool:
    """Whether it is the hook's gradient, for one that no node was seen to send, such as a sum."""
    arguments = inspect.getargvalues(hook)
    names = [*arguments.args, *filter(None, [arguments.varargs])]
    given = {name: arguments.locals.get(name) for name in names}
    # Of several tensors, some are the hook's own state, bound by `partial` or as defaults.
    bare = [name for name, value in given.items() if isinstance(value, Tensor)]
    return any(
        (isinstance(value, tuple) or bare == [name])
        and _holds(value, tensor)
        and not is_rebound(line_of(hook), name)
        for name, value in given.items()
    )


def only_looks(
    frames: Sequence[FrameType], op: Callee, gradient: Tensor, operands: Sequence[Tensor]
) -> bool:
    """Whether the write is a step towards a record. `operands` are the op's other tensors."""
    uses, callee = [], None
    for frame in frames:
        names = frozenset(name for name, v in frame.f_locals.items() if _holds(v, gradient))
        uses.append(use_at(line_of(frame), names, callee))
        callee = frame.f_code.co_name
    if not any(use.is_recorded for use in uses):
        return False
    name = op.bare_name
    name = name.removeprefix("i") if op.short_name.startswith("__i") else name
    is_squared = name in ("mul", "multiply") and any(_holds(o, gradient) for o in operands)
    if name in _MEASURES or is_squared:
        return not any(use.restores_sign for use in uses)
    # A hook that is given the parameter may well be its optimiser.
    is_stepping = any(map(_is_leaf, frames[-1].f_locals.values()))
    if name not in _ARITHMETIC or uses[-1].is_returned or is_stepping:
        return False
    if any(operand.numel() > 1 for operand in operands) and name in _APPLYING:
        return False
    return uses[0].normalises or any(use.is_inline for use in uses)


def has_changed(before: Tensor, after: Tensor) -> bool:
    if before.shape != after.shape:
        return True
    return not torch.allclose(before, after, rtol=0, atol=0, equal_nan=True)


def _is_leaf(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_leaf and value.requires_grad


def _holds(value: object, gradient: Tensor) -> bool:
    if isinstance(value, tuple):
        return any(_holds(each, gradient) for each in value)
    held = value.grad if isinstance(value, Tensor) and _is_leaf(value) else value
    return isinstance(held, Tensor) and storage_of(held) is storage_of(gradient)
