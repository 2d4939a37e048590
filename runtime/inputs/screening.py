"""A rough test that spares most restrictions a trace, which takes a hundred times as long."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from gradlint.runtime.inputs.attempt import writable
from gradlint.runtime.inputs.recipe import Recipe
from gradlint.runtime.replay.domains import resolve, restrict
from gradlint.runtime.trees import replace_leaves, tensors_in

_STEPS = (2**-7, 2**-9)
_PLAIN_GAP, _CLEAR = 0.05, 10
"""A gap is plain if it is this share of the slope, and this many times what the step changes."""


def is_plainly_wrong(recipe: Recipe, domain: str | None) -> bool:
    """False wherever there is doubt: this never decides that a gradient is right."""
    with contextlib.suppress(Exception), torch.enable_grad():
        generator = torch.Generator().manual_seed(recipe.seed)
        variables, output = _run(recipe, [], 0)
        incoming = torch.randn(output.shape, generator=generator).to(output)
        output.backward(incoming)
        directions = [_direction(each.detach(), domain, generator) for each in variables]
        pairs = zip(variables, directions, strict=True)
        claimed = sum(float((x.grad * u).sum()) for x, u in pairs if x.grad is not None)
        coarse, fine = (
            float(
                (_run(recipe, directions, h)[1] - _run(recipe, directions, -h)[1]).detach()
                @ incoming
            )
            / (2 * h)
            for h in _STEPS
        )
        rounding = torch.finfo(variables[0].dtype).eps * float(output.detach().norm()) / _STEPS[-1]
        least = max(_PLAIN_GAP * abs(fine), _CLEAR * (abs(coarse - fine) + rounding))
        return fine != 0 and abs(claimed - fine) > least
    return False


def _run(recipe: Recipe, directions: list[Tensor], step: float) -> tuple[list[Tensor], Tensor]:
    function, args, kwargs = recipe.invocation()
    variables = [each for each in tensors_in((args, kwargs)) if each.requires_grad]
    for variable, direction in zip(variables, directions, strict=False):
        variable.detach().add_(direction, alpha=step)
    args, kwargs = replace_leaves((args, kwargs), Tensor, writable)
    outputs = [each for each in tensors_in(function(*args, **kwargs)) if each.requires_grad]
    return variables, torch.cat([each.flatten().double() for each in outputs])


def _direction(point: Tensor, domain: str | None, generator: torch.Generator) -> Tensor:
    direction = torch.randn(point.shape, generator=generator).to(point)
    if point.layout != torch.strided:
        return direction.sparse_mask(point)
    return restrict(resolve([domain] if domain else [], point) or [], point, direction)
