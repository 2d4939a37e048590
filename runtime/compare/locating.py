"""Finds the candidate's line where the two programs part: forward, then backward, then the loop."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradlint.core.findings import Location
from gradlint.runtime.compare.cause import Cause, Phase
from gradlint.runtime.compare.differences import Comparison, Difference, steps_of
from gradlint.runtime.compare.inputs import Input, Mismatch, mismatch_of
from gradlint.runtime.compare.loop import Loop
from gradlint.runtime.compare.moments import Moments
from gradlint.runtime.compare.pairing import LEAST_TOLERANCE, Form, Graph, Pairing, reachable
from gradlint.runtime.compare.recording import Recording, Role, Value

_SCALINGS = frozenset("mul mul_ div div_ __rdiv__ __rmul__ true_divide neg".split())
_MOST_TOLERANCE = 0.02
"""Beyond it, too many values would agree by chance."""


def _passes(run: Recording, rank: int, index: int, step: int) -> range:
    """The backward passes that led to a weight's step, or to any weight's if it skipped that
    step."""
    every = [steps_of(run, rank, index), *run.logs[rank].steps.values()]
    return next(steps[step - 1].passes for steps in every if len(steps) >= step)


class Locator:
    def __init__(self, comparison: Comparison, differences: Sequence[Difference]) -> None:
        """`differences` are those of one step's gradients."""
        reference, candidate = comparison.reference, comparison.candidate
        first = max(differences, key=lambda each: each.is_significant)
        partner = reference.partner_of(first.rank)
        self._own = Graph(candidate, _passes(candidate, first.rank, first.link.own, first.step))
        self._other = Graph(reference, _passes(reference, partner, first.weight.index, first.step))
        noise = [each.noise / (each.scale or 1) for each in differences]
        typical = min(statistics.median(noise) / 2, _MOST_TOLERANCE)
        tolerance = max(LEAST_TOLERANCE, comparison.rounding, typical)
        self._candidate = Pairing(self._own, self._other, tolerance)
        self._reference = Pairing(self._other, self._own, tolerance)
        self._gradient_tolerance = max(3 * tolerance, min(max(noise), 5 * _MOST_TOLERANCE))
        self._loop = Loop(comparison, differences, self._own, self._other)
        self._differences = differences

    @property
    def has_seen_forward(self) -> bool:
        return all(any(v.is_learned for v in graph.values) for graph in (self._own, self._other))

    def mismatch(self) -> Mismatch | None:
        """What the programs were given differently. If so, no line of theirs is to blame."""
        mismatch = mismatch_of(self._candidate, self._reference)
        return None if mismatch and self._drops_batches(mismatch) else mismatch

    def doubts_layout(self) -> bool:
        """Whether a fused weight's parts may lie otherwise than was guessed."""
        ops = {value.op for graph in (self._own, self._other) for value in graph.values}
        if "multi_head_attention_forward" in ops:
            return False  # It hides its parts, but they do lie one after another.
        links = [link for link in self._own.run.first.links if link.is_guess]
        parts = [
            (self._candidate, {link.own for link in links if link.own_rows[1] is None}),
            (self._reference, {link.reference for link in links if link.own_rows[1] is not None}),
        ]
        return any(
            not pairing.is_shared(consumer)
            for pairing, indices in parts
            for consumer in [
                value
                for value in pairing.own.values
                if any(each.weight in indices for each in pairing.own.inputs[value])
            ][:2]
        )

    def _drops_batches(self, mismatch: Mismatch | None) -> bool:
        """Whether the data that the candidate's loss lacks did go through its model."""
        if mismatch is None or mismatch.input is not Input.DATA:
            return False
        whole = Graph(self._own.run, self._own.passes, with_dead_ends=True)
        tolerance = self._candidate.tolerance
        pairings = Pairing(whole, self._other, tolerance), Pairing(self._other, whole, tolerance)
        return mismatch_of(*pairings) is None

    def cause(self) -> Cause:
        if self._drops_batches(mismatch_of(self._candidate, self._reference)):
            detail = "the loss of some of the data never reaches `backward`"
            return Cause(Phase.LOOP, self._loop.backward_line, detail)
        if self._own.is_transformed or self._other.is_transformed:
            detail = "`torch.func` hides where the gradients part"
            if any(value.is_learned for value in self._candidate.parted):
                return self._in_forward()
            return Cause(Phase.BACKWARD, self._loop.backward_line, detail)
        scale = self._loss_scale()
        return (
            self._loop.unheld_weights()
            or self._stale_weights()
            or (self._in_forward() if scale is None else self._in_backward(scale))
            or self._loop.cause()
            or self._at_weights()
            or self._in_scale()
        )

    # Forward

    def _stale_weights(self) -> Cause | None:
        """The optimiser's weights agree, so others in forward are copies that fell behind."""
        whole = {
            link.own
            for link in self._own.run.first.links
            if link.is_whole and not link.is_transposed
        }
        weights = (value for value in self._own.values if value.weight in whole and value.moments)
        stale = next((value for value in weights if not self._candidate.pairs(value)), None)
        if stale and self._differences[0].step > 1:
            detail = "the forward pass uses other weights than this step left"
            related = ((stale.place.line, "they are used here"),)
            return Cause(Phase.LOOP, self._loop.step_line, detail, related)
        return None

    def _loss_scale(self) -> float | None:
        """The factor between the gradients where backward starts; None if more differs."""
        edges = [*self._edge_of(self._candidate), *self._edge_of(self._reference)]
        if any(value.role is Role.WEIGHT for _, value in edges):
            return None
        if any(pairing.own.inputs[value] == [] for pairing, value in edges):
            return None
        points = [value for value in reversed(self._own.values) if self._gradient_pairs(value)]
        pairs = [
            pair
            for value in points
            for pair in self._gradient_pairs(value)
            if not any(form.is_of_copies for form in pair)
        ]
        scale = next(filter(None, (_factor(a.gradient, b.gradient) for a, b in pairs)), 1.0)
        for pairing, value in edges:
            factor = scale if pairing is self._candidate else 1 / scale
            forms = [(a, b) for a, b in pairing.pairs(value) if a.moments.size > 1]
            if forms and not any(self._agree(a, b, factor) for a, b in forms):
                return None
        scalars = {
            value.place
            for pairing, value in edges
            if pairing is self._candidate and value.moments and value.moments.size == 1
        }
        return None if len(scalars) > 1 else scale

    @staticmethod
    def _edge_of(pairing: Pairing) -> Iterator[tuple[Pairing, Value]]:
        """The shared values from which the parted ones get their gradient path."""
        parted = set(pairing.parted)
        for value in dict.fromkeys(i for each in pairing.parted for i in pairing.own.inputs[each]):
            if value not in parted and value.is_differentiable:
                yield pairing, value

    def _in_forward(self) -> Cause:
        first, theirs = map(_first_parted, (self._candidate, self._reference))
        reference_line = theirs.place.line if theirs else None
        if first is None:
            line = self._own.roots[0].place.line
            detail = "the reference's loss has a term or a step that this one lacks"
            return Cause(
                Phase.FORWARD, line, detail, reference_line=reference_line, loses_term=True
            )
        cause = self._blame(first, f"`{first.op}` gives a value that the reference never has")
        if self._other.has_line(first.place.line):
            cause = self._behind_unchanged_line(first) or self._mean_of_means(first) or cause
        if "dropout" in first.op or (theirs and "dropout" in theirs.op):
            detail = "dropout differs from the reference's; look at its rate, and at `eval()`"
            cause = replace(cause, detail=detail)
        return replace(cause, reference_line=reference_line)

    def _mean_of_means(self, first: Value) -> Cause | None:
        """The same loss of the same values can differ only in how the batch is split."""
        parts = [_parts_of(self._own), _parts_of(self._other)]
        if parts[0] == parts[1] or not first.op.endswith(("mean", "_loss", "cross_entropy")):
            return None
        detail = (
            f"`{first.op}` averages each of {max(parts)} parts of the batch by itself, "
            "which gives the samples other weights"
        )
        return self._blame(first, detail)

    def _behind_unchanged_line(self, first: Value) -> Cause | None:
        """The reference runs this line too, so its input differs: a mask or a setting."""
        used = ((first.place.line, "the values first differ here"),)
        behind = reachable([first], self._own.sources)
        for value in self._candidate.parted:
            if value in behind and not self._other.has_line(value.place.line):
                detail = f"`{value.op}` gives a value that the reference never has"
                return Cause(Phase.FORWARD, value.place.line, detail, used)
        if not self._other.has_line(first.place.built):
            detail = f"the `{first.op}` of a module that is built here gives another value"
            return Cause(Phase.FORWARD, first.place.built, detail, used)

        def rearranged(value: Value) -> list[Value]:
            is_open = value is first or not _is_new_activation(self._candidate, value)
            return self._own.inputs[value] if is_open else []

        # The moments are blind to some wrong orders, and to one shared value in place of another.
        for value in sorted(reachable([first], rearranged), key=lambda each: -each.number):
            is_suspect = value.role is Role.COMPUTED and rearranged(value)
            if is_suspect and not (self._other.has_line(value.place.line) or self._is_part(value)):
                detail = f"`{value.op}` arranges its values otherwise than the reference does"
                return Cause(Phase.FORWARD, value.place.line, detail, used)
        return None

    def _is_part(self, value: Value) -> bool:
        """Whether the value is a micro-batch or a rank's share, which only the candidate takes."""
        whole = next((each.moments for each in self._own.inputs[value]), None)
        if not (whole and value.moments) or _parts_of(self._own) == _parts_of(self._other):
            return False
        return value.moments.row == whole.row and value.moments.size < whole.size

    @staticmethod
    def _blame(value: Value, detail: str, phase: Phase = Phase.FORWARD) -> Cause:
        return Cause(phase, value.place.line, detail, ((value.place.inner, "which runs this"),))

    # Backward

    def _gradient_pairs(self, value: Value) -> list[tuple[Form, Form]]:
        """The value's forms and their partners, if their gradients ought to be equal."""
        if not _holds_whole_gradient(self._candidate, value):
            return []
        return [
            (own, other)
            for own, other in self._candidate.pairs(value)
            if _holds_whole_gradient(self._reference, other.values[0])
        ]

    def _agree(self, own: Form, other: Form, factor: float) -> bool:
        if own.gradient is None or other.gradient is None:
            return not any(each.squares for each in (own.gradient, other.gradient) if each)
        theirs = other.gradient.times(factor)
        if own.is_of_copies or other.is_of_copies:
            return own.gradient.has_pattern_of(theirs, self._gradient_tolerance)
        return own.gradient.is_close(theirs, self._gradient_tolerance)

    def _in_backward(self, scale: float) -> Cause | None:
        if redraw := self._loop.redraw():
            return redraw
        last_first = self._own.values[::-1]
        agrees = {
            value: any(self._agree(own, other, scale) for own, other in pairs)
            for value in sorted(last_first, key=self._own.rank.__getitem__)
            if (pairs := self._gradient_pairs(value))
        }

        def heals(value: Value) -> bool:
            """Two right formulas may share a value, and send other gradients through it."""
            inputs = self._own.inputs
            behind = reachable(inputs[value], lambda v: [] if v in agrees else inputs[v])
            nearest = [agrees[each] for each in behind if each in agrees]
            is_layer = any(each.role is Role.WEIGHT for each in behind)
            return bool(nearest) and all(nearest) and not is_layer

        wrong = [value for value in agrees if not (agrees[value] or heals(value))]
        # A value that has no gradient at all is firmer evidence than one that has another.
        for value in (each for each in wrong if not each.is_differentiable):
            cause = self._cut_before(value)
            if cause and not self._other.has_line(cause.line):
                return cause
        return (self._cut_before(wrong[0]) or self._above(wrong[:1])) if wrong else None

    def _is_cut(self, value: Value) -> bool:
        has_path = any(each.is_differentiable for each in self._own.inputs[value])
        is_read = value.role is Role.GRADIENT or value.is_integral
        return has_path and not (value.is_differentiable or is_read)

    def _blame_cut(self, cut: Value) -> Cause:
        if line := cut.place.checkpoint:
            cause = Cause(Phase.BACKWARD, line, "no gradient passes through this checkpoint")
        else:
            cause = self._blame(cut, f"no gradient passes through `{cut.op}`", Phase.BACKWARD)
        return replace(cause, loses_term=True)

    def _cut_before(self, value: Value) -> Cause | None:
        def plain_inputs(each: Value) -> list[Value]:
            return [] if each.is_differentiable else self._own.inputs[each]

        behind = reachable([value], plain_inputs)
        cuts = [each for each in self._own.values if each in behind and self._is_cut(each)]
        new = [cut for cut in cuts if not self._other.has_line(cut.place.line)]
        if cuts and not value.is_differentiable:
            return self._blame_cut((new or cuts)[0])
        return None if value.is_differentiable else self._at_weights()

    def _above(self, values: Sequence[Value]) -> Cause:
        """Blames one of the ops between values whose gradient differs and the next that agree."""

        on_path = self._own.on_path

        def consumers(each: Value) -> list[Value]:
            is_end = each not in values and self._gradient_pairs(each)
            return [] if is_end else [c for c in self._own.consumers[each] if c in on_path]

        region = reachable(values, consumers)
        ops = [each for each in self._own.values if each in region and each not in values]
        new = [each for each in ops if not self._other.has_line(each.place.line)]
        hooks = (each.hook for each in (*values, *ops))
        if hook := next((line for line in hooks if not self._other.has_line(line)), None):
            return Cause(Phase.BACKWARD, hook, "this hook changes a gradient")
        if relay := next((each for each in reversed(ops) if each.role is Role.GRADIENT), None):
            return self._blame(relay, "this line hands on another gradient", Phase.BACKWARD)
        if cut := next(filter(self._is_cut, new), None):
            return self._blame_cut(cut)
        if function := next((each for each in (*new, *ops) if each.backward), None):
            return _blame_function(function)
        if cut := next(filter(self._is_cut, ops), None):
            return self._blame_cut(cut)
        first = next(iter((*new, *ops)), values[0])
        detail = f"the values agree, but another gradient comes back through `{first.op}`"
        return self._blame(first, detail, Phase.BACKWARD)

    def _at_weights(self) -> Cause | None:
        """For gradients that agree all the way down, except at some weights."""
        indices = self._loop.weights_that_backward_got_wrong()
        frozen = self._own.run.first.frozen_at
        if line := next((frozen[index] for index in indices if index in frozen), None):
            return Cause(Phase.SET_UP, line, "this line freezes what the reference trains")
        linked = {link.own for link in self._own.run.first.links}
        for value in (each for each in self._own.values if each.role is Role.WEIGHT):
            is_extra = value.weight is not None and value.weight not in linked
            if indices and is_extra and value.is_differentiable and self._candidate.pairs(value):
                return self._blame(
                    value, "this weight is a copy, where the reference ties two", Phase.BACKWARD
                )
        used = [value for value in self._own.values if value.weight in indices]
        return self._above(used) if used else None

    def _in_scale(self) -> Cause:
        """For gradients that differ by one factor from the start of backward."""
        backward: tuple[tuple[Location | None, str], ...]
        backward = ((self._loop.backward_line, "backward starts here"),)
        detail = "the loss is scaled otherwise than the reference's"
        top = reachable(
            self._own.roots, lambda v: [] if self._gradient_pairs(v) else self._own.inputs[v]
        )
        parted = [value for value in self._candidate.parted if value.is_learned]
        function = next((v for v in self._own.values if v in top and v.backward), None)
        if function and not parted and not self._other.has_line(function.place.line):
            return _blame_function(function)
        scalings = [value for value in self._own.roots if value.op in _SCALINGS]
        if first := next(iter((*parted, *scalings)), None):
            return Cause(Phase.LOOP, first.place.line, detail, backward)
        return Cause(Phase.LOOP, self._loop.backward_line, detail)


def _parts_of(graph: Graph) -> int:
    """Into how many micro-batches, over all ranks, a step's batch is split."""
    return len(graph.passes) * len(graph.run.logs)


def _first_parted(pairing: Pairing) -> Value | None:
    """Indices and masks come last, since a right program may keep them in another form."""
    learned = (value for value in pairing.parted if value.is_learned)
    return min(learned, key=lambda value: value.is_integral, default=None)


def _blame_function(value: Value) -> Cause:
    detail = f"the values agree, but the backward of `{value.op}` returns another gradient"
    return Cause(Phase.BACKWARD, value.backward, detail, ((value.place.line, "its forward"),))


def _holds_whole_gradient(pairing: Pairing, value: Value) -> bool:
    """A view or a copy of an activation gets only a part of its gradient."""
    graph, moments = pairing.own, value.moments
    if not (moments and moments.size > 1 and moments.squares) or value.is_integral:
        return False
    return value in graph.on_path and _is_new_activation(pairing, value)


def _is_new_activation(pairing: Pairing, value: Value) -> bool:
    """Whether it depends on the weights and the data, and has other elements than its inputs."""
    graph, moments = pairing.own, value.moments
    if not (moments and value.is_learned and value in graph.with_data):
        return False
    inputs = (each.moments for each in graph.inputs[value] if each.is_learned)
    return not any(each and moments.has_elements_of(each, pairing.tolerance) for each in inputs)


def _factor(own: Moments | None, other: Moments | None) -> float | None:
    if not (own and other and own.squares and other.squares):
        return None
    agreement = own.pattern * other.pattern if own.row == other.row else own.total * other.total
    return math.copysign(math.sqrt(own.squares / other.squares), agreement)
