"""The search around one call: tries its variants until one fails, or the budget is spent.

A variant that holds is varied in its turn if it has another option, or ran something new. That is
how two options meet, and how an option meets a size or a threshold.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradlint.core.findings import Severity
from gradlint.core.names import listed
from gradlint.output.text import counted
from gradlint.results.evidence import COVERAGE, EXPLORE
from gradlint.runtime.evidence import Evidence, Fault, failed, held, not_asked
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.coverage import Coverage
from gradlint.runtime.search.vary import axes, layouts, omitted, options, sizes, values
from gradlint.runtime.search.vary.guards import guard_against
from gradlint.runtime.search.vary.native import runs_native_code
from gradlint.runtime.search.vary.restrictions import restriction_of
from gradlint.runtime.search.vary.shrinking import smallest
from gradlint.runtime.search.vary.trials import Trials, VariantTrial
from gradlint.runtime.search.vary.variant import OfOption, OfRank, OfValues, Variant

SECONDS = 5.0
"""The processor time for the variants of one call. Shrinking may take as long again."""
_MOST_VARIANTS = 160
_DEEPEST = 3
_NATIVE = (
    "; it runs native code, which other sizes could drive out of bounds, so only flags and dense "
    "layouts were varied"
)


class Reach(enum.Enum):
    NEARBY = enum.auto()
    """Only values near the real ones."""
    SAME_MEMORY = enum.auto()
    """Also flags and dense layouts, which cannot drive native code out of bounds."""
    EVERYTHING = enum.auto()


class _Series(NamedTuple):
    trials: Trials
    """Around the real call, or a variant of it."""
    earlier: tuple[Variant, ...]
    """The changes that led there."""
    variants: Iterator[Variant]


class Explorer:
    def __init__(self, trials: Trials, reach: Reach) -> None:
        self._trials, self._reach = trials, reach
        self._covered = Coverage()
        self._covered.add(trials.coverage)
        self._counts: collections.Counter[str] = collections.Counter()
        self._has_widened = False
        self._found: Fault | None = None
        self._pending: collections.deque[_Series] = collections.deque()
        self._waiting: collections.deque[_Series] = collections.deque()
        """Variants of variants, which get one turn in two."""

    def explore(self, *, has_gap: bool = False) -> list[Evidence]:
        """`has_gap`: the real call's gradient is slightly off, perhaps by a term that is small."""
        trials = self._trials
        first: list[Iterator[Variant]] = [options.amplified(trials)] if has_gap else []
        first.append(
            values.generic(trials.call, trials.real, may_grow=functools.cache(self._may_grow))
        )
        self._pending += [_Series(trials, (), each) for each in (*first, *self._series(trials, ()))]
        for series, variant in self._in_turns():
            if self._counts.total() >= _MOST_VARIANTS or not trials.budget.has_time:
                break
            if (outcome := self._try(series, variant)) is not None:
                self._counts[outcome] += 1
            if outcome == "failed":
                break
        return self._evidence()

    def _may_grow(self) -> bool:
        """Larger values may keep a solver from converging, or lead a kernel out of bounds."""
        trials = self._trials
        if self._reach is Reach.SAME_MEMORY or trials.coverage.iterates:
            return False
        return self._reach is Reach.EVERYTHING or not runs_native_code(
            trials.call, trials.budget.on_run
        )

    def _in_turns(self) -> Iterator[tuple[_Series, Variant]]:
        """One of each series in turn, so that a small budget still touches on everything."""
        while self._pending or self._waiting:
            for queue in (self._pending, self._waiting):
                if queue and (variant := next(queue[0].variants, None)) is not None:
                    queue.rotate(-1)
                    yield queue[-1], variant
                elif queue:
                    queue.popleft()

    def _series(self, trials: Trials, earlier: tuple[Variant, ...]) -> Iterator[Iterator[Variant]]:
        if self._reach is Reach.NEARBY:
            return
        call, real, is_cautious = trials.call, trials.real, self._reach is Reach.SAME_MEMORY
        # A flag may tell a kernel to read a tensor that is absent.
        is_complete = all(value is not None for value in real.values.values())
        if not is_cautious or (is_complete and all(t.numel() for t in real.tensors.values())):
            keys = list(options.options_of(trials))
            last = max((keys.index(v.key) for v in earlier if isinstance(v, OfOption)), default=-1)
            given = () if is_cautious else omitted.series(trials)
            for each in (*options.series(trials, only_flags=is_cautious), *given):
                yield (variant for variant in each if keys.index(variant.key) > last)
        if not is_cautious:
            yield from values.series(call, real, trials.coverage)
            yield from sizes.series(trials, is_brief=bool(earlier))
            if trials.coverage.never_ran_in_backward():
                yield axes.variants(call, real)
            yield values.gradients(call, real)
        if len(earlier) < 2:
            yield from layouts.series(call, real, allows_gaps=not is_cautious)

    def _try(self, series: _Series, variant: Variant) -> str | None:
        """What came of it. None if it was not worth a check."""
        trials = series.trials
        if (trial := trials.run_once(variant.arguments)) is None:
            return "refused"
        reached = trial.coverage.reached - self._covered.reached
        if isinstance(variant, OfValues) and not self._is_wanted(variant, trial, trials):
            return None
        if isinstance(variant, OfRank) and not _runs_new_code(trial, self._covered):
            return None
        if (judged := trials.judged(trial)) is None:
            return "refused"
        restriction = restriction_of(trials, variant, judged) if judged.fault else None
        if trials.budget.is_overdrawn or not (judged.fault or judged.holds):
            return "undecided"
        if judged.fault is None:
            self._covered.add(judged.coverage)
            changes = (*series.earlier, variant)
            starts_afresh = not self._has_widened and _widens(trials.call, judged.call)
            self._has_widened |= starts_afresh
            opens_a_branch = reached and isinstance(variant, (OfValues, OfRank))
            is_fruitful = isinstance(variant, OfOption) or opens_a_branch or starts_afresh
            if is_fruitful and len(changes) < _DEEPEST and not guard_against(trials.call, variant):
                around = trials.around(judged)
                further = self._series(around, () if starts_afresh else changes)
                self._waiting += [_Series(around, changes, each) for each in further]
            return "held"
        if restriction is None:
            trials.budget.renew()
            self._covered.add(judged.coverage)
            if self._reach is Reach.EVERYTHING:
                variant, judged = smallest(trials, variant, judged)
            self._found = _fault([*series.earlier, variant], judged)
            return "failed"
        if self._found is None and restriction.is_worth_a_note:
            fault = _fault([*series.earlier, variant], judged)
            self._found = dataclasses.replace(
                fault,
                message=f"{fault.message}; but {restriction.reason}",
                help="if such a call is not allowed, let forward refuse it",
                severity=Severity.NOTE,
            )
        return "excused"

    def _is_wanted(self, variant: OfValues, trial: VariantTrial, trials: Trials) -> bool:
        if self._reach is not Reach.EVERYTHING:
            # The caller may rely on its values staying short of a clamp that backward ignores.
            crossed = trial.coverage.sides - trials.coverage.sides
            return not any(test.is_bound for test, _ in crossed)
        return not variant.must_reach_more or bool(trial.coverage.reached - self._covered.reached)

    def _evidence(self) -> list[Evidence]:
        counts, found = self._counts, self._found
        tried = counts.total() - counts["refused"]
        account = f"tried {counted(tried, 'variant')}"
        if counts:
            account += f" ({', '.join(f'{number} {name}' for name, number in counts.items())})"
        if not self._trials.budget.has_time:
            account += ", until the time was spent"
        if self._reach is Reach.SAME_MEMORY:
            account += _NATIVE
        evidence = [held(reason=account) if counts["held"] else not_asked(account)]
        if found is not None:
            found = dataclasses.replace(found, evidence={**found.evidence, "variants_tried": tried})
            first = self._trials.call.differentiable[0]
            index = first if found.input_index is None else found.input_index
            evidence.append(dataclasses.replace(failed(found), index=index))
        named = [dataclasses.replace(each, check=EXPLORE) for each in evidence]
        return [*named, dataclasses.replace(_of_coverage(self._covered), check=COVERAGE)]


def _widens(real: Call, varied: Call) -> bool:
    """Whether an output axis of size 1 grew. While it had one position, a stride had no effect."""
    pairs = zip(real.outputs[0].like.shape, varied.outputs[0].like.shape, strict=False)
    return any(before == 1 < after for before, after in pairs)


def _runs_new_code(trial: VariantTrial, covered: Coverage) -> bool:
    return bool(trial.coverage.backward - covered.backward) and trial.verdict is None


def _of_coverage(coverage: Coverage) -> Evidence:
    if places := coverage.never_ran_in_backward():
        where = listed([f"{name}:{line}" for name, line in places])
        return not_asked(f"a branch of backward never ran, at {where}")
    branches = coverage.branches()
    return held(reason=f"all of backward ran, with {branches} branch{'es' * (branches != 1)} taken")


def _fault(changes: Iterable[Variant], trial: VariantTrial) -> Fault:
    fault, varied = trial.fault, " and ".join(each.change for each in changes)
    assert fault is not None
    return dataclasses.replace(
        fault,
        message=f"with {varied}, {fault.message}",
        evidence={**fault.evidence, "varied": varied},
        variant=trial.call,
    )
