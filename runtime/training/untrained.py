"""Judges, over all the traced steps, which parameters and loss terms never get a gradient."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch.autograd.graph import Node

from gradlint.runtime.record.call import Call
from gradlint.runtime.record.optimisers import optimisers_alive
from gradlint.runtime.record.provenance import (
    NO_PROVENANCE,
    Cut,
    How,
    Provenance,
    ProvenanceTable,
    bits,
    joined,
)
from gradlint.runtime.sites import Line
from gradlint.runtime.training.captures import Captures
from gradlint.runtime.training.escapes import EscapeRoute
from gradlint.runtime.training.loss_terms import dead_terms

_DELIBERATE = (How.DETACH, How.NO_GRAD, How.SAMPLE, How.COLLECTIVE)
"""What a collective costs depends on the other ranks, and has a rule of its own."""


@dataclass
class Untrained:
    """What one cut costs."""

    cut: Cut
    parameters: list[torch.nn.Parameter] = field(default_factory=list)
    """The parameters that got no gradient at all. If none, the cut costs only a term of the
    loss."""
    sum_line: Line | None = None
    is_waiting: bool = False
    """The parameters' optimiser has had no turn yet, like a generator's while its critic trains."""
    is_whole_loss: bool = False
    """The cut leaves a loss with no way back to any parameter."""
    raises: bool = False


class UntrainedFinder:
    def __init__(self, provenances: ProvenanceTable) -> None:
        self._provenances = provenances
        self.captures = Captures(provenances)
        self._at_losses = NO_PROVENANCE
        self._has_grad = 0
        self._dead_terms: dict[Line | None, Provenance] = {}
        self._dead_losses = 0
        self._refused_losses = 0
        self._graph_lines: set[Line] = set()
        self._optimisers: list[set[int]] = []
        self._looked_for = 0
        self._latest = NO_PROVENANCE
        self._starving_cuts = 0
        self._cut_off = 0
        """The starved parameters that the loss before their step depended on, but did not reach.
        An inner loss or a critic's may reach them, and still it trains nothing."""
        self._applied = 0
        """The parameters for which a step has found a gradient."""
        self._starved: set[int] = set()
        """The ids of the parameters whose optimiser has stepped, and found no gradient."""
        self._route = functools.cache(lambda line, _: EscapeRoute(line, self._graph_lines))

    def saw_loss(self, provenance: Provenance, *, raised: bool) -> None:
        self._at_losses = joined([self._at_losses, provenance])
        self._latest = provenance
        self._dead_losses |= provenance.last_cuts
        self._refused_losses |= provenance.last_cuts * raised

    def saw_backward(
        self, roots: Sequence[Node | None], calls: Collection[Call], line: Line | None
    ) -> None:
        self.captures.saw_backward(roots, calls)
        for call, provenance in dead_terms(roots):
            known = self._dead_terms.get(call.site.line, NO_PROVENANCE)
            self._dead_terms[call.site.line] = joined([known, provenance])
        self._graph_lines |= {line} if line else set()
        for call in calls:
            self._graph_lines |= {call.site.line} if call.site.line else set()
            for bit in bits(call.cuts_of_outputs):
                self._provenances.cuts[bit].source_was_trained = True

    def saw_idle_step(self, parameters: Iterable[torch.Tensor]) -> None:
        """The latest loss was meant to train these, so its cuts are the first to be blamed."""
        ids = set(map(id, parameters))
        self._starved |= ids
        self._starving_cuts |= self._latest.cuts
        self._cut_off |= self._mask_of(ids) & self._latest.lost & ~self._latest.live

    def saw_applied(self, parameters: Iterable[torch.Tensor | None]) -> None:
        self._applied |= self._mask_of(set(map(id, parameters)))

    def is_trained(self, bit: int) -> bool:
        live = self._at_losses.live & ~self.captures.unreached
        return bool(((live | self._has_grad) & ~(self._cut_off & ~self._applied)) >> bit & 1)

    def shapes_a_loss(self, parameter: torch.nn.Parameter) -> bool:
        return bool(self._at_losses.lost & self._provenances.bit_of(parameter))

    def groups(self) -> list[Untrained]:
        found: dict[Cut, Untrained] = {}
        for cut, mask in self._cuts_of_untrained():
            parameters = [self._provenances.parameters[bit] for bit in bits(mask)]
            group = found.setdefault(cut, Untrained(cut))
            group.parameters += parameters
            group.is_whole_loss = any(
                self._provenances.cuts[bit] is cut for bit in bits(self._dead_losses)
            )
            group.is_waiting = self._is_waiting(mask)
        for cut, line in self._cuts_of_terms():
            found.setdefault(cut, Untrained(cut, sum_line=line))
        for bit in bits(self._refused_losses):
            cut = self._provenances.cuts[bit]
            found.setdefault(cut, Untrained(cut)).raises = True
            break
        return list(found.values())

    def is_teacher(self, group: Untrained, in_eval: Collection[int]) -> bool:
        """With no optimiser to tell, a detached model is one if it is a copy or in eval mode."""
        parameters = group.parameters
        has_optimiser = any(map(self._mask_of, self._optimisers))
        if group.cut.how is not How.DETACH or has_optimiser or not parameters:
            return False
        trained = [
            each for bit, each in self._provenances.parameters.items() if self.is_trained(bit)
        ]
        largest = max(parameters, key=torch.Tensor.numel)
        is_copy = largest.dim() > 1 and any(
            each.device == largest.device and torch.equal(each, largest) for each in trained
        )
        return is_copy or (bool(trained) and all(id(each) in in_eval for each in parameters))

    def _untrained(self) -> int:
        # Compiled code sends zeros, and not nothing, from the outputs that no loss uses.
        flat = self._provenances.has_assigned or any(
            c.how is How.FLAT for c in self._provenances.cuts
        )
        untrained = 0
        for bit, parameter in self._provenances.parameters.items():
            # It may have got its gradient by hand, or by a way that the tracer cannot see.
            is_in_doubt = flat and not self.is_trained(bit)
            if parameter.grad is not None and (not is_in_doubt or parameter.grad.to_dense().any()):
                self._has_grad |= 1 << bit
            if parameter.requires_grad and not self.is_trained(bit):
                untrained |= 1 << bit
        return untrained

    def _cuts_of_untrained(self) -> Iterator[tuple[Cut, int]]:
        untrained = self._untrained()
        starved = self._at_losses.lost & self._mask_of(self._starved)
        ways = [Provenance(lost=starved, cuts=self._starving_cuts), self._at_losses]
        for (line, _), provenance in self._provenances.escapes.items():
            if provenance.lost & untrained and self._escape(line).reaches(self._graph_lines):
                ways.append(provenance)
        for way in ways:
            cuts = [self._provenances.cuts[bit] for bit in bits(way.cuts)]
            # A mask, an index or an inner gradient only steers. Blame the cut that carries values.
            for cut in sorted(cuts, key=lambda cut: cut.how in (How.DISCRETE, How.NO_GRAPH)):
                if mask := self._meant_to_train(cut.parameters & way.lost & untrained, cut):
                    untrained &= ~mask
                    yield cut, mask

    def _escape(self, line: Line) -> EscapeRoute:
        return self._route(line, len(self._graph_lines))

    def _meant_to_train(self, mask: int, cut: Cut) -> int:
        """Leaves out running averages, and the teachers and targets that no optimiser holds."""
        if mask & ~self._looked_for:
            self._looked_for |= mask
            self._optimisers = optimisers_alive()
        held = self._mask_of(set().union(*self._optimisers))
        # An optimiser that holds no parameter that ran works on copies, and tells nothing.
        if held or cut.how is How.NO_GRAD:
            mask &= held
        return mask & ~self._provenances.updated_by_hand

    def _mask_of(self, ids: set[int]) -> int:
        return sum(
            1 << bit for bit, each in self._provenances.parameters.items() if id(each) in ids
        )

    def _is_waiting(self, mask: int) -> bool:
        if mask & self._mask_of(self._starved):
            return False
        own = [held for held in map(self._mask_of, self._optimisers) if held & mask]
        return bool(own) and not any(self.is_trained(b) for held in own for b in bits(held))

    def _cuts_of_terms(self) -> Iterator[tuple[Cut, Line | None]]:
        cuts = self._provenances.cuts
        terms = {**self._dead_terms, None: Provenance(last_cuts=self._dead_losses)}
        for line, provenance in terms.items():
            killers = [cuts[bit] for bit in bits(provenance.last_cuts)]
            if killers and not any(cut.how in _DELIBERATE for cut in killers):
                # `x + (x.round() - x).data` is the old spelling of a straight-through estimator.
                is_rounded = any(cuts[bit].how is How.FLAT for bit in bits(provenance.cuts))
                is_meant = killers[0].source_was_trained or is_rounded
                if not (killers[0].how is How.DATA and is_meant):
                    yield killers[0], line
            elif line is not None and not killers:
                yield from ((cut, line) for cut in self._escapes_added_at(line))

    def _escapes_added_at(self, line: Line) -> Iterator[Cut]:
        for (escape, operation), provenance in self._provenances.escapes.items():
            for cut in (self._provenances.cuts[bit] for bit in bits(provenance.last_cuts)):
                # A number that also trains is being logged; an array may be computed with.
                is_logged = cut.source_was_trained and operation != "Tensor.numpy"
                is_meant = is_logged or cut.how in (How.NO_GRAD, How.SAMPLE)
                if not is_meant and self._escape(escape).is_added_at(line):
                    yield cut
