"""`match` statements over constants, which are followed like a chain of `elif`s."""

from __future__ import annotations

import libcst as cst

from gradlint.static.interpreter import expressions, statements
from gradlint.static.interpreter.machine import Machine, Unfollowable
from gradlint.static.values import Value


def match(m: Machine, node: cst.Match) -> statements.Control:
    subject, guards = expressions.evaluate(m, node.subject), m.guards
    try:
        for case in node.cases:
            if _fits(m, subject, case.pattern) and (
                case.guard is None or expressions.holds(m, case.guard)
            ):
                return statements.run(m, case.body)
            m.guards = guards
        # The author expects one of the cases to fit.
        m.path.is_plausible = False
        return statements.Control.NEXT
    finally:
        m.guards = guards


def _fits(m: Machine, subject: Value, pattern: cst.MatchPattern) -> bool:
    if isinstance(pattern, cst.MatchValue | cst.MatchSingleton):
        value = expressions.evaluate(m, pattern.value)
        return m.decide(expressions.compare(m, "Equal", subject, value, pattern).term)
    if isinstance(pattern, cst.MatchOr):
        return any(_fits(m, subject, each.pattern) for each in pattern.patterns)
    if not isinstance(pattern, cst.MatchAs):
        raise Unfollowable
    fits = pattern.pattern is None or _fits(m, subject, pattern.pattern)
    if fits and pattern.name:
        statements.assign(m, pattern.name, subject)
    return fits
