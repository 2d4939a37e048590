"""A collective that autograd does not know lies between the parameters and the loss."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.core.findings import Finding
from gradlint.results.ranks import Crossing, Group
from gradlint.runtime import internals
from gradlint.runtime.codes import collective_cuts_graph, unreduced_gradient
from gradlint.runtime.record import ownership
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.copies import Copies
from gradlint.runtime.record.provenance import bits
from gradlint.runtime.sites import Line
from gradlint.runtime.training import checksums, factors
from gradlint.runtime.training.communication import (
    Collective,
    CommunicationPattern,
    wrapper_of,
)
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Gradient, OptimiserState, Pass
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_FIRST_STEPS = 6
_MOST_CALLS = 16
"""From one line, in one step."""
_IN_PLACE = (CommunicationPattern.SUM, CommunicationPattern.MEAN, CommunicationPattern.BROADCAST)
_COPYING = (
    CommunicationPattern.GATHER,
    CommunicationPattern.SCATTER,
    CommunicationPattern.ALL_TO_ALL,
)

_CUT = "the copies from `{op}` feed the loss, and no gradient comes back through them"
_DROPPED = (
    "each rank has a loss of its own after `{op}`, whose gradient for the other ranks' parts is "
    "dropped: splicing in the local part does not bring it back"
)
_UNSUMMED = "each rank gets a different gradient for the result of `{op}`, and they are not summed"
_MISLAID = (
    "`{op}` overwrites a value in the graph with another rank's, and the gradient goes to the "
    "value that was overwritten"
)
_TOO_SMALL = (
    "after `{op}` each rank computes the whole loss but only its own part of the gradient, which "
    "DDP then averages: it is {ranks} times too small"
)


@dataclass(eq=False)
class _Exchange:
    """A hook in the graph holds it, so it must not hold the graph."""

    name: str
    pattern: CommunicationPattern
    group: Group
    line: Line | None
    key: Hashable
    parameters: int
    is_in_no_grad: bool = False
    is_detached: bool = False
    copies: Copies | None = None
    values: Tensor | None = None
    """The sums of what a broadcast overwrote."""
    gradient: Tensor | None = None
    """The sums of what backward brought to the result."""
    maker: Call | None = None


class RawCollectives(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._sites, self._detach_tracker = loop.recorder.sites, loop.recorder.detach_tracker
        self._calls: collections.Counter[Line | None] = collections.Counter()
        self._pending: list[_Exchange] = []
        self._counts: collections.deque[tuple[Tensor, int]] = collections.deque(maxlen=_MOST_CALLS)
        """Numbers that were summed over the ranks, with their versions then."""
        self._steps = 0
        self._too_small: list[tuple[Crossing, Pass]] = []
        self._speaks_in_backward = False

    def saw_collective(self, collective: Collective) -> None:
        self._speaks_in_backward |= internals.in_backward()
        if not (collective.is_raw and collective.inputs):
            return
        source, pattern = collective.inputs[0], collective.pattern
        is_plain = internals.is_ordinary(source) and not source.is_inference()
        if not is_plain or isinstance(source, torch.nn.Parameter):
            return
        provenance, has_graph = (
            self._detach_tracker.provenances.of(source),
            source.grad_fn is not None,
        )
        is_copying = pattern in _COPYING and (has_graph or bool(provenance.lost))
        if pattern is CommunicationPattern.SUM and not has_graph and source.numel() == 1:
            self._counts.append((source, internals.version_of(source)))
        if not (is_copying or (pattern in _IN_PLACE and has_graph)):
            return
        line = self._sites.current().line
        self._calls[line] += 1
        if self._calls[line] > _MOST_CALLS or self._steps >= _FIRST_STEPS:
            return
        key = (line and (line.path, line.number), collective.group, self._steps, self._calls[line])
        parameters = provenance.live if has_graph else provenance.lost
        exchange = _Exchange(collective.name, pattern, collective.group, line, key, parameters)
        exchange.is_detached, exchange.is_in_no_grad = not has_graph, not torch.is_grad_enabled()
        self._pending.append(exchange)
        if is_copying:
            on_splice = functools.partial(self._await_gradient, exchange)
            exchange.copies = Copies(source.detach(), parameters, len(collective.group), on_splice)
            self._detach_tracker.copies.mark(collective.outputs, frozenset({exchange.copies}))
        else:
            exchange.values = (
                checksums.sums_of(source) if pattern is CommunicationPattern.BROADCAST else None
            )
            self._await_gradient(exchange, source)

    def _await_gradient(self, exchange: _Exchange, tensor: Tensor) -> None:
        base = internals.base_of(tensor)
        if base is not None and base.grad_fn is not None and base.numel() == tensor.numel():
            tensor = base
        if (node := tensor.grad_fn) is None:
            return
        owner, position = ownership.owner_of(node), tensor.output_nr
        exchange.maker = owner.call if owner else None

        def receive(incoming: Sequence[Tensor | None]) -> None:
            with self.loop.recorder.bookkeeping():
                exchange.gradient = checksums.sums_of(incoming[position])

        node.register_prehook(receive)

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        record = self.loop.rank_record()
        for exchange in list(self._pending) if record else ():
            users = exchange.copies.users if exchange.copies else ()
            if exchange.gradient is not None or any(each in watch.flows for each in users):
                self._pending.remove(exchange)
                if record and (crossing := self._judge(exchange, source, watch)):
                    record.crossings.setdefault(exchange.key, crossing)
                exchange.copies = None  # They refer to it, and hold an activation.
        self._speaks_in_backward = False

    def after_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        """Copies that outlive the step are a memory bank, and constants by design."""
        for crossing, source in self._too_small:
            if source.is_used:  # The program may have scaled the gradients by hand.
                crossing.if_equal = None
        self._too_small.clear()
        self._steps += bool(self._calls)
        self._pending.clear()
        self._calls.clear()
        self._counts.clear()
        self._detach_tracker.copies.forget()

    def _judge(self, exchange: _Exchange, source: Pass, watch: BackwardObserver) -> Crossing | None:
        gradient, values = checksums.read_checksums([exchange.gradient, exchange.values])
        if exchange.copies is not None and gradient is None:
            if exchange.copies.is_rejoined or exchange.is_detached:
                return None
            # Gathered scalars are weights or statistics.
            is_meant = exchange.is_in_no_grad or exchange.copies.source.numel() == 1
            return Crossing(None, self._finding(exchange, source, _CUT, is_note=is_meant), None)
        if gradient is None or not gradient.norm or exchange.maker is None:
            return None
        tail = factors.scalar_tail(exchange.maker, watch)
        if tail is not None and not self._is_made_a_mean(exchange, tail):
            return None
        if exchange.pattern is CommunicationPattern.BROADCAST:
            return values and Crossing(values, None, self._finding(exchange, source, _MISLAID))
        crossing = Crossing(gradient.in_any_order(), None, None)
        if tail is None:
            words = _DROPPED if exchange.copies else _UNSUMMED
            crossing.if_different = self._finding(exchange, source, words)
        if exchange.pattern is not CommunicationPattern.MEAN and self._is_too_small(
            exchange, watch
        ):
            crossing.if_equal = self._finding(exchange, source, _TOO_SMALL)
            self._too_small.append((crossing, source))
        return crossing

    def _is_made_a_mean(self, exchange: _Exchange, tail: Sequence[Call]) -> bool:
        """Otherwise a loss that is reduced before backward is reduced only for the log."""
        counts = [each for each, version in self._counts if internals.version_of(each) == version]
        divisors = [len(exchange.group), *(abs(each.item()) for each in counts)]
        return exchange.pattern is CommunicationPattern.SUM and factors.divides_by(tail, divisors)

    def _is_too_small(self, exchange: _Exchange, watch: BackwardObserver) -> bool:
        """DDP averages what had to be summed, and nothing in sight could make up for it."""
        known = self._detach_tracker.provenances.parameters
        upstream = [known[bit] for bit in bits(exchange.parameters) if bit in known]
        wrappers = {wrapper_of(self.loop.wrappers, each) for each in upstream}
        is_averaged = bool(wrappers) and all(
            each is not None
            and set(exchange.group) <= set(each.group)
            and not internals.has_communication_hook(each.module())
            for each in wrappers
        )
        is_hidden = self.history.has_hooks or any(
            call.callee.is_custom and not call.callee.is_from_torch for call in watch.flows
        )
        return is_averaged and not (is_hidden or factors.multiplies_by(watch, len(exchange.group)))

    def _finding(
        self, exchange: _Exchange, source: Pass, words: str, *, is_note: bool = False
    ) -> Finding | None:
        rule = collective_cuts_graph.RULE if exchange.copies else unreduced_gradient.RULE
        message = words.format(op=exchange.name, ranks=len(exchange.group))
        cure = rule.help + ", or multiply this gradient by the world size" * (words is _TOO_SMALL)
        fault = LoopFault(
            rule,
            message,
            exchange.line,
            source.number,
            related=[(source.line, "the backward pass")],
            evidence={"op": exchange.name},
            help=cure,
            # A hook or a Function may be passing the gradient on.
            is_note=is_note or self._speaks_in_backward,
        )
        return self.loop.draft(fault)
