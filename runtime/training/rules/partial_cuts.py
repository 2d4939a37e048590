"""A parameter gets only a part of its gradient, since one of its ways to the loss is cut."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from torch import Tensor

from gradlint.core.findings import display_path
from gradlint.results.cuts import PartialCut
from gradlint.runtime.codes import partial_gradient
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.detours import Detour, Entry, Trait
from gradlint.runtime.record.provenance import NO_PROVENANCE, Cut, How, bits, joined
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.cut_roles import CutRole, role_of
from gradlint.runtime.training.cuts import cure_for, may_be_lifted, place_of
from gradlint.runtime.training.escapes import EscapeRoute
from gradlint.runtime.training.history import Pass
from gradlint.runtime.training.lost_share import lost_share
from gradlint.runtime.training.pass_graph import PassGraph
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import NAMES_KEPT, LoopFault

_SLIPS = (How.DATA, How.REWRAP, How.ESCAPE, How.SAMPLE, How.NO_GRAD, How.CONTAINER)
_NEGLIGIBLE = 0.03
_PASSES_JUDGED = 3


class PartialCuts(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._provenances = loop.provenances
        self._at_loss = NO_PROVENANCE
        self._listed: dict[Cut, int] = {}
        """With the mask of the parameters that lose by each."""
        self._judged: collections.Counter[Cut] = collections.Counter()
        self._meant: set[Cut] = set()
        self._found: dict[Cut, tuple[LoopFault, object]] = {}
        """With the loss that each was found in."""

    def before_pass(self) -> None:
        self._at_loss = NO_PROVENANCE

    def saw_losses(self, losses: Sequence[object], *, is_outermost: bool) -> None:
        tensors = [each for each in losses if isinstance(each, Tensor)]
        self._at_loss = joined([self._at_loss, *map(self._provenances.of, tensors)])

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        reaching = [self._provenances.cuts[bit] for bit in bits(self._at_loss.cuts)]
        for cut in reaching:
            if cut.how is not How.DISCRETE:
                self._list(cut, cut.parameters & self._at_loss.lost)
        for cut, (fault, loss) in self._found.items():
            if fault.may_be_staged and loss == source.loss and cut not in reaching:
                self._meant.add(cut)
        detours = list(self.loop.recorder.follower.detours)
        constants = [each for d in detours for each in d.entries if each.call in watch.flows]
        suspects = [(each, self._suspect_entries(each, watch)) for each in detours]
        if suspects := [(detour, entries) for detour, entries in suspects if entries]:
            graph = PassGraph(watch)
            for detour, entries in suspects:
                self._judge(detour, entries, graph, constants, source)
            self._judged.update({detour.cut for detour, _ in suspects})

    def _list(self, cut: Cut, behind: int) -> None:
        """Every cut that costs a parameter a part of its gradient is listed, meant or not."""
        known = self._listed.get(cut, 0)
        if not behind & self._at_loss.live & ~known:
            return
        self._listed[cut] = known | behind & self._at_loss.live
        listed = self.loop.names_in_models(self._parameters(self._listed[cut])[:NAMES_KEPT])
        location, _ = place_of(cut)
        path, line = (display_path(location.path), location.line) if location else (None, None)
        entry = PartialCut(path, line, cut.describe(), tuple(listed))
        self.loop.results.partial_cuts[path, line, entry.how] = entry

    def _parameters(self, mask: int) -> list[Tensor]:
        known = self._provenances.parameters
        return [known[bit] for bit in bits(mask) if bit in known]

    def _suspect_entries(self, detour: Detour, watch: BackwardObserver) -> list[Entry]:
        """Where smooth values from a cut that may be a slip enter this pass's graph."""
        cut = detour.cut
        if cut.how not in _SLIPS or cut in self._meant or self._judged[cut] >= _PASSES_JUDGED:
            return []
        # A value from another forward, such as a rollout's, is data to this one.
        if detour.ancestry and not any(step.call in watch.flows for step in detour.ancestry):
            return []
        # A parameter that gets no gradient at all has a finding of its own.
        if detour.parameters & ~self._at_loss.live or (
            cut.how is How.SAMPLE and not cut.has_rsample
        ):
            return []
        entries = [each for each in detour.entries if each.call in watch.flows]
        if cut.how is How.NO_GRAD:
            entries = [each for each in entries if self._is_fixed_layer(each.trail.weight)]
        if cut.how is How.ESCAPE and cut.line is not None:
            lines = {each.trail.returned_at for each in entries} - {None}
            route = EscapeRoute(cut.line, [line for line in lines if line]) if lines else None
            entries = [
                each
                for each in entries
                if (line := each.trail.returned_at) is None or (route and route.covers(line))
            ]
        return [each for each in entries if not each.trail.traits & Trait.STEPPED]

    def _is_fixed_layer(self, address: int | None) -> bool:
        """A layer that an optimiser holds, and that gets no gradient, has a finding of its own."""
        held = (each for state in self.history.optimisers.values() for each in state.tensors)
        starved = (each for each in held if each.requires_grad and not self.history.find(each))
        return address is not None and all(each.data_ptr() != address for each in starved)

    def _judge(
        self,
        detour: Detour,
        entries: Sequence[Entry],
        graph: PassGraph,
        constants: Sequence[Entry],
        source: Pass,
    ) -> None:
        cut = detour.cut
        if not (detour.ancestry or detour.source in graph.leaves):
            return
        role = role_of(detour, entries, graph, constants)
        if role is CutRole.BY_DESIGN:
            self._meant.add(cut)
        elif role is CutRole.FEATURE and cut not in self._found:
            self._list(cut, detour.parameters)
            share = lost_share(detour, entries, graph) if detour.ancestry else None
            if share is not None and share < _NEGLIGIBLE:
                self._judged[cut] = _PASSES_JUDGED
            else:
                self._found[cut] = (self._fault(detour, entries, share, source), source.loss)

    def _fault(
        self, detour: Detour, entries: Sequence[Entry], share: float | None, source: Pass
    ) -> LoopFault:
        cut, (location, _) = detour.cut, place_of(detour.cut)
        size = "" if share is None else f"; the lost part is {share:.0%} of the part that arrives"
        fault = LoopFault(
            partial_gradient.RULE,
            f"{{names}} get only a part of their gradient: {cut.describe()}{size}",
            location,
            source.number,
            self._parameters(detour.parameters) or [each.leaf() for each in source.leaves],
            [(entries[0].call.site.line, "the value comes back here, as a constant")],
            {"cut": cut.how.name.lower(), "op": cut.operation, "lost_share": share},
            cure_for(cut),
        )
        if cut.how is How.NO_GRAD:
            fault.help = "run it with gradients on, and freeze it with `requires_grad_(False)`"
            fault.may_be_staged = may_be_lifted(cut, self.history)
        return fault

    def faults(self) -> Iterator[LoopFault]:
        return (fault for cut, (fault, _) in self._found.items() if cut not in self._meant)
