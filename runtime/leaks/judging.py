"""Answers one expectation for one call of a module, and words the finding."""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.core.expectations import (
    CAUSAL,
    FAILED,
    HELD,
    NOT_CHECKED,
    Expectation,
    ExpectationResult,
)
from gradlint.core.extent import Extent
from gradlint.core.findings import Finding, Related
from gradlint.runtime.codes import RuntimeRule, future_leak, sample_leak
from gradlint.runtime.leaks.axes import align
from gradlint.runtime.leaks.locating import first_leaking_op
from gradlint.runtime.leaks.probing import Prober, Reading, splits
from gradlint.runtime.leaks.shadow import Activation, Shadow
from gradlint.runtime.sites import NOWHERE
from gradlint.runtime.source.definitions import location_of


def rule_of(expectation: Expectation) -> RuntimeRule:
    return future_leak.RULE if expectation.kind == CAUSAL else sample_leak.RULE


def judge(
    expectation: Expectation, module: str, shadow: Shadow, outputs: Sequence[Activation]
) -> tuple[ExpectationResult, Finding | None]:
    alignment = align(expectation, shadow.sources, outputs)
    if alignment is None:
        return ExpectationResult(
            NOT_CHECKED, shadow.blind_spot or _misfit(expectation, shadow, outputs)
        ), None
    prober, readings = Prober(alignment, shadow.activations), []
    for chosen in splits(expectation.kind, alignment.size):
        reading = prober.read(alignment.outputs, chosen)
        if prober.leaks(reading):
            op = first_leaking_op(prober, shadow.activations, chosen)
            return ExpectationResult(FAILED), _finding(
                expectation, module, op, *prober.narrow(chosen, reading)
            )
        readings.append(reading)
    if shadow.blind_spot:
        return ExpectationResult(NOT_CHECKED, shadow.blind_spot), None
    if not all(reading.is_finite for reading in readings):
        return ExpectationResult(NOT_CHECKED, "the gradient of its input is not finite"), None
    if not any(reading.allowed for reading in readings):
        return ExpectationResult(NOT_CHECKED, "the gradient of its input is zero everywhere"), None
    return ExpectationResult(HELD), None


def _misfit(expectation: Expectation, shadow: Shadow, outputs: Sequence[Activation]) -> str:
    if not (shadow.sources and outputs):
        return "no floating-point output could be followed back to an input; aim at a submodule"
    return (
        f"its input {list(shadow.sources[0].origin.shape)} and its output {list(outputs[0].shape)} "
        f"do not share an axis {expectation.axis} of two or more indices; "
        f"aim at a submodule that keeps it, as in `encoder:{expectation.axis}`"
    )


def _finding(
    expectation: Expectation, module: str, op: Activation, index: int, reading: Reading
) -> Finding:
    rule, site = rule_of(expectation), op.site or NOWHERE
    unit = "position" if expectation.kind == CAUSAL else "sample"
    inner = location_of(site.inner) if site.inner is not site.line else None
    return rule.finding(
        f"{unit} {index} of the output of `{module}` depends on {unit} {reading.at} of "
        f"`{reading.input}` along axis {expectation.axis}, first through `{op.op}`",
        subject=op.op,
        location=location_of(site.line),
        related=[Related(inner, "the op runs here")] if inner else [],
        evidence={
            "module": site.module or None,
            "checked_module": module,
            "axis": expectation.axis,
            "input": reading.input,
            "input_index": reading.at,
            "output_index": index,
            "leaked_gradient": reading.leaked,
            "allowed_gradient": reading.allowed,
        },
        impact=rule.impact,
        help=rule.help,
        extent=Extent(frozenset([site.place_of(op.op)])),
    )
