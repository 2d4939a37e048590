"""Is a fault on invented inputs explained by something that the inputs were meant to be?"""

from __future__ import annotations

import re
from typing import NamedTuple

from gradlint.runtime.codes import backward_raises
from gradlint.runtime.domains import DOMAINS, move_into
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, magnitude
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.arguments import name_of
from gradlint.runtime.replay.rounding import rounding_tolerance
from gradlint.runtime.search.vary import sizes, structure
from gradlint.runtime.search.vary.guards import guard_against
from gradlint.runtime.search.vary.options import names_an_axis
from gradlint.runtime.search.vary.trials import Trials, VariantTrial
from gradlint.runtime.search.vary.variant import OfOption, OfSize, Variant

_CHOOSES_GRADIENT = re.compile(
    r"grad|backward|bwd|train|detach|diff|approx|exact|surrogate|straight|fast|clip|clamp|scale"
    r"|(^|_)(ste|hard|stop|freeze|frozen)($|_)"
)
_DESCRIBES_INPUT = re.compile(r"log|prob|normali[sz]ed|softmax|unit|assume|sym|herm|upper|lower")


class VariantRestriction(NamedTuple):
    reason: str
    is_worth_a_note: bool = True


_UNKEPT = VariantRestriction(
    "its inputs have a structure that the variant lost", is_worth_a_note=False
)


def restriction_of(
    trials: Trials, variant: Variant, trial: VariantTrial
) -> VariantRestriction | None:
    found = None
    if isinstance(variant, OfSize):
        found = _of_size(trials, variant, trial)
    elif isinstance(variant, OfOption):
        found = _of_option(trials, variant, trial)
    elif not _is_of_forward(trial) and not _has_same_outputs(trials.call, trial.call):
        found = VariantRestriction("forward misreads it too, so the layout may be ruled out")
    if found is None and (guard := guard_against(trials.call, variant)):
        return VariantRestriction(guard, not _raises(trial))
    return found


def _is_of_forward(trial: VariantTrial) -> bool:
    return trial.fault is not None and trial.fault.evidence.get("phase") == "forward"


def _raises(trial: VariantTrial) -> bool:
    return trial.rule is backward_raises.RULE


def _of_size(trials: Trials, variant: OfSize, trial: VariantTrial) -> VariantRestriction | None:
    """A size is to blame only if values that were invented in the same way hold at another."""
    real, group = trials.real, variant.group
    if group.size > 1:
        halved = sizes.with_size(real, group, (group.size + 1) // 2)
        if not trials.holds(sizes.with_size(halved, group, group.size)):
            return _UNKEPT
    if variant.whole is not None:
        if _raises(trial) or not trials.holds(sizes.with_size(real, variant.whole, variant.size)):
            return VariantRestriction("the two may be meant to be equal", not _raises(trial))
        return None
    if group.size == 1:
        # Of several such axes, some may be there to broadcast.
        is_clear = len(group.axes) == 1 and not _raises(trial)
        return (
            None if is_clear else VariantRestriction("it may be meant for one", not _raises(trial))
        )
    if _raises(trial) and min(real.tensors) not in dict(group.axes):
        return VariantRestriction("that size is set where the layer is made", is_worth_a_note=False)
    if (bound := _bound_crossed(trials, variant)) is not None:
        return VariantRestriction(f"it may be meant not to cross {bound}, another of its sizes")
    others = [2 * group.size, group.size // 2, group.size - 1, group.size + 1]
    others = [size for size in dict.fromkeys(others) if size not in (0, 1, variant.size)]
    if any(trials.holds(sizes.with_size(real, group, size)) for size in others):
        return None
    return VariantRestriction(
        "no other size holds either, so this one may be fixed", not _raises(trial)
    )


def _bound_crossed(trials: Trials, variant: OfSize) -> int | None:
    """As when a signal gets shorter than its filter: it holds up to there, and not a step on."""
    real, group = trials.real, variant.group
    known = {size for tensor in real.tensors.values() for size in tensor.shape}
    known |= {each for each in trials.call.options if type(each) is int}
    step = 1 if variant.size > group.size else -1
    for bound in sorted(known & set(range(group.size + step, variant.size, step)) - {1, 2}):
        holds = (trials.holds(sizes.with_size(real, group, bound + n * step)) for n in (-1, 0, 1))
        if list(holds) == [True, True, False]:
            return bound
    return None


def _of_option(trials: Trials, variant: OfOption, trial: VariantTrial) -> VariantRestriction | None:
    name, value = name_of(trials.call, variant.key).lower(), variant.arguments.values[variant.key]
    if trial.fault is None or _is_of_forward(trial):
        return None
    if value is False and "train" in name:
        return VariantRestriction("backward may be meant for training only", not _raises(trial))
    is_unseen = _has_same_outputs(trials.call, trial.call) and not _is_axis(name, value)
    if is_unseen:
        is_dropped = trial.fault.evidence.get("pattern") in ("none", "zero") or _raises(trial)
        if is_dropped or type(value) is not bool or _CHOOSES_GRADIENT.search(name):
            reason = "forward is the same, so the option may choose another gradient on purpose"
            return VariantRestriction(reason, not is_dropped)
    if is_unseen or _DESCRIBES_INPUT.search(name):
        if not is_unseen and any(map(structure.is_normalised, trials.real.tensors.values())):
            return VariantRestriction("the option may say what its inputs are")
        return _domain_that_mends(trials, variant)
    if _is_axis(name, value) and any(map(structure.is_normalised, trials.real.tensors.values())):
        return _UNKEPT
    return None


def _is_axis(name: str, value: object) -> bool:
    return type(value) is int and names_an_axis(name)


def _has_same_outputs(first: Call, second: Call) -> bool:
    tolerance = tolerances.BETWEEN_RUNS * rounding_tolerance(first)
    return len(first.outputs) == len(second.outputs) and all(
        one.like.shape == other.like.shape
        and distance(one.value(), other.value()) <= tolerance * magnitude(one.value())
        for one, other in zip(first.outputs, second.outputs, strict=True)
    )


def _domain_that_mends(trials: Trials, variant: Variant) -> VariantRestriction | None:
    for index, tensor in variant.arguments.tensors.items():
        for name in DOMAINS if tensor.is_floating_point() and tensor.numel() > 1 else ():
            moved = None if DOMAINS[name].contains(tensor) else move_into([name], tensor)
            if moved is not None and trials.holds(variant.arguments.with_tensors({index: moved})):
                return VariantRestriction(
                    f"it holds where `{trials.call.input_name(index)}` is {name}"
                )
    return None
