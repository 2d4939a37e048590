"""What `--expect-independent` and `--expect-causal` ask, and what came of it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

INDEPENDENT, CAUSAL = "independent", "causal"
NOT_CHECKED, HELD, FAILED = "not checked", "held", "failed"
_PRECEDENCE = (NOT_CHECKED, HELD, FAILED)
_FORM = re.compile(r"(?:([^\s:]+):)?(-?[0-9]{1,2})")


@dataclass(frozen=True)
class Expectation:
    kind: str
    axis: int
    module: str = ""
    """A pattern for a module's path or class; empty for every outermost module."""

    @property
    def target(self) -> str:
        return f"{self.module}:{self.axis}" if self.module else str(self.axis)


class ExpectationResult(NamedTuple):
    status: str
    reason: str = ""


Answers = dict[str, ExpectationResult]
"""By module."""


def parse_expectations(kind: str, given: object) -> tuple[Expectation, ...]:
    """From an axis, a `MODULE:AXIS`, or a list of them."""
    parsed = []
    for each in given if isinstance(given, (list, tuple)) else [given]:
        if not (isinstance(each, (int, str)) and (match := _FORM.fullmatch(str(each)))):
            raise ValueError(
                f"{each!r} is neither an axis, such as 0, nor a module and an axis, "
                "such as 'blocks.3:1'"
            )
        parsed.append(Expectation(kind, int(match[2]), match[1] or ""))
    return tuple(parsed)


def note_answer(answers: Answers, module: str, answer: ExpectationResult) -> None:
    """One leak outweighs any number of clean calls, and one clean call those left unchecked."""
    known = answers.setdefault(module, answer)
    answers[module] = max(known, answer, key=lambda each: _PRECEDENCE.index(each.status))


def expectations_to_json(expectations: Mapping[Expectation, Answers]) -> Iterator[dict[str, Any]]:
    for expectation, answers in expectations.items():
        asked = {"expect": expectation.kind, "target": expectation.target}
        for module, answer in answers.items():
            yield {**asked, "module": module, **answer._asdict()}
        if not answers:
            which = f"matching `{expectation.module}` " * bool(expectation.module)
            reason = f"no module {which}was called with gradients on"
            yield {**asked, "module": None, "status": NOT_CHECKED, "reason": reason}
