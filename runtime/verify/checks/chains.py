"""Are neighbouring Functions, each wrong by itself, exact as a whole?

Lie-group libraries pass a gradient in the tangent space from one Function to the next.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator

from gradlint.results.evidence import FORMULA
from gradlint.runtime.codes import surrogate_gradient
from gradlint.runtime.evidence import Fault, Verdict, excused
from gradlint.runtime.explain.wording import percent
from gradlint.runtime.numerics.formula import check_formula
from gradlint.runtime.numerics.judgement import Agreement
from gradlint.runtime.record.backward_observer import Link
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.replay.chain import Chain
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.precision import Irreproducible, replays_of
from gradlint.runtime.replay.replay import ReplayError

_MAX_BETWEEN = 6
"""The views, copies and right Functions that may lie between two links."""
_MAX_CALLS = 200


class Chains:
    def __init__(self, links: Iterable[Link]) -> None:
        self._uses: dict[Call, list[Link]] = collections.defaultdict(list)
        for link in links:
            self._uses[link.maker].append(link)

    def among(self, mismatched: Collection[Call]) -> Iterator[set[Call]]:
        """The groups of these calls that are neighbours, with the calls between them."""
        group_of: dict[Call, set[Call]] = {}
        for call in mismatched:
            group = {call} | self._leading_to(mismatched, call, _MAX_BETWEEN)
            group = group.union(*(group_of.get(each, ()) for each in group))
            group_of |= dict.fromkeys(group, group)
        for group in {id(group): group for group in group_of.values()}.values():
            # Calls of one Function that cancel do so by chance, as two wrong signs do.
            if len({call.callee.name for call in group if call in mismatched}) > 1:
                yield group

    def _leading_to(self, targets: Collection[Call], call: Call, depth: int) -> set[Call]:
        found: set[Call] = set()
        for user in {link.user for link in self._uses[call]}:
            if user in targets and user is not None:
                found.add(user)
            elif user and depth and (rest := self._leading_to(targets, user, depth - 1)):
                found |= {user, *rest}
        return found

    def is_exact(self, group: set[Call], on_run: Callable[[], float]) -> bool:
        if len(group) > _MAX_CALLS or any(call.skip_reason for call in group):
            return False
        calls = sorted(group, key=lambda call: call.number)
        inner = [link for call in calls for link in self._uses[call] if link.user in group]
        feeds = {
            (link.user, link.input): (link.maker, link.output)
            for link in inner
            if link.user is not None and link.input is not None
        }
        kept_in = set(feeds.values()) - {
            (call, link.output)
            for call in calls
            for link in self._uses[call]
            if link.user not in group
        }
        outputs = [(c, n) for c in calls for n in range(len(c.outputs)) if (c, n) not in kept_in]
        failures = (Irreproducible, ReplayError, ReplayRefused, ValuesLost)
        with contextlib.suppress(*failures), contextlib.ExitStack() as stack:
            for call in calls:
                stack.enter_context(leaving_no_trace(call))
            chain = Chain([next(replays_of(call, on_run))[0] for call in calls], feeds, outputs)
            judgements = check_formula(chain, thorough=True)
            is_moving = any(each.result is Agreement.AGREES for each in judgements)
            return is_moving and all(each.holds for each in judgements)
        return False


def as_link(alone: Verdict, rest: Verdict) -> Verdict:
    """The verdict on a link of an exact chain: its failure `alone`, and its other checks."""
    reason = surrogate_gradient.KINDS["chain"]
    fault = next(each.fault for each in alone.on(FORMULA) if each.fault and each.fails)
    facts = {key: fault.evidence.get(key) for key in ("input", "relative_gap")}
    note = Fault(
        surrogate_gradient.RULE,
        f"the gradient of `{facts['input']}` is a surrogate: {reason} "
        f"(alone, {percent(facts['relative_gap'] or 1.0)} from the true gradient)",
        facts | {"kind": "chain"},
        input_index=fault.input_index,
    )
    formula = [excused(reason, e.index, note) if e.fails else e for e in alone.on(FORMULA)]
    others = [each for each in rest.evidence if each.check != FORMULA]
    return Verdict([*Verdict.of(*formula).evidence, *others])
