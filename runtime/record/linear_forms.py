"""Which ops only add up and scale their operands, and by what factors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

_COPYING = frozenset(
    """data detach clone contiguous to cpu cuda float double half bfloat16 type type_as view
    view_as reshape reshape_as tensor as_tensor""".split()
)


def linear_terms(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[object, float]] | None:
    """Each operand with its factor in the result; None if the op named so is not of this kind."""
    numbers = [float(each) for each in args[1:] if isinstance(each, (int, float))]
    alpha = kwargs.get("alpha", 1)
    if not args or not isinstance(alpha, (int, float)) or kwargs.get("rounding_mode"):
        return None
    if name in _COPYING:
        return [(args[0], 1.0)]
    if name == "neg":
        return [(args[0], -1.0)]
    if len(args) != 2:
        return None
    if name in ("add", "radd", "iadd"):
        return [(args[0], 1.0), (args[1], alpha)]
    if name in ("sub", "isub"):
        return [(args[0], 1.0), (args[1], -alpha)]
    if name == "rsub":
        return [(args[0], -alpha), (args[1], 1.0)]
    if name in ("mul", "rmul", "imul") and numbers:
        return [(args[0], numbers[0])]
    if name in ("div", "truediv", "itruediv") and numbers and numbers[0]:
        return [(args[0], 1 / numbers[0])]
    return None
