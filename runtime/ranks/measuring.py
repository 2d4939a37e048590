"""Measures both sides of `<vjp(v), u> = <v, J u>` on all ranks, under each convention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, magnitude
from gradlint.runtime.numerics.differentiable import Gradients
from gradlint.runtime.numerics.vectors import (
    as_real,
    norm,
    random_direction,
    random_vector,
    real_size,
    shaped_like,
)
from gradlint.runtime.ranks.conventions import RankConvention, RankCopies, Sides
from gradlint.runtime.ranks.lockstep import Lockstep
from gradlint.runtime.ranks.replication import compare
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.replay.flow import incoming_of, real_outgoing
from gradlint.runtime.replay.precision import reproduces
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.replay.rounding import rounding_tolerance

_DIRECTIONS = 2


class JointProbe(NamedTuple):
    cotangents: list[Tensor | None]
    gradients: Gradients


class Measured(NamedTuple):
    real: list[Sides]
    """For the incoming gradient of the real step."""
    random: list[Sides]


class _Slopes(NamedTuple):
    """The slopes of one output."""

    slope: Tensor
    error: Tensor
    bend: Tensor
    rounding: Tensor


class _Sums(NamedTuple):
    """What adds up over the ranks."""

    claimed: float
    measured: float
    claimed_squares: float
    measured_squares: float
    bias: float
    noise: float


class Experiment:
    def __init__(self, lockstep: Lockstep, replay: Replay, flow: ObservedGradients) -> None:
        self._lockstep, self._replay, call = lockstep, replay, replay.call
        self.size = len(lockstep.team.ranks)
        self._place = lockstep.team.ranks.index(lockstep.team.rank)
        self.indices = {call.input_name(index): index for index in replay.points}
        incoming, self._flowed, outputs = lockstep.each(
            lambda: (
                incoming_of(call, flow),
                real_outgoing(replay, flow),
                [output.value() for output in call.outputs],
            )
        )
        self._tolerance = max(lockstep.team.gather(rounding_tolerance(call)))
        self._eps = max(lockstep.team.gather(torch.finfo(replay.precision).eps))
        team, positions = lockstep.team, call.output_positions
        self.inputs, self.gradients = (
            compare(team, {name: of[i] for name, i in self.indices.items()}, self._tolerance)
            for of in (replay.points, self._flowed)
        )
        self.outputs, self.cotangents = (
            compare(team, dict(zip(positions, of, strict=True)), self._tolerance)
            for of in (outputs, incoming)
        )
        self._copied = {
            position
            for position, likeness in self.cotangents.items()
            if likeness.is_equal and self.outputs[position].is_equal
        }
        run = lockstep.forward(replay)
        self._centre = [as_real(output) for output in run.outputs]
        self.real = self._probe(incoming)
        # A rank whose result is undefined has had no gradient, and must not be given one.
        self.random = self._probe(self._drawn(incoming) if reproduces(call, run) else incoming)

    def _probe(self, cotangents: list[Tensor | None]) -> JointProbe:
        return JointProbe(cotangents, self._lockstep.backward(self._replay, cotangents))

    def _drawn(self, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Equal on all ranks where the real ones were, for backward may rely on that."""
        drawn: list[Tensor | None] = []
        for position, real in zip(self._replay.call.output_positions, incoming, strict=True):
            own = 0 if self.cotangents[position].is_equal else 1 + self._place
            seed = 200 + position * (self.size + 1) + own
            if real is not None:
                real = shaped_like(random_vector(real_size(real), real.device, seed), real)
            drawn.append(real)
        return drawn

    def repeats_real_step(self, flow: ObservedGradients) -> bool:
        """Whether the replay gives the gradients that flowed, which also pairs the right calls."""
        again = self.real.gradients
        flowed = {i: g for i, g in self._flowed.items() if g is not None or not flow.is_partial}
        # Terms that cancel leave rounding errors that are large beside their sum.
        sizes = [*map(magnitude, again.values()), *map(magnitude, self.real.cotangents)]
        floor = tolerances.SMALL_GRADIENT * max(sizes)
        allowed = tolerances.BETWEEN_RUNS * self._tolerance
        return self._lockstep.all(
            all(
                distance(gradient, again[i]) <= allowed * max(magnitude(again[i]), floor)
                for i, gradient in flowed.items()
            )
        )

    def alters_gradient(self, name: str) -> bool:
        """Whether backward reads its incoming gradient, and yet is not linear in it."""
        gain = max(*self._lockstep.team.gather(sum(map(magnitude, self.real.cotangents))), 1.0)
        pairs = zip(self.real.cotangents, self.random.cotangents, strict=True)
        both = self._probe([v if v is None or w is None else v + gain * w for v, w in pairs])
        a, b, c = (self._claim(probe, name) for probe in (self.real, self.random, both))
        gap, size, change = self._lockstep.total([norm(a + gain * b - c), norm(c), norm(a - c)])
        return gap > tolerances.BETWEEN_RUNS * self._tolerance * size and change > 0

    def _claim(self, probe: JointProbe, name: str) -> Tensor:
        if (index := self.indices.get(name)) is None:
            return torch.zeros(0, dtype=torch.float64)
        gradient = probe.gradients[index]
        return as_real(
            torch.zeros_like(self._replay.points[index]) if gradient is None else gradient
        )

    def measure(self, name: str, *, together: bool, moves: bool) -> dict[RankConvention, Measured]:
        """`together` moves the input alike on all ranks. `moves` is about this rank only."""
        ways = [RankCopies.PARTS if together else RankCopies.SEPARATE]
        ways += [RankCopies.WHOLE] * (together and self.gradients[name].is_equal)
        counts = (False, True) if self._copied else (False,)
        found = {RankConvention(way, once): Measured([], []) for way in ways for once in counts}
        index = self.indices.get(name) if moves else None
        pending: list[tuple[list[Sides], _Sums]] = []
        for number in range(_DIRECTIONS):
            seed = 1 + number + _DIRECTIONS * (0 if together else 1 + self._place)
            directions = {}
            if index is not None:
                point = self._replay.points[index].contiguous()
                if together and not self.inputs[name].is_equal:
                    point = torch.ones_like(point)
                direction = random_direction(point, seed, None)
                directions[index] = self._replay.constrain(index, direction)
            slopes = self._slopes(directions)
            for at, probe in enumerate((self.real, self.random)):
                claim = self._claim(probe, name)
                terms = claim * (as_real(directions[index]) if index is not None else 0)
                for convention, measured in found.items():
                    pending.append((measured[at], self._sums(convention, probe, terms, slopes)))
        gathered = self._lockstep.team.gather([sums for _, sums in pending])
        for (sides, _), *of_ranks in zip(pending, *gathered, strict=True):
            sides.append(self._sides(name, _Sums(*map(sum, zip(*of_ranks, strict=True)))))
        return found

    def _slopes(self, directions: dict[int, Tensor]) -> list[_Slopes]:
        step = self._eps ** (1 / 3)
        ahead, behind, far_ahead, far_behind = (
            self._lockstep.forward(self._replay, self._replay.moved(directions, n * step)).outputs
            for n in (1, -1, 2, -2)
        )
        found = []
        for centre, *moved in zip(self._centre, ahead, behind, far_ahead, far_behind, strict=True):
            up, down, far_up, far_down = map(as_real, moved)
            slope = (up - down) / (2 * step)
            error = slope - (far_up - far_down) / (4 * step)
            # At a kink the slopes on the two sides differ, however short the step is.
            bend = (4 * (up + down) - (far_up + far_down) - 6 * centre) / (4 * step)
            parts = (slope, error, bend, centre * self._eps / step)
            found.append(_Slopes(*(part.nan_to_num(0, 0, 0) for part in parts)))
        return found

    def _sums(
        self, convention: RankConvention, probe: JointProbe, terms: Tensor, slopes: list[_Slopes]
    ) -> _Sums:
        share = 1 / self.size if convention.copies is RankCopies.WHOLE else 1.0
        measured = bias = squares = noise = 0.0
        positions = self._replay.call.output_positions
        for position, cotangent, of in zip(positions, probe.cotangents, slopes, strict=True):
            if cotangent is not None:
                is_once = convention.counts_output_once and position in self._copied
                v = as_real(cotangent) / (self.size if is_once else 1)
                measured += float(v @ of.slope)
                bias += abs(float(v @ of.error)) + abs(float(v @ of.bend))
                squares += norm(v * of.slope) ** 2
                noise += sum(norm(v * part) ** 2 for part in (of.error, of.bend, of.rounding))
        claimed = share * terms
        return _Sums(float(claimed.sum()), measured, norm(claimed) ** 2, squares, bias, noise)

    def _sides(self, name: str, sums: _Sums) -> Sides:
        # The errors of copies add up, and do not average out.
        scale = math.sqrt(self.size * max(sums.claimed_squares, sums.measured_squares))
        copies = (self.inputs[name], self.gradients[name], *self.cotangents.values())
        spread = sum(each.spread for each in copies)
        doubt = sums.bias + math.sqrt(self.size * sums.noise)
        doubt += tolerances.BETWEEN_RUNS * spread * scale
        return Sides(sums.claimed, sums.measured, scale, doubt)
