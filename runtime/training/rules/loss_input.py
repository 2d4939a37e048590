"""A loss that expects logits or log-probabilities is given probabilities."""

from __future__ import annotations

from collections.abc import Iterable

from gradlint.runtime.codes import wrong_loss_input
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.call import Call
from gradlint.runtime.sites import Line
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Pass
from gradlint.runtime.training.pass_graph import PassGraph, maker_of
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_AGAIN = ("applies a {maker} of its own", "pass the logits as they are")
_NO_LOG = ("expects log-probabilities", "use `log_softmax`")
_MISMATCHES = {
    ("softmax", "cross_entropy"): _AGAIN,
    ("sigmoid", "binary_cross_entropy_with_logits"): _AGAIN,
    ("softmax", "nll_loss"): _NO_LOG,
    ("softmax", "kl_div"): _NO_LOG,
    ("softmax", "ctc_loss"): _NO_LOG,
    ("linear", "nll_loss"): _NO_LOG,
}
_LOSSES = frozenset(loss for _, loss in _MISMATCHES)
_KEEPING_KIND = frozenset(
    """view reshape flatten squeeze unsqueeze contiguous transpose permute float to getitem clone
    dropout clamp clip mean""".split()
)
"""After these ops, probabilities are still probabilities, and logits are still logits."""


class LossInput(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._found: dict[tuple[Line | None, Line | None], LoopFault | None] = {}

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        losses = {
            (call.site.line, call.site.inner): call
            for call in watch.flows
            if call.callee.bare_name in _LOSSES and call.inputs
        }
        if new := losses.keys() - self._found.keys():
            graph = PassGraph(watch)
            self._found |= {place: self._judge(losses[place], graph, source) for place in new}

    @staticmethod
    def _judge(loss: Call, graph: PassGraph, source: Pass) -> LoopFault | None:
        maker = maker_of(graph.inputs[loss].get(0))
        while maker is not None and maker.callee.bare_name in _KEEPING_KIND:
            maker = maker_of(graph.inputs[maker].get(0))
        pair = (maker.callee.bare_name if maker else "", loss.callee.bare_name)
        # Unreduced, `nll_loss` is also a way to pick one element of each row.
        is_picking = pair[1] == "nll_loss" and loss.argument("reduction") == "none"
        if maker is None or pair not in _MISMATCHES or is_picking:
            return None
        why, cure = _MISMATCHES[pair]
        return LoopFault(
            wrong_loss_input.RULE,
            f"the output of `{pair[0]}` goes to `{pair[1]}`, which {why.format(maker=pair[0])}",
            loss.site.line if pair[0] == "linear" else maker.site.line,
            source.number,
            [each.leaf() for each in source.leaves if each.is_parameter],
            [(maker.site.line, "its input is made here"), (loss.site.line, "the loss")],
            help=cure,
        )

    def faults(self) -> Iterable[LoopFault]:
        return filter(None, self._found.values())
