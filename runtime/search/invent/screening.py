"""Rough measurements of an invented call, which take a hundredth of the time of a trace."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from gradlint.runtime import internals
from gradlint.runtime.domains import resolve, restrict
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.record import ownership
from gradlint.runtime.replay.coverage import Coverage, CoverageMeter, is_guard
from gradlint.runtime.replay.sandbox import Sandbox
from gradlint.runtime.search.invent.attempt import writable
from gradlint.runtime.search.invent.call_spec import CallSpec
from gradlint.runtime.search.invent.values import ArgumentSpec

_DIRECTIONS = 5
_STEPS = (2**-7, 2**-9)
_PLAIN_GAP = 0.1
_NUDGE = 2**-16
_CLEAR = 5
"""How many times the error of its measurement a gap must be."""


def plain_gap(spec: CallSpec, domains: Sequence[str] = ()) -> float:
    """As a share of the slope. It is 0 wherever there is doubt, so 0 does not mean right."""
    generator = torch.Generator().manual_seed(spec.seed)
    with contextlib.suppress(Exception), torch.enable_grad():
        return _gap(_along(spec, domains, generator) for _ in range(_DIRECTIONS))
    return 0.0


def singles_out_zeros(spec: CallSpec) -> bool:
    """Whether the output is alike just below and just above a zero in an input, but not at it.

    Only one element is made zero: many would make a matrix singular, which is a jump too.
    """
    with contextlib.suppress(Exception):
        values = [each.detach() for each in _run(spec, [], 0)[0]]
        for at, value in enumerate(values):
            moves = [0 * each for each in values]
            is_largest = torch.arange(value.numel(), device=value.device) == value.abs().argmax()
            moves[at] = -value * is_largest.view(value.shape)
            below, centre, above = (_run(spec, moves, 1 + h)[1] for h in (-_NUDGE, 0, _NUDGE))
            noise = _CLEAR * (above - below).norm() + _NUDGE**0.5 * centre.norm()
            if (above - centre).norm() > noise:
                return True
    return False


def gap_of_captured_weights(spec: CallSpec) -> float:
    """As `plain_gap`, for the weights that backward fills in without having them as inputs."""
    generator = torch.Generator().manual_seed(spec.seed)
    with contextlib.suppress(Exception), torch.enable_grad():
        variables, output = _run(spec, [], 0)
        nodes = ownership.walk([output.grad_fn])
        linked = {id(internals.accumulated_leaf(n)) for n in nodes if internals.is_accumulator(n)}
        output.sum().backward()
        chosen = [id(each) not in linked and each.grad is not None for each in variables]
        return _gap(_along(spec, (), generator, chosen) for _ in range(_DIRECTIONS * any(chosen)))
    return 0.0


def coverage_of(spec: CallSpec, module: str) -> Coverage:
    """Which lines and branches of forward the call runs."""
    sandbox = Sandbox(lambda tensor: tensor, None, math.inf)
    sandbox.meter = meter = CoverageMeter(module)
    function, args, kwargs = spec.invocation()
    args, kwargs = replace_leaves((args, kwargs), Tensor, writable)
    with contextlib.suppress(Exception), sandbox.applied(), meter.following("forward"):
        function(*args, **kwargs)
    return meter.coverage


def hides_a_branch(free: CallSpec, restricted: CallSpec, module: str) -> bool:
    """Whether forward has a branch, other than a guard, that the restricted inputs do not take."""
    wide, narrow = coverage_of(free, module), coverage_of(restricted, module)
    lost = (wide.thresholds.get(test, 0.0) for test, _ in wide.sides - narrow.sides)
    return not all(map(is_guard, lost))


def ignores_a_triangle(spec: CallSpec, hole: ArgumentSpec) -> bool:
    """Whether forward reads only one triangle of this matrix."""
    with contextlib.suppress(Exception):
        variables, centre = _run(spec, [], 0)
        shape = spec.arrays[hole].shape(spec.setting.n)
        for at in [n for n, each in enumerate(variables) if each.shape == shape]:
            matrix = variables[at].detach()
            ones = torch.ones(shape).to(matrix.device, matrix.dtype)
            is_read = []
            for part in (ones.triu(1), ones.tril(-1)):
                moves = [0 * each.detach() for each in variables]
                moves[at] = part if matrix.layout == torch.strided else part.sparse_mask(matrix)
                is_read.append(any(not _run(spec, moves, h)[1].equal(centre) for h in (2**-4, 8)))
            if is_read[0] != is_read[1]:
                return True
    return False


def triangular_gradients(spec: CallSpec) -> dict[ArgumentSpec, str]:
    """The full matrices to which backward gives a triangular gradient, with which triangle."""
    found = {}
    with contextlib.suppress(Exception), torch.enable_grad():
        variables, output = _run(spec, [], 0)
        output.backward(torch.linspace(1, 2, len(output)).to(output))
        holes = [hole for hole, each in spec.arrays.items() if each.requires_grad]
        for hole, variable in zip(holes, variables, strict=True):
            gradient = variable.grad
            if gradient is not None and gradient.dim() > 1 and min(gradient.shape[-2:]) > 2:
                ones = torch.ones_like(gradient)
                for contents, part in (
                    ("lower triangular", ones.tril()),
                    ("upper triangular", ones.triu()),
                ):
                    if (gradient != 0).equal(part != 0):
                        found[hole] = contents
    return found


def are_alike(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    pairs = zip(first, second, strict=False)
    return all(
        a.shape == b.shape and a.to_dense().allclose(b.to_dense(), 1e-3, 1e-5) for a, b in pairs
    )


def _gap(measurements: Iterable[tuple[float, float]]) -> float:
    """Two directions are enough where both show a plain gap."""
    gaps, slopes = [], []
    for gap, slope in measurements:
        gaps.append(gap)
        slopes.append(slope)
        if len(gaps) == 2 and all(g > _PLAIN_GAP * s for g, s in zip(gaps, slopes, strict=True)):
            break
    return math.hypot(*gaps) / math.hypot(*slopes)


def _along(
    spec: CallSpec, domains: Sequence[str], generator: torch.Generator, chosen: Sequence[bool] = ()
) -> tuple[float, float]:
    """The gap and the slope, in one random direction: of the chosen variables, or else of all."""
    variables, output = _run(spec, [], 0)
    incoming = torch.randn(output.shape, generator=generator).to(output)
    output.backward(incoming)
    directions = [_direction(each.detach(), domains, generator) for each in variables]
    directions = [u * is_on for u, is_on in zip(directions, chosen, strict=False)] or directions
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
