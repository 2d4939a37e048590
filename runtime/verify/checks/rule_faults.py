"""What the checks of `jvp` and `vmap` rules share: refusals, allowances, and how a fault counts."""

from __future__ import annotations

import dis
import inspect
import linecache
import traceback
from collections.abc import Callable
from typing import Any

from gradlint.core.findings import Severity
from gradlint.results.evidence import FORMULA, Answer
from gradlint.runtime.codes import RuntimeRule
from gradlint.runtime.evidence import Fault
from gradlint.runtime.explain.mismatch import APPROXIMATION
from gradlint.runtime.explain.solvers import has_stopping_rule
from gradlint.runtime.internals import is_nested_forward_ad
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.replay.replay import ReplayError
from gradlint.runtime.sites import Line, Origin, line_at, lines_of, origin_of
from gradlint.runtime.verify.checks.context import CheckContext


def is_refusal(error: ReplayError) -> bool:
    """Whether the rule's author raised it on purpose, with `raise`, `assert` or `torch._check`."""
    cause = error.__cause__
    if cause is None or isinstance(cause, NotImplementedError) or is_nested_forward_ad(cause):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
    if not (lines := lines_of(cause)):
        return False
    last = max(n for n, frame in enumerate(frames) if frame.f_code is lines[-1].code)
    if frames[last + 1 :] and frames[last + 1].f_code.co_name.startswith(("_check", "_assert")):
        return True
    return lines[-1].code.co_code[lines[-1].offset] == dis.opmap["RAISE_VARARGS"]


def allowance(context: CheckContext) -> float:
    """The gap that a rule may leave, as an approximation or a solver does."""
    is_loose = any(
        (each.check, each.answer, each.reason) == (FORMULA, Answer.EXCUSED, APPROXIMATION)
        and each.fault is not None
        for each in context.evidence
    )
    is_solver = has_stopping_rule(context.replay)
    usual = tolerances.SOLVER if is_solver else tolerances.APPROXIMATE
    return max(context.intent.rtol or 0.0, tolerances.LOOSE_SOLVER if is_loose else usual)


def fault_in(
    method: Callable[..., Any] | None,
    rule: RuntimeRule,
    message: str,
    evidence: dict[str, Any],
    *,
    did_harm: bool,
) -> Fault:
    """An error where the program itself uses the rule in that way; otherwise a hazard."""
    severity = Severity.ERROR if did_harm else Severity.WARNING
    return Fault(
        rule,
        message,
        evidence | {"phase": "forward" if method is None else "rule"},
        severity=severity,
        line=_first_line(method),
        is_latent=not did_harm,
    )


def _first_line(method: Callable[..., Any] | None) -> Line | None:
    code = getattr(method and inspect.unwrap(method), "__code__", None)
    if code is None or origin_of(code.co_filename) not in (Origin.USER, Origin.PACKAGE):
        return None
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    decorators = next((n for n, line in enumerate(lines) if line.lstrip().startswith("def ")), 0)
    return line_at(code, -1, code.co_firstlineno + decorators * (code.co_name != "<lambda>"))
