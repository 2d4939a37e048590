"""Is a fault on invented inputs explained by something that the inputs were meant to be?"""

from __future__ import annotations

from typing import NamedTuple

import torch

from gradlint.core import conventions
from gradlint.runtime.codes import backward_raises
from gradlint.runtime.domains import DOMAINS, move_into
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.replay.arguments import name_of
from gradlint.runtime.search.vary import options, sizes, structure
from gradlint.runtime.search.vary.guards import guard_against
from gradlint.runtime.search.vary.trials import Trials, VariantTrial, have_same_outputs
from gradlint.runtime.search.vary.variant import (
    OfGradients,
    OfOption,
    OfRank,
    OfSize,
    OfValues,
    Variant,
)
from gradlint.runtime.source.wrappers import has_computed_default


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
    elif isinstance(variant, OfValues):
        found = _of_values(trials, variant, trial)
    elif isinstance(variant, OfGradients):
        is_constant = _drops_gradient(trial) or _raises(trial)
        found = VariantRestriction("it may be meant as a constant", not is_constant)
    elif isinstance(variant, OfRank):
        found = _UNKEPT if _is_of_forward(trial) else None
    elif not _is_of_forward(trial) and not have_same_outputs(trials.call, trial.call):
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
    if _raises(trial) and _is_misread(trials, variant, trial):
        return VariantRestriction("forward misreads that size too", is_worth_a_note=False)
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
    if _needs_equal_halves(trials, variant):
        return VariantRestriction("forward joins two halves, so it may be meant for even sizes")
    others = [2 * group.size, group.size // 2, group.size - 1, group.size + 1]
    others = [size for size in dict.fromkeys(others) if size not in (0, 1, variant.size)]
    if any(trials.holds(sizes.with_size(real, group, size)) for size in others):
        return None
    return VariantRestriction(
        "no other size holds either, so this one may be fixed", not _raises(trial)
    )


def _needs_equal_halves(trials: Trials, variant: OfSize) -> bool:
    """As a rotary embedding does: it holds at the even sizes on both sides of an odd one."""
    is_odd_only = variant.size % 2 and not variant.group.size % 2
    return bool(is_odd_only and trials.coverage.operations["cat"]) and all(
        trials.holds(sizes.with_size(trials.real, variant.group, size))
        for size in (variant.size - 1, variant.size + 1)
        if size
    )


def _is_misread(trials: Trials, variant: OfSize, trial: VariantTrial) -> bool:
    """Whether an output has lost its input's shape, as when two unequal halves broadcast."""
    pairs = zip(trials.call.outputs, trial.call.outputs, strict=False)
    return any(
        real.like.shape == trials.real.tensors[index].shape
        and varied.like.shape not in (real.like.shape, variant.arguments.tensors[index].shape)
        for real, varied in pairs
        for index, _ in variant.group.axes[:1]
    )


def _bound_crossed(trials: Trials, variant: OfSize) -> int | None:
    """As when a signal gets shorter than its filter: it holds up to there, and not a step on."""
    real, group = trials.real, variant.group
    known = {size for tensor in real.tensors.values() for size in tensor.shape}
    known |= {each for each in trials.call.options if type(each) is int}
    step = 1 if variant.size > group.size else -1
    for bound in sorted(known & set(range(group.size + step, variant.size, step)) - {1, 2}):
        runs = [trials.run(sizes.with_size(real, group, bound + n * step)) for n in (-1, 0, 1)]
        if [bool(each and each.holds) for each in runs] == [True, True, False]:
            before, at, past = (each.coverage.operations.total() if each else 0 for each in runs)
            # A forward that starts on a further block there was written to cross it.
            return None if before == at < past else bound
    return None


def _drops_gradient(trial: VariantTrial) -> bool:
    return trial.fault is not None and trial.fault.evidence.get("pattern") in ("none", "zero")


def _of_option(trials: Trials, variant: OfOption, trial: VariantTrial) -> VariantRestriction | None:
    name, value = name_of(trials.call, variant.key), variant.arguments.values[variant.key]
    real = options.options_of(trials)[variant.key]
    if trial.fault is None or _is_of_forward(trial):
        return None
    if variant.arguments.trained and _drops_gradient(trial):
        return VariantRestriction("it may be meant as a constant", is_worth_a_note=False)
    if value is False and name in conventions.TRAINING_FLAGS:
        reason = f"the name `{name}` suggests that backward is meant for training only"
        return VariantRestriction(reason, not _raises(trial))
    is_axis = options.is_axis(trials, variant.key, real)
    if have_same_outputs(trials.call, trial.call) and not (is_axis and _matters(trials, variant)):
        is_dropped = _drops_gradient(trial) or _raises(trial)
        if is_dropped or type(value) is not bool or name in conventions.CHOOSES_GRADIENT:
            reason = f"forward is the same, so `{name}` may choose another gradient on purpose"
            return VariantRestriction(reason, not (is_dropped or variant.is_guess))
        return _domain_that_mends(trials, variant)
    is_normalised = any(map(structure.is_normalised, trials.real.tensors.values()))
    if name in conventions.DESCRIBES_INPUT:
        reason = f"the name `{name}` suggests that it says what the inputs are"
        is_structured = is_normalised or any(
            map(structure.is_special_matrix, trials.real.tensors.values())
        )
        return VariantRestriction(reason) if is_structured else _domain_that_mends(trials, variant)
    if real is None and has_computed_default(trials.call.callee, name):
        return VariantRestriction(f"`{name}` may be meant to equal what forward would compute")
    if is_axis and is_normalised:
        return _UNKEPT
    return _of_guess(trials, variant, trial) if variant.is_guess else None


def _matters(trials: Trials, variant: OfOption) -> bool:
    """Whether forward reads an option that passes for an axis, as an unread one does too."""
    others = (trials.forward(options.variant_of(trials, variant.key, n).arguments) for n in (0, -1))
    return any(each is None or not have_same_outputs(trials.call, each) for each in others)


def _of_guess(trials: Trials, variant: OfOption, trial: VariantTrial) -> VariantRestriction | None:
    """A backward that forgets a number is wrong at any other, and not only on one side."""
    real = options.options_of(trials)[variant.key]
    value = variant.arguments.values[variant.key]
    is_nearby = isinstance(real, float) and value is not None
    others = options.numbers_near(real)[-1:] if is_nearby else []
    if _raises(trial) or any(
        trials.holds(options.variant_of(trials, variant.key, each).arguments) for each in others
    ):
        return VariantRestriction("that value may be out of its range", is_worth_a_note=False)
    return _of_solver(trials) if is_nearby or real is None else None


def _of_solver(trials: Trials) -> VariantRestriction | None:
    reason = "forward iterates, and may not have converged there"
    return VariantRestriction(reason) if trials.coverage.iterates else None


def _of_values(trials: Trials, variant: OfValues, trial: VariantTrial) -> VariantRestriction | None:
    call, real = trials.call, trials.real
    assert trial.fault is not None
    if trial.fault.evidence.get("relative_gap", 1.0) < tolerances.SOLVER or _is_of_forward(trial):
        return VariantRestriction("the gap is small", is_worth_a_note=False)
    moved = [variant.arguments.tensors[index] for index in variant.indices]
    is_tiny = all(
        each.is_floating_point() and each.abs().max() < tolerances.LARGEST_GUARD for each in moved
    )
    if (is_tiny and _drops_gradient(trial)) or (_raises(trial) and moved[0].is_complex()):
        return VariantRestriction("it guards against such values", is_worth_a_note=False)
    if _repeats_a_permutation(trials, variant):
        return VariantRestriction("it takes only permutations", is_worth_a_note=False)
    for index in sorted(real.passed() - set(variant.indices)):
        if _is_unread(trials, variant, trial, index):
            reason = (
                f"forward does not read `{call.input_name(index)}`, which may be computed from it"
            )
            return VariantRestriction(reason, is_worth_a_note=False)
    for index in variant.indices:
        # An optimiser may keep a weight normalised, but nothing keeps it symmetric.
        names = structure.NORMALISED if call.inputs[index].is_weight else tuple(DOMAINS)
        kept = [name for name in names if DOMAINS[name].contains(real.tensors[index])]
        for name in [name for name in kept if name != "positive"]:
            inside = move_into([name], variant.arguments.tensors[index])
            if inside is not None and trials.holds(variant.arguments.with_tensors({index: inside})):
                return VariantRestriction(f"it holds where `{call.input_name(index)}` is {name}")
    return _of_solver(trials) if moved[0].is_floating_point() else None


def _repeats_a_permutation(trials: Trials, variant: OfValues) -> bool:
    """Whether an index was repeated where fewer indices do not work either."""
    index = variant.indices[0]
    real, changed = trials.real.tensors[index], variant.arguments.tensors[index]
    if real.dtype not in (torch.int64, torch.int32) or len(changed.unique()) == real.numel():
        return False
    is_permutation = real.flatten().sort().values.equal(torch.arange(real.numel()).to(real))
    return is_permutation and not trials.holds(trials.real.with_tensors({index: real[..., :-1]}))


def _is_unread(trials: Trials, variant: Variant, trial: VariantTrial, index: int) -> bool:
    tensor = variant.arguments.tensors[index]
    if tensor.layout != torch.strided or not tensor.numel():
        return False
    if tensor.is_floating_point() or tensor.is_complex():
        changed = 0.75 * tensor + 0.125
    else:
        changed = (
            ~tensor if tensor.dtype is torch.bool else tensor // 2 - (tensor == 0).to(tensor.dtype)
        )
    other = trials.forward(variant.arguments.with_tensors({index: changed}))
    pairs = zip(trial.call.outputs, other.outputs, strict=False) if other else ()
    return other is not None and all(
        a.value().to_dense().equal(b.value().to_dense()) for a, b in pairs
    )


def _domain_that_mends(trials: Trials, variant: Variant) -> VariantRestriction | None:
    for index, tensor in variant.arguments.tensors.items():
        is_movable = (
            tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel() > 1
        )
        for name in DOMAINS if is_movable else ():
            moved = None if DOMAINS[name].contains(tensor) else move_into([name], tensor)
            if moved is not None and trials.holds(variant.arguments.with_tensors({index: moved})):
                return VariantRestriction(
                    f"it holds where `{trials.call.input_name(index)}` is {name}"
                )
    return None
