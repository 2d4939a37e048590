"""A rough test that spares most restrictions a trace, which takes a hundred times as long."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Module

from gradlint.runtime.domains import resolve, restrict
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.search.invent.attempt import writable
from gradlint.runtime.search.invent.call_spec import CallSpec

_DIRECTIONS = 5
_STEPS = (2**-7, 2**-9)
_NUDGE = 2**-16
_CLEAR = 5
"""How many times the error of its measurement a gap must be."""


def plain_gap(spec: CallSpec, domains: Sequence[str] = ()) -> float:
    """As a share of the slope. It is 0 wherever there is doubt, so 0 does not mean right."""
    generator = torch.Generator().manual_seed(spec.seed)
    with contextlib.suppress(Exception), torch.enable_grad():
        gaps, slopes = zip(
            *(_along(spec, domains, generator) for _ in range(_DIRECTIONS)), strict=True
        )
        return math.hypot(*gaps) / math.hypot(*slopes)
    return 0.0


def singles_out_zeros(spec: CallSpec) -> bool:
    """Whether the output is alike just below and just above the inputs' zeros, but not at them."""
    with contextlib.suppress(Exception):
        variables, centre = _run(spec, [], 0)
        zeros = [(each == 0).to(each.dtype) for each in variables]
        below, above = (_run(spec, zeros, step)[1] for step in (-_NUDGE, _NUDGE))
        return bool(
            (above - centre).norm() > _CLEAR * (above - below).norm() + _NUDGE**0.5 * centre.norm()
        )
    return False


def _along(
    spec: CallSpec, domains: Sequence[str], generator: torch.Generator
) -> tuple[float, float]:
    """The gap and the slope, in one random direction."""
    variables, output = _run(spec, [], 0)
    incoming = torch.randn(output.shape, generator=generator).to(output)
    output.backward(incoming)
    directions = [_direction(each.detach(), domains, generator) for each in variables]
    pairs = zip(variables, directions, strict=True)
    terms = [(x.grad.conj() * u).to_dense().real for x, u in pairs if x.grad is not None]
    claimed = sum(float(each.sum()) for each in terms)

    def slope(step: float) -> float:
        rise = _run(spec, directions, step)[1] - _run(spec, directions, -step)[1]
        return float(rise.detach() @ incoming) / (2 * step)

    coarse, fine = map(slope, _STEPS)
    rounding = torch.finfo(variables[0].dtype).eps * float(output.detach().norm()) / _STEPS[-1]
    is_clear = fine != 0 and abs(claimed - fine) > _CLEAR * (abs(coarse - fine) + rounding)
    return abs(claimed - fine) * is_clear, max(abs(fine), abs(claimed))


def _run(spec: CallSpec, directions: list[Tensor], step: float) -> tuple[list[Tensor], Tensor]:
    function, args, kwargs = spec.invocation()
    holders = (getattr(function, "__self__", function), *args, *kwargs.values())
    weights = [w for each in holders if isinstance(each, Module) for w in each.parameters()]
    variables = [each for each in tensors_in((weights, args, kwargs)) if each.requires_grad]
    # Not in place: adding to a detached sparse tensor leaves the original as it was.
    moved = {id(x): x + step * u for x, u in zip(variables, directions, strict=False)}
    for weight in weights:
        weight.data = moved.get(id(weight), weight).detach()
    args, kwargs = replace_leaves((args, kwargs), Tensor, lambda x: writable(moved.get(id(x), x)))
    outputs = [each for each in tensors_in(function(*args, **kwargs)) if each.requires_grad]
    real = [torch.view_as_real(each) if each.is_complex() else each for each in outputs]
    return variables, torch.cat([each.to_dense().flatten().double() for each in real])


def _direction(point: Tensor, domains: Sequence[str], generator: torch.Generator) -> Tensor:
    direction = torch.randn(point.shape, generator=generator).to(point.device, point.dtype)
    met = [each for name in domains for each in resolve([name], point) or ()]
    direction = restrict(met, point.to_dense(), direction)
    return direction if point.layout == torch.strided else direction.sparse_mask(point)
