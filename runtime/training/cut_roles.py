"""Tells from where a cut value goes whether the cut is a slip, or the everyday use of a constant.

A target, a baseline, a mask, a running statistic, a loss's weight and the state between windows are
meant to be constants. A feature on its way to the prediction is not.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterable, Sequence

from gradlint.runtime.record.call import Call, Input
from gradlint.runtime.record.detours import Detour, Entry, Trait
from gradlint.runtime.record.linear_forms import linear_terms
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.record.provenance import How
from gradlint.runtime.training.pass_graph import PassGraph
from gradlint.runtime.training.pass_through import pass_throughs

_SUMS = frozenset({"add", "radd", "iadd"})
_DIFFERENCES = frozenset({"sub", "rsub", "isub"})
_QUOTIENTS = frozenset({"div", "truediv", "itruediv"})
_LAYERS = frozenset({"linear", "matmul", "mm", "embedding", "conv1d", "conv2d", "conv3d"})
_SAMPLE = 256


class CutRole(enum.Enum):
    FEATURE = enum.auto()
    CONSTANT = enum.auto()
    """This value is meant as a constant. Another value from the same line may be a feature."""
    BY_DESIGN = enum.auto()
    """The line is meant to cut: a recurrent state, a running statistic, a pass-through or a scored
    sample."""


def role_of(
    detour: Detour, entries: Sequence[Entry], graph: PassGraph, constants: Sequence[Entry]
) -> CutRole:
    """`entries` are the detour's smooth values in this pass; `constants` are all detours'."""
    how, later = detour.cut.how, graph.from_on(each.call for each in entries)
    if how is How.CONTAINER:
        return CutRole.FEATURE
    if (
        any(each.trail.traits & Trait.STATE for each in entries)
        or _feeds_its_own_layers(detour, later, graph)
        or any(pass_throughs(detour, entries, graph, constants))
        or (how is How.SAMPLE and _is_scored(detour, entries, graph))
        or (how is How.NO_GRAD and _runs_again(entries, graph))
    ):
        return CutRole.BY_DESIGN
    if how is How.ESCAPE and any(map(_looks_discrete, entries)):
        return CutRole.CONSTANT
    if how is How.NO_GRAD and any(_is_term(each, graph) for each in entries):
        return CutRole.FEATURE
    if not detour.ancestry:  # The value is a weight.
        is_feature = any(each.call.callee.bare_name in _LAYERS for each in entries)
    else:
        is_feature = any(map(_weights_of, later)) or all(map(_joins_prediction, entries))
    return CutRole.FEATURE if is_feature else CutRole.CONSTANT


def _weights_of(call: Call) -> list[Input]:
    weights = (i for i in call.inputs if i.is_parameter or (i.is_leaf and i.requires_grad))
    return [item for item in weights if item.snapshot.like.dim() > 1]


def _uses(calls: Iterable[Call], parameters: int) -> set[tuple[int, str]]:
    """A tied weight has two uses, as an embedding and as an output layer."""
    return {
        (item.provenance.live, call.callee.bare_name)
        for call in calls
        for item in call.inputs
        if item.is_parameter and item.provenance.live & parameters
    }


def _feeds_its_own_layers(detour: Detour, later: set[Call], graph: PassGraph) -> bool:
    """As the state of a recurrent network does, or an action through the next observation."""
    if not (again := _uses(later, detour.parameters)):
        return False
    if not detour.ancestry:
        return any(
            each.call in later and _uses([each.call], detour.parameters) for each in detour.entries
        )
    last = detour.ancestry[0].call.number
    return not again.isdisjoint(
        _uses((c for c in graph.flows if c.number <= last), detour.parameters)
    )


def _runs_again(entries: Sequence[Entry], graph: PassGraph) -> bool:
    """Whether the module that ran under `no_grad` also runs in the graph."""
    addresses = {each.trail.weight for each in entries}
    weights = (item for call in graph.flows for item in call.inputs if item.is_parameter)
    return any(item.snapshot.like.data_ptr() in addresses for item in weights)


def _is_scored(detour: Detour, entries: Sequence[Entry], graph: PassGraph) -> bool:
    """Whether the sample's log-probability is weighted by a reward, as a score function is.

    Unweighted, as in an entropy or a KL term, its gradient is zero on average.
    """
    scoring = [
        each.call
        for each in entries
        if each.call.provenance.live & detour.parameters and not _weights_of(each.call)
    ]
    samples = [
        each.call.inputs[each.index].snapshot.like for each in entries if each.index is not None
    ]
    if scoring and any(sample.dim() < 2 or len(sample) < 2 for sample in samples):
        return True  # The reward for a single sample is a number, like any other factor.
    return any(map(_weighs_samples, graph.from_on(scoring) - set(scoring)))


def _weighs_samples(call: Call) -> bool:
    if call.callee.bare_name in _SUMS | _DIFFERENCES | _QUOTIENTS:
        return False
    if call.callee.bare_name in ("mul", "rmul", "imul") and len(call.differentiable) > 1:
        # A learnt temperature is one number, and does not depend on the sample.
        return all(i.snapshot.like.numel() > 1 or i.provenance.lost for i in call.inputs)
    constants = (item for item in call.inputs if not (item.differentiable or item.is_parameter))
    return any(item.snapshot.like.numel() > 1 or item.provenance.lost for item in constants)


def _looks_discrete(entry: Entry) -> bool:
    """Masks, graphs and labels repeat a few values."""
    with contextlib.suppress(ValuesLost):
        if entry.index is not None:
            values = entry.call.inputs[entry.index].snapshot.value().to_dense().flatten()[:_SAMPLE]
            return 4 * len(values.unique()) <= max(len(values), 8) and len(values) > 1
    return False


def _is_term(entry: Entry, graph: PassGraph) -> bool:
    """Whether the value is a number that is added to the loss."""
    return all(
        linear_terms(call.callee.bare_name, call.args, call.kwargs) is not None
        and all(each.like.numel() == 1 for each in call.outputs)
        for call in graph.from_on([entry.call])
    )


def _joins_prediction(entry: Entry) -> bool:
    """Whether the value is a residual branch of a batch of vectors, or the norm that scales it."""
    if entry.index is None or not entry.call.outputs:
        return False
    own, result = entry.call.inputs[entry.index].snapshot.like, entry.call.outputs[0].like
    if result.dim() < 2 or result.shape[-1] < 2:
        return False
    if entry.call.callee.bare_name in _QUOTIENTS:
        return entry.index == 1 and 1 < own.numel() < result.numel()
    return entry.call.callee.bare_name in _SUMS and own.shape == result.shape
