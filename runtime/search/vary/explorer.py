"""Tries the variants of one call until one fails, or the time is spent."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator

from gradlint.core.findings import Severity
from gradlint.runtime.evidence import Evidence, Fault, failed, held, not_asked
from gradlint.runtime.replay.arguments import Arguments
from gradlint.runtime.search.vary import layouts, options, sizes
from gradlint.runtime.search.vary.restrictions import restriction_of
from gradlint.runtime.search.vary.shrinking import shrunk
from gradlint.runtime.search.vary.trials import Trials, VariantTrial
from gradlint.runtime.search.vary.variant import Group, OfLayout, OfOption, OfSize, Variant

EXPLORE = "explore"
SECONDS = 5.0
"""For the variants of one call. Shrinking one that fails may take as long again."""
_MOST_VARIANTS = 80
_ODD_SIZES = (5, 17, 65)
_NATIVE = (
    "; it runs native code, which other sizes could drive out of bounds, so only flags and dense "
    "layouts were varied"
)


def explore(trials: Trials, *, is_cautious: bool) -> list[Evidence]:
    """`is_cautious` keeps to variants that need no more memory than the real call touched."""
    counts: collections.Counter[str] = collections.Counter()
    found: Fault | None = None
    for variant in itertools.islice(_variants(trials, is_cautious), _MOST_VARIANTS):
        if not trials.budget.has_time:
            break
        trial = trials.run(variant.arguments)
        restriction = restriction_of(trials, variant, trial) if trial and trial.fault else None
        if trials.budget.is_overdrawn:
            counts["undecided"] += 1
        elif trial is None:
            counts["refused"] += 1
        elif trial.fault is None:
            counts["held" if trial.holds else "undecided"] += 1
        elif restriction is None:
            counts["failed"] += 1
            trials.budget.renew()
            if not is_cautious:
                variant, trial = _smallest(trials, variant, trial)
            found = _fault(variant, trial)
            break
        else:
            counts["excused"] += 1
            if found is None and restriction.is_worth_a_note:
                fault = _fault(variant, trial)
                message = f"{fault.message}; but {restriction.reason}"
                cure = "if such a call is not allowed, let forward refuse it"
                found = dataclasses.replace(
                    fault, message=message, help=cure, severity=Severity.NOTE
                )
    tried = counts.total() - counts["refused"]
    account = f"tried {tried} variant{'s' * (tried != 1)}"
    account += f" ({', '.join(f'{n} {name}' for name, n in counts.items())})" * bool(counts)
    account += "" if trials.budget.has_time else ", until the time was spent"
    account += _NATIVE * is_cautious
    evidence = [
        dataclasses.replace(held(), reason=account) if counts["held"] else not_asked(account)
    ]
    if found is not None:
        found = dataclasses.replace(found, evidence={**found.evidence, "variants_tried": tried})
        index = trials.call.differentiable[0] if found.input_index is None else found.input_index
        evidence.append(dataclasses.replace(failed(found), index=index))
    return [dataclasses.replace(each, check=EXPLORE) for each in evidence]


def _variants(trials: Trials, is_cautious: bool) -> Iterator[Variant]:
    """One of each series in turn, so that a short time still touches on everything."""
    call, real = trials.call, trials.real
    series: list[Iterator[Variant]] = []
    # A flag may tell a kernel to read a tensor that is absent.
    is_complete = all(value is not None for value in real.values.values())
    if not is_cautious or (is_complete and all(t.numel() for t in real.tensors.values())):
        series += options.series(call, real, only_flags=is_cautious)
    if not is_cautious:
        series += sizes.series(call, real, trials.accepts)
    series += layouts.series(call, real, allows_gaps=not is_cautious)
    pending = collections.deque(series)
    while pending:
        if (variant := next(pending[0], None)) is None:
            pending.popleft()
        else:
            pending.rotate(-1)
            yield variant


def _smallest(
    trials: Trials, variant: Variant, trial: VariantTrial
) -> tuple[Variant, VariantTrial]:
    """The other axes shrink only as far as the real call, shrunk alike, still holds."""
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


def _fault(variant: Variant, trial: VariantTrial) -> Fault:
    fault = trial.fault
    assert fault is not None
    return dataclasses.replace(
        fault,
        message=f"with {variant.change}, {fault.message}",
        evidence={**fault.evidence, "varied": variant.change},
        variant=trial.call,
    )
