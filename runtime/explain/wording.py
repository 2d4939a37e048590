"""Puts a wrong gradient into words and numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradlint.runtime.codes import (
    incorrect_builtin_gradient,
    incorrect_gradient,
    missing_gradient,
    surrogate_gradient,
)
from gradlint.runtime.evidence import Fault
from gradlint.runtime.explain.elements import Element, elements_of
from gradlint.runtime.explain.patterns import Pattern, pattern_of
from gradlint.runtime.explain.ratios import Ratios, ratios_of
from gradlint.runtime.numerics.judgement import Judgement
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.replay.replay import Replay

_DECLARE = "if it is deliberate, declare `# gradlint: surrogate` on the class"
_DESCRIPTIONS = {
    "none": "returns None for `{name}`, although the output depends on it",
    "zero": "returns a zero gradient for `{name}`{where}, although the output depends on it",
    "spurious": "returns a gradient for `{name}`, although the output does not depend on it",
    "swapped": "returns the gradient of `{name}` in the place of `{other}`",
    "factor": "returns {factor} times the true gradient of `{name}`",
    "sign": "returns the gradient of `{name}` with the wrong sign",
    "ignores-incoming": "ignores the incoming gradient in the gradient of `{name}`",
    "ignores-output": "drops what output {output} adds to the gradient of `{name}`",
    "transposed": "returns the transpose of the true gradient of `{name}`",
    "sign-of-incoming": "gets the gradient of `{name}` wrong where the incoming one is negative",
    "formula": "returns a wrong gradient for `{name}`{where}, {gap}",
}
_CURES = {
    "swapped": "return the gradients in the order of forward's inputs",
    "factor": "{correction}, or declare `# gradlint: scale={factor}`",
    "sign": "negate the gradient, or declare `# gradlint: scale=-1`",
    "ignores-incoming": "multiply by the incoming gradient: it is 1 only for an unscaled loss",
    "ignores-output": "use that output's gradient, or pass it to `ctx.mark_non_differentiable`",
    "transposed": "transpose the gradient",
}


def number(value: float) -> str:
    """Four digits, or as many as it takes to show that the value is not 1."""
    return next(
        (text for digits in range(4, 9) if (text := f"{value:.{digits}g}") != "1"), f"{value:g}"
    )


def derivative(order: int) -> str:
    ordinal = {2: "second", 3: "third", 4: "fourth"}.get(order, f"{order}th")
    return f"{ordinal} derivative"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def off_by(share: float) -> str:
    """The share is of a whole tensor, and would otherwise be taken for one element's."""
    return f"off by {percent(share)} in norm"


def wrong_gradient(replay: Replay, wrong: Sequence[Judgement], *, is_repeat: bool) -> Fault:
    """One fault for the call: its first wrong input in detail, and the others by name.

    `is_repeat`: an earlier call has failed alike, and its finding is the one that is shown.
    """
    call, judgement = replay.call, wrong[0]
    comparison, (index,) = judgement.comparison, judgement.indices
    assert comparison is not None
    pattern = pattern_of(judgement, comparison, [each.indices[0] for each in wrong])
    # What holds for one part of the input, or one incoming gradient, is no pattern of the whole.
    if judgement.where and pattern.name not in ("none", "zero", "ignores-output"):
        pattern = Pattern("formula")
    elements = elements_of(judgement.function, index, comparison, many=not is_repeat)
    shape = judgement.function.points[index].shape
    ratios = ratios_of(elements, shape)
    # A few noisy projections can fit one factor where single elements show that there are several.
    if pattern.factor is not None and ratios.pattern in ("axes", "some"):
        pattern = Pattern("formula")
    words = {
        "name": call.input_name(index),
        "other": "" if pattern.other_input is None else call.input_name(pattern.other_input),
        "factor": number(pattern.factor or 0.0),
        "correction": _correction(pattern.factor or 1.0),
        "output": str(0 if pattern.output is None else call.output_positions[pattern.output]),
        "gap": off_by(comparison.relative_gap),
        "where": judgement.where,
    }
    message = _DESCRIPTIONS[pattern.name].format(**words)
    if elements and pattern.name in ("formula", "spurious", "sign-of-incoming"):
        worst = elements[0]
        where = f"at {list(worst.index)} " if worst.index else ""
        message += f": {where}it gives {worst.claimed + 0:.4g} for a true {worst.measured + 0:.4g}"
    if index in call.domains:
        message += f", within its declared domain ({' and '.join(call.domains[index])})"
    others = [call.input_name(other.indices[0]) for other in wrong[1:]]
    if more := [f"`{name}`" for name in others if name != words["other"]][:4]:
        message += f" (also wrong: {', '.join(more)})"
    evidence = _evidence(judgement, pattern) | {"input": words["name"], "also": others}
    if elements:
        evidence |= _samples(elements, ratios, shape)
    if call.callee.kind is Kind.BUILTIN or call.callee.is_from_torch:
        return Fault(
            incorrect_builtin_gradient.RULE,
            f"PyTorch's backward of `{call.callee.name}` {message} (torch {torch.__version__})",
            evidence | {"torch": str(torch.__version__)},
            help=replay.convention.advice,
        )
    rule = missing_gradient.RULE if pattern.name == "none" else incorrect_gradient.RULE
    cure = _CURES.get(pattern.name, f"{rule.help}; {_DECLARE}").format(**words)
    if pattern.name == "formula" and ratios.axes:
        axes = f"axes {list(ratios.axes)}" if ratios.axes[1:] else f"axis {ratios.axes[0]}"
        cure = (
            f"the ratio to the true gradient changes only along {axes} of "
            f"`{words['name']}`, so look for a factor or mask of that shape; {_DECLARE}"
        )
    actor = "backward" if call.callee.is_custom else f"the backward of {call.callee.name}"
    return Fault(rule, f"{actor} {message}", evidence, help=cure, input_index=index)


def _correction(factor: float) -> str:
    """By the rounder number: to divide by 0.6667 would leave the gradient a little wrong."""
    divisor, multiplier = number(factor), f"{float(number(1 / factor)):.8g}"
    if len(multiplier) < len(divisor):
        return f"multiply the gradient by {multiplier}"
    return f"divide the gradient by {divisor}"


def _evidence(judgement: Judgement, pattern: Pattern) -> dict[str, Any]:
    comparison = judgement.comparison
    assert comparison is not None
    evidence: dict[str, Any] = {
        "pattern": pattern.name,
        "relative_gap": comparison.relative_gap,
        "checked_in": str(judgement.function.precision).removeprefix("torch."),
    }
    if not comparison.is_flat:
        evidence["resolution"] = comparison.resolution
    if judgement.where:
        evidence["where"] = judgement.where.strip()
    if pattern.factor is not None:
        evidence["factor"] = pattern.factor
    return evidence


def _samples(elements: Sequence[Element], ratios: Ratios, shape: Sequence[int]) -> dict[str, Any]:
    def rounded(value: float | None, digits: int) -> float | None:
        return None if value is None else float(f"{value:.{digits}g}")

    worst = elements[0]
    described: dict[str, Any] = {
        "pattern": ratios.pattern,
        "factor": rounded(ratios.factor, 7),
        "axes": list(ratios.axes),
        "shape": list(shape),
        "wrong": sum(each.is_wrong for each in elements),
        "values": [rounded(each.ratio, 7) for each in elements],
    }
    if len(ratios.axes) == 1:
        described["indices"] = [each.index[ratios.axes[0]] for each in elements]
    return {
        "worst_element": {
            "index": list(worst.index),
            "claimed": worst.claimed,
            "measured": worst.measured,
        },
        "samples": [[rounded(each.measured, 4), rounded(each.claimed, 4)] for each in elements],
        "ratios": described,
    }


def surrogate_note(call: Call, kind: str, judgement: Judgement) -> Fault:
    comparison, factor, (index,) = judgement.comparison, judgement.factor, judgement.indices
    assert comparison is not None
    name, gap = call.input_name(index), comparison.relative_gap
    message = f"the gradient of `{name}` is a surrogate: {surrogate_gradient.KINDS[kind]}"
    evidence: dict[str, Any] = {"input": name, "kind": kind, "relative_gap": gap}
    is_inexact = kind in ("solver", "approximate")
    declaration = f"rtol={2 * gap:.1g}" if is_inexact else "surrogate"
    if factor is None or is_inexact:
        message += f" ({percent(gap)} from the true gradient)"
    else:
        message += f", here by a factor of {number(factor)}"
        evidence["factor"], declaration = factor, f"scale={number(factor)}"
    cure = f"if that is intended, declare `# gradlint: {declaration}` on the class"
    return Fault(surrogate_gradient.RULE, message, evidence, help=cure, input_index=index)
