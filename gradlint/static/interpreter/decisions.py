"""Which way each condition goes on one path. Equal conditions go the same way."""

from __future__ import annotations

from gradlint.static.terms import Term, TermTable


class Decisions:
    def __init__(self, terms: TermTable, take_branches: bool, flipped: Term | None) -> None:
        self._terms, self._take_branches, self._flipped = terms, take_branches, flipped
        self.made: dict[Term, bool] = {}
        # The conditions that could have gone either way, with the call depth of each.
        self.free: dict[Term, int] = {}
        # The conditions that were decided before backward began.
        self.in_forward: set[Term] = set()

    def would_repeat(self, take_branches: bool, flipped: Term | None) -> bool:
        """Whether another policy decides every condition that this run met in the same way."""
        same = take_branches == self._take_branches
        return all(((each is flipped) == (each is self._flipped)) == same for each in self.free)

    def decide(self, term: Term, depth: int, assume: bool | None = None) -> bool:
        condition, negated = term.plain, False
        while condition.op in ("not", "truth", "ne"):
            negated ^= condition.op != "truth"
            if condition.op == "ne":
                condition = self._terms.make("eq", condition.args)
            else:
                condition = condition.args[0]
        if condition.op == "const":
            return bool(condition.data) != negated
        holds = self.known(condition)
        if holds is None and assume is not None:
            holds = assume != negated
        elif holds is None:
            holds = (self._take_branches != negated) != (condition is self._flipped)
            self.free[condition] = depth
        self.made[condition] = holds
        return holds != negated

    def is_none(self, term: Term) -> bool | None:
        return self.known(self._terms.make("is_none", (term.plain,)))

    def known(self, condition: Term) -> bool | None:
        if condition in self.made:
            return self.made[condition]
        subject = _subject(condition)
        for other, holds in self.made.items():
            if holds and _subject(other) is subject:
                if "is_none" in (other.op, condition.op):
                    return False
                if other is not subject and condition is not subject:
                    return False
                if other is not subject:
                    return bool(other.args[1].data)
        return None


def is_plausible(decisions: Decisions) -> bool:
    """Whether some caller is likely to take the path, whatever else they pass.

    Options may be tied to each other in ways that the code does not show, as with `bias` and
    `has_bias`, so the path may rest on one of them only.
    """
    options = set()
    for condition in decisions.free:
        subject = _subject(condition)
        if condition.op == "needs_grad":
            if not decisions.made[condition]:
                return False
        elif subject.op == "input":
            options.add(subject)
        else:
            return False
    return len(options) <= 1 and not _needs_unnamed_value(decisions)


def chosen_option(decisions: Decisions) -> int | None:
    """The input that a plausible path branches on, if there is one."""
    return next((each.data for each in map(_subject, decisions.free) if each.op == "input"), None)


def _needs_unnamed_value(decisions: Decisions) -> bool:
    """Forward's `else` of `mode == "mean"` and backward's of `mode == "sum"` are taken together
    only for a third mode, and nothing shows that there is one."""
    tests = [each for each in decisions.free if each.op == "eq" and _subject(each) is not each]
    in_forward = sum(each in decisions.in_forward for each in tests)
    return 0 < in_forward < len(tests) and not any(decisions.made[each] for each in tests)


def _subject(condition: Term) -> Term:
    """The `x` of `x is None`, `x == constant` and plain `x`."""
    if condition.op == "is_none" or (condition.op == "eq" and condition.args[1].op == "const"):
        return condition.args[0]
    return condition
