"""The `jvp` and `vmap` rules that a Function defines, and how a call of the program uses them."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from gradlint.runtime import internals
from gradlint.runtime.record.callee import Callee, Kind

_BASE: Any = torch.autograd.Function


@dataclass(frozen=True)
class Use:
    """How a transform or forward AD uses a call, by the indices of the call's inputs."""

    with_tangent: frozenset[int] = frozenset()
    with_gradient: frozenset[int] = frozenset()
    in_dims: Mapping[int, int] = field(default_factory=dict)


def jvp_rule(callee: Callee) -> Callable[..., Any] | None:
    rule = callee.definition.jvp if callee.kind is Kind.FUNCTION else _BASE.jvp
    return None if rule is _BASE.jvp or _is_empty(rule) else rule


def _is_empty(method: Callable[..., Any]) -> bool:
    """A stub that only quiets a linter's complaint about an abstract method."""
    instructions = dis.get_instructions(method) if inspect.isfunction(method) else None
    return instructions is not None and all(
        each.opname in ("RESUME", "NOP", "RETURN_VALUE")
        or (each.opname.endswith("_CONST") and each.argval is None)
        for each in instructions
    )


def has_vmap_rule(callee: Callee) -> bool:
    if callee.kind is Kind.FUNCTION:
        return bool(callee.definition.generate_vmap_rule or written_vmap_rule(callee))
    return callee.kind is Kind.OPERATOR and internals.has_batching_rule(callee.run)


def written_vmap_rule(callee: Callee) -> Callable[..., Any] | None:
    """None if torch generates it, or it cannot be found."""
    if callee.kind is Kind.OPERATOR:
        return internals.registered_vmap(callee.run)
    return None if callee.definition.vmap is _BASE.vmap else callee.definition.vmap
