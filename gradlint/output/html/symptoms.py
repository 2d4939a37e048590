"""What looks ill in the history of a layer's gradient. None of it is a finding."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from gradlint.results.sizes import Sample, SizeHistory, SizeMark

_GROWN, _SHRUNK = 1e4, 1e-6
"""Of the first size. Healthy training moves it by less, and convergence lowers it."""


class Symptom(NamedTuple):
    """They sort by gravity, and then by when they began."""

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
        text = f"✕ {'NaN' if math.isnan(bad.size) else 'Inf'} {_when('at', bad)}"
        return Symptom(0, bad.step, "NaN or Inf", "failed", text)
    if end.mark == SizeMark.OVERFLOW:
        kind = "NaN or Inf under the loss scaler"
        return Symptom(1, since.step, kind, "warning", f"! {kind} {_when('from', since)}")
    if end.mark == SizeMark.ZERO:
        text = f"! zero {_when('from', since)}" if start else "! always zero"
        return Symptom(2, since.step if start else end.step + 1, "zero", "warning", text)
    assert start is not None and peak is not None
    if peak.size > _GROWN * start.size:
        text = f"! grew to {peak.size:.2g} {_when('at', peak)}"
        return Symptom(3, peak.step, "grew", "warning", text)
    if end.size < _SHRUNK * start.size:
        return Symptom(4, end.step, "shrank", "warning", f"! shrank by step {end.step:,}")
    return None


def remarks(history: SizeHistory) -> Iterator[str]:
    """What has passed, and the latest update."""
    spans, end = history.spans, history.end
    if history.first_bad and history.peak:
        yield f"largest {history.peak.size:.2g}"
    for mark, text in ((SizeMark.ZERO, "zero"), (SizeMark.OVERFLOW, "the loss scale overflowed")):
        if end and end.mark != mark and any(span.marks & mark for span in spans):
            yield f"{text} at times"
    updates = [span.update for span in spans if span.update is not None]
    if updates and end and not end.mark and math.isfinite(updates[-1]):
        yield f"update / weight {updates[-1]:.2g}"


def _when(word: str, sample: Sample) -> str:
    return f"{'by' if sample.is_after_gap else word} step {sample.step:,}"
