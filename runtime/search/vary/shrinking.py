"""Makes failing arguments as small as they can be while they fail in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gradlint.runtime.replay.arguments import Arguments
from gradlint.runtime.search.vary import layouts, sizes
from gradlint.runtime.search.vary.trials import Trials, VariantTrial
from gradlint.runtime.search.vary.variant import Group, OfLayout, OfOption, OfSize, Variant

_ODD_SIZES = (5, 17, 65)
_SMALL = (2, 3, 4, 5, 8, 9, 17, 33, 65, 129)


def shrunk(
    arguments: Arguments,
    groups: Iterable[Group],
    still_fails: Callable[[Arguments, Group, int], bool],
) -> Arguments:
    """The longest axes first, each to the first of a few small sizes that will do."""
    for group in sorted(groups, key=lambda group: -group.size):
        index, axis = group.axes[0]
        for size in _SMALL:
            if size >= arguments.tensors[index].shape[axis]:
                break
            smaller = sizes.with_size(arguments, group, size)
            if smaller is not None and still_fails(smaller, group, size):
                arguments = smaller
                break
    return arguments


def smallest(trials: Trials, variant: Variant, trial: VariantTrial) -> tuple[Variant, VariantTrial]:
    """Shrinks a failing variant, as far as the real call still holds when it is shrunk alike."""
    control: Arguments | None = trials.real

    def still_fails(smaller: Arguments, group: Group, size: int) -> bool:
        nonlocal control, trial
        if isinstance(variant, OfLayout):
            laid_out = layouts.LAYOUTS[variant.layout](smaller.tensors[variant.index].contiguous())
            smaller = smaller.with_tensors({variant.index: laid_out})
        again = trials.run(smaller) if trials.budget.has_time else None
        if again is None or again.rule is not trial.rule:
            return False
        if not trials.holds(shrunk_control := sizes.with_size(control, group, size)):
            return False
        control, trial = shrunk_control, again
        return True

    groups = sizes.groups_of(trials.call, trials.real)
    if isinstance(variant, OfSize):
        variant, trial = _at_smallest_size(trials, variant, trial)
        groups = [each for each in groups if set(each.axes).isdisjoint(variant.group.axes)]
        groups = [each for each in groups if each.size != variant.size]
    elif isinstance(variant, OfOption):
        groups = [each for each in groups if variant.key not in each.options]
    shrunk(variant.arguments, groups, still_fails)
    return variant, trial


def _at_smallest_size(
    trials: Trials, variant: OfSize, trial: VariantTrial
) -> tuple[OfSize, VariantTrial]:
    """For a long axis: a fault in its last block shows as well in a short one."""
    for size in _ODD_SIZES:
        if variant.whole is None and 2 * size < variant.size and trials.budget.has_time:
            other = sizes.of_size(trials.call, trials.real, variant.group, size)
            again = trials.run(other.arguments) if other else None
            if other and again and again.rule is trial.rule:
                return other, again
    return variant, trial
