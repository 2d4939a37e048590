"""What looks ill in the history of a layer's gradient. None of it is a finding."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from gradlint.results.growth import GROWN
from gradlint.results.sizes import SizeHistory, SizeMark

_SHRUNK = 1e-6
"""A gradient has shrunk below this share of its first size. Convergence lowers it by less."""


class Symptom(NamedTuple):
    """The gravest has the lowest rank. `step` is when it began."""

    rank: int
    step: int
    kind: str
    tone: str
    text: str


def symptom_of(history: SizeHistory) -> Symptom | None:
    start, peak, end, since = history.start, history.peak, history.end, history.since
    if end is None or since is None:
        return Symptom(5, 0, "no .grad", "skipped", "no .grad")
    if bad := history.first_bad:
        text = f"✕ {'NaN' if math.isnan(bad.size) else 'Inf'} {bad.when()}"
        return Symptom(0, bad.step, "NaN or Inf", "failed", text)
    if end.mark == SizeMark.OVERFLOW:
        kind = "NaN or Inf under the loss scaler"
        return Symptom(1, since.step, kind, "warning", f"! {kind} {since.when('from')}")
    if end.mark == SizeMark.ZERO:
        text = f"! zero {since.when('from')}" if start else "! always zero"
        return Symptom(2, since.step if start else end.step + 1, "zero", "warning", text)
    assert start is not None and peak is not None
    if peak.size > GROWN * start.size:
        text = f"! grew to {peak.size:.2g} {peak.when()}"
        return Symptom(3, peak.step, "grew", "warning", text)
    if end.size < _SHRUNK * start.size:
        return Symptom(4, end.step, "shrank", "warning", f"! shrank by step {end.step:,}")
    return None


def remarks(history: SizeHistory) -> Iterator[str]:
    """What has passed, and the latest update."""
    spans, end = history.spans, history.end
    if history.first_bad and history.peak:
        yield f"largest {history.peak.size:.2g}, at step {history.peak.step:,}"
    for mark, text in ((SizeMark.ZERO, "zero"), (SizeMark.OVERFLOW, "the loss scale overflowed")):
        if end and end.mark != mark and any(span.marks & mark for span in spans):
            yield f"{text} at times"
    updates = [span.update for span in spans if span.update is not None]
    if updates and end and not end.mark and math.isfinite(updates[-1]):
        yield f"update / weight {updates[-1]:.2g}"
