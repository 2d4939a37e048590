"""Makes a finding of a fault: puts it at the line to edit, with its context."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from typing import Any

from gradlint.core.findings import Finding, Location, Related, Severity
from gradlint.runtime.codes import incorrect_jvp
from gradlint.runtime.evidence import Fault
from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.source.definitions import Definition, definition_of, location_of

_MAX_DESCRIBED_INPUTS = 6


def place(
    fault: Fault, call: Call, step: int, spares_packages: bool
) -> tuple[Finding, tuple[object, ...]]:
    """The finding, and a key that is the same for every symptom of the same cause."""
    rule, callee = fault.rule, fault.culprit or call.callee
    calling_line, exact = location_of(call.site.line), location_of(fault.line)
    related = [(location_of(line), message) for line, message in fault.related]
    explanations = []
    definition = definition_of(callee.definition) if callee.is_custom else None
    location, subject = exact or calling_line, callee.name
    if definition is None or (rule.blames_line and exact):
        if call.site.inner is not call.site.line and location == calling_line:
            related.append((location_of(call.site.inner), "the op runs here"))
        key: tuple[object, ...] = (location.path, location.line) if location else (subject,)
    else:
        explanation = _static_explanation(fault, callee, definition)
        inside = _line_inside(fault, call, definition, explanation)
        if explanation is not None:
            label = f"{explanation.code}: {explanation.message}"
            explanations = [Related(explanation.location, label)] if explanation.location else []
        if definition.is_editable or not spares_packages:
            location = inside
            related.append((exact, "it happens here"))
            related.append((None if fault.culprit else calling_line, "called here"))
        else:
            location = (exact if fault.culprit else None) or calling_line
            related.append((inside, f"`{subject}` is defined here"))
        key = (definition.path, definition.outline.lineno)
    elsewhere = [Related(where, label) for where, label in related if where and where != location]
    finding = rule.finding(
        fault.message,
        subject=subject,
        location=location,
        related=[*explanations, *elsewhere],
        evidence={**fault.evidence, **context_of(call, step)},
        impact=rule.impact,
        help=fault.help or rule.help,
        severity=fault.severity,
    )
    return finding, (rule.code, *key)


def _line_inside(
    fault: Fault, call: Call, definition: Definition, explanation: Finding | None
) -> Location | None:
    if fault.evidence.get("phase") == "rule" and fault.line is not None:
        return location_of(fault.line)
    candidates = [location_of(fault.line), explanation.location if explanation else None]
    for candidate in candidates:
        if candidate is not None and definition.contains(candidate):
            return candidate
    if fault.evidence.get("phase") == "forward":
        return definition.header()
    slots = [n for n, arg in enumerate(call.args) if arg == Slot(fault.input_index or 0)]
    return definition.returned_gradient(
        slots[0] if slots and fault.input_index is not None else None
    )


def _static_explanation(fault: Fault, callee: Callee, definition: Definition) -> Finding | None:
    """A finding of the static pass about the same Function, and of a kind that fits."""
    name = getattr(definition.outline, "name", callee.name)
    for finding in _static_findings(definition.path) if fault.fails else ():
        # A wrong `jvp` has a code among the derivatives', and explains no fault of backward.
        fits = (finding.name == "wrong-jvp") == (fault.rule is incorrect_jvp.RULE)
        fits &= finding.code.startswith(fault.rule.causes)
        if fits and finding.subject in (callee.name, name):
            return finding
    return None


@functools.lru_cache(maxsize=32)
def _static_findings(path: str) -> list[Finding]:
    from gradlint.static import check_file

    # The explanation is an extra: no trouble with it may cost the finding.
    with contextlib.suppress(Exception):
        if os.path.isfile(path):
            return [_in_file(f, path) for f in check_file(path) if f.severity is not Severity.NOTE]
    return []


def _in_file(finding: Finding, path: str) -> Finding:
    """The same finding, with the file named as the running program names it."""
    location = finding.location and dataclasses.replace(finding.location, path=path)
    return dataclasses.replace(finding, location=location)


def context_of(call: Call, step: int) -> dict[str, Any]:
    described = [
        (index, item.snapshot.like) for index, item in enumerate(call.inputs) if item.is_argument
    ][:_MAX_DESCRIBED_INPUTS]
    context: dict[str, Any] = {"module": call.site.module or None, "step": step}
    if described:
        first = next(
            (like for i, like in described if call.inputs[i].differentiable), described[0][1]
        )
        context |= {
            "inputs": [
                f"{call.input_name(index)}: {_name_of(like.dtype)}{list(like.shape)}"
                for index, like in described
            ],
            "shapes": [list(like.shape) for _, like in described],
            "dtype": _name_of(first.dtype),
            "device": str(first.device),
        }
        context["inputs"][-1] += f" on {first.device}"
    return context


def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
