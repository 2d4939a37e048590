"""Measures how far a run's gradients and updates are from the reference's, and from noise."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.runtime.compare.matching import Link, Weight
from gradlint.runtime.compare.moments import FLOAT32_STEP, rounding_step
from gradlint.runtime.compare.recording import Quantity, Recording, Step

_MARGIN = 4.0
"""A difference must be this many times the noise."""
_SMALL_NOISE, _MARGIN_OF_LARGE_NOISE = 0.03, 1.5
"""Noise beyond that share comes from flips, which a whole rounding step already overstates."""
_LEAST_GRADIENT_NOISE = 16 * FLOAT32_STEP
_LEAST_UPDATE_NOISE = 1e-4
"""Adam's bias correction, 1 - 0.999, loses this much where it is computed in float32."""
_BLOCK_ELEMENTS = 2**16
_LARGEST_PASSING_SHARE = 0.7
"""Beyond it a gradient might be missing altogether, so noise can only leave it undecided."""


class Stage(enum.IntEnum):
    GRADIENT = enum.auto()
    UPDATE = enum.auto()


@dataclass
class Difference:
    """How two matched weights differ on one rank, in one step. Sizes are Euclidean norms."""

    step: int
    stage: Stage
    rank: int
    link: Link
    weight: Weight
    """The reference's."""
    distance: float
    size: float
    own_size: float
    product: float
    """The inner product of the two."""
    elements: int
    differing_rows: tuple[int, int]
    """How many rows hold nearly all of the distance, and how many rows there are."""
    is_finite: bool
    """False if the two have NaN or Inf in different places."""
    scale: float = 0.0
    """The larger of the two sizes. A gradient takes its layer's, as its own may be all noise."""
    layer_sizes: tuple[float, float] = (0.0, 0.0)
    """For a gradient, the scale of the reference's side and that of the run's."""
    floor: float = 0.0
    """The distance that the last few roundings explain, which needs no measurement."""
    noise: float = 0.0
    smooth_noise: float = 0.0
    """As a share of the scale, in the quietest step."""

    @property
    def limit(self) -> float:
        small = min(self.noise, _SMALL_NOISE * self.scale)
        return self.floor + _MARGIN * small + _MARGIN_OF_LARGE_NOISE * (self.noise - small)

    @property
    def is_significant(self) -> bool:
        return not self.is_finite or self.distance > self.limit

    @property
    def share(self) -> float:
        return self.distance / self.scale if self.scale else 0.0

    @property
    def resolution(self) -> float:
        return self.limit / self.scale if self.scale else 0.0

    def fits(self, factor: float) -> bool:
        """Whether the run's side is the reference's times the factor, up to noise."""
        squares = self.own_size**2 - 2 * factor * self.product + (factor * self.size) ** 2
        return math.sqrt(max(squares, 0)) <= self.limit * min(abs(factor), 1)


def common_factor(differences: Sequence[Difference]) -> float | None:
    squares = sum(each.size**2 for each in differences)
    factor = sum(each.product for each in differences) / squares if squares else 0.0
    fits = all(each.is_finite and each.fits(factor) for each in differences)
    return factor if factor and fits else None


def steps_of(run: Recording, rank: int, index: int) -> list[Step]:
    return run.logs[rank].steps.get(index, [])


def _read(run: Recording, stage: Stage, rank: int, index: int, step: int) -> Tensor | None:
    """Zeros for a weight that the step left alone; None if the step was not recorded."""
    weight, steps = run.logs[rank].weights[index], steps_of(run, rank, index)
    wide = torch.promote_types(weight.dtype, torch.float32)
    zeros = torch.zeros((), dtype=wide).expand(weight.shape)
    if not steps:
        return zeros
    if step > len(steps):
        return None
    if stage is Stage.UPDATE:
        before, after = (run.whole(Quantity.WEIGHTS, rank, index, k) for k in (step - 1, step))
        return None if before is None or after is None else after.to(wide).sub_(before)
    if steps[step - 1].overflowed:
        return None
    # Without an optimiser, a gradient is read before the program can average it over its ranks.
    ranks = list(run.logs) if run.first.at_backward and not weight.is_sharded else [rank]
    gradients = (run.whole(Quantity.GRADIENT, each, index, step) for each in ranks)
    parts = [each.to(wide) for each in gradients if each is not None] or [zeros]
    return parts[0] if len(ranks) == 1 else sum(parts, zeros) / len(ranks)


def _blocks(matrix: Tensor) -> Iterator[Tensor]:
    """A few rows at a time in double precision, since a whole embedding would fill the memory."""
    wide = torch.promote_types(matrix.dtype, torch.float64)
    for block in matrix.split(max(1, _BLOCK_ELEMENTS // max(matrix.shape[1], 1))):
        yield block.to(wide)


def _finite(tensor: Tensor) -> Tensor:
    return tensor if tensor.sum().isfinite() else tensor.nan_to_num(0, 0, 0)


def _norm(matrix: Tensor) -> float:
    return math.hypot(*(float(_finite(block).norm()) for block in _blocks(matrix)))


class Comparison:
    """The differences of a candidate from the reference, in the order in which they arose."""

    def __init__(self, reference: Recording, candidate: Recording) -> None:
        self.reference, self.candidate = reference, candidate
        self.rounding, self.precision = max(reference.precision, candidate.precision)
        self.differences = [
            difference
            for step in range(1, min(reference.steps, candidate.steps) + 1)
            for stage in Stage
            for difference in self._measure(step, stage)
        ]

    @property
    def significant(self) -> list[Difference]:
        return [each for each in self.differences if each.is_significant]

    @property
    def first(self) -> list[Difference]:
        """All the differences of the first step and stage that has a significant one."""
        earliest = next(((each.step, each.stage) for each in self.significant), None)
        return [each for each in self.differences if (each.step, each.stage) == earliest]

    @property
    def gradients(self) -> list[Difference]:
        return [each for each in self.differences if each.stage is Stage.GRADIENT and each.scale]

    @property
    def undecided(self) -> set[int]:
        """The reference's weights whose gradient was drowned in noise at some step."""
        largest = max((each.size / math.sqrt(each.elements) for each in self.gradients), default=0)
        return {
            each.weight.index
            for each in self.gradients
            if each.share > _LARGEST_PASSING_SHARE
            # Unless its whole layer's gradient is zero in exact arithmetic.
            and each.scale > _MARGIN * self.rounding * largest * math.sqrt(each.elements)
        }

    def _measure(self, step: int, stage: Stage) -> list[Difference]:
        differences = []
        for rank, log in self.candidate.logs.items():
            partner = self.reference.partner_of(rank)
            for link in sorted(log.links, key=lambda link: link.reference):
                if not (
                    log.steps.get(link.own) or steps_of(self.reference, partner, link.reference)
                ):
                    continue
                own = _read(self.candidate, stage, rank, link.own, step)
                theirs = _read(self.reference, stage, partner, link.reference, step)
                if own is not None and theirs is not None:
                    weight = self.reference.logs[partner].weights[link.reference]
                    parts = link.own_part(own), link.reference_part(theirs)
                    differences.append(_difference(step, stage, rank, link, weight, *parts))
        (self._scale_gradients if stage is Stage.GRADIENT else self._scale_updates)(differences)
        return differences

    def _scale_gradients(self, differences: Sequence[Difference]) -> None:
        def layer_of(difference: Difference) -> str:
            return difference.weight.name.rpartition(".")[0] or difference.weight.name

        layers = defaultdict(list)
        for each in differences:
            layers[layer_of(each)].append(each)
        for each in differences:
            parts = [(p, math.sqrt(each.elements / p.elements)) for p in layers[layer_of(each)]]
            each.layer_sizes = (
                max(part.size * ratio for part, ratio in parts),
                max(part.own_size * ratio for part, ratio in parts),
            )
            each.scale = max(each.layer_sizes)
            each.floor = max(self.rounding, _LEAST_GRADIENT_NOISE) * each.scale

    def _scale_updates(self, differences: Sequence[Difference]) -> None:
        """An update is read off the weights, so it is rounded as they are."""
        for each in differences:
            own = self.candidate.logs[each.rank].weights[each.link.own]
            rounding = max(rounding_step(own.dtype), rounding_step(each.weight.dtype))
            partner = self.reference.partner_of(each.rank)
            weights = self.reference.whole(Quantity.WEIGHTS, partner, each.weight.index, each.step)
            if weights is None:
                weights = torch.zeros(each.weight.shape)
            size = _norm(each.link.reference_part(weights))
            each.scale = max(each.size, each.own_size)
            each.floor = rounding * size + max(_MARGIN * rounding, _LEAST_UPDATE_NOISE) * each.scale

    def add_noise(self, base: Recording, perturbed: Recording) -> None:
        """`base` is the reference or the candidate, and `perturbed` another run of that program."""
        for moves, shares in self._series(base, perturbed):
            for each, move in moves:
                # A ReLU that flips in one step could have flipped in any.
                each.noise = max(each.noise, max(shares) * each.scale if shares else move)
                each.smooth_noise = max(each.smooth_noise, min(shares, default=0.0))

    def add_jumps(self, base: Recording, perturbed: Recording, steps: float) -> None:
        """From a run that was perturbed by that many rounding steps.

        It counts where it moved a gradient by more than in proportion, and then by half.
        """
        for moves, shares in self._series(base, perturbed):
            for each, _ in moves if shares else ():
                if max(shares) > 2 * steps * max(each.smooth_noise, self.rounding):
                    each.noise = max(each.noise, max(shares) * each.scale / 2)

    def _series(
        self, base: Recording, perturbed: Recording
    ) -> Iterator[tuple[list[tuple[Difference, float]], list[float]]]:
        """For each link and stage, how far it moved in each step; for gradients also as shares."""
        series = defaultdict(list)
        for each in self.differences:
            series[each.rank, each.link, each.stage].append(each)
        for differences in series.values():
            moves = list(self._moves(differences, base, perturbed))
            sizes = [(move, each.layer_sizes[base is self.candidate]) for each, move in moves]
            yield moves, [move / size for move, size in sizes if size]

    def take_noise_of(self, other: Comparison) -> None:
        shares = {
            (e.step, e.stage, e.rank, e.link): e.noise / (e.scale or 1) for e in other.differences
        }
        for each in self.differences:
            each.noise = shares.get((each.step, each.stage, each.rank, each.link), 0.0) * each.scale

    def _moves(
        self, differences: Sequence[Difference], base: Recording, perturbed: Recording
    ) -> Iterator[tuple[Difference, float]]:
        for each in differences:
            part: Callable[[Tensor], Tensor] = each.link.own_part
            rank, index = each.rank, each.link.own
            if base is self.reference:
                part = each.link.reference_part
                rank, index = base.partner_of(rank), each.link.reference
            one, other = (
                _read(run, each.stage, rank, index, each.step) for run in (base, perturbed)
            )
            if one is not None and other is not None:
                yield each, _norm(part(one) - part(other))


def _difference(
    step: int, stage: Stage, rank: int, link: Link, weight: Weight, own: Tensor, theirs: Tensor
) -> Difference:
    is_finite, rows, size, own_size, product = True, [], 0.0, 0.0, 0.0
    for blocks in zip(_blocks(own), _blocks(theirs), strict=True):
        one, other = map(_finite, blocks)
        if one is not blocks[0] or other is not blocks[1]:
            is_finite &= torch.equal(blocks[0].isfinite(), blocks[1].isfinite())
        rows.append((one - other).norm(dim=1))
        size, own_size = math.hypot(size, other.norm()), math.hypot(own_size, one.norm())
        product += float((one * other.conj()).sum().real)
    by_row = torch.cat(rows)
    return Difference(
        step=step,
        stage=stage,
        rank=rank,
        link=link,
        weight=weight,
        distance=float(by_row.norm()),
        size=size,
        own_size=own_size,
        product=product,
        elements=max(own.numel(), 1),
        differing_rows=(int((by_row > 1e-3 * by_row.norm() / len(own)).sum()), len(own)),
        is_finite=is_finite,
    )
