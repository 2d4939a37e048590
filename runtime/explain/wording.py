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
from gradlint.runtime.explain.patterns import Element, Pattern, elements_of, pattern_of
from gradlint.runtime.numerics.judgement import Judgement
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.verdict import Fault

_PLOTTED = 48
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
    "formula": "returns a wrong gradient for `{name}`{where}, off by {gap}",
}
_CURES = {
    "swapped": "return the gradients in the order of forward's inputs",
    "factor": "divide the gradient by {factor}, or declare `# gradlint: scale={factor}`",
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


def wrong_gradient(replay: Replay, wrong: Sequence[Judgement]) -> Fault:
    """One fault for the call: its first wrong input in detail, and the others by name."""
    call, judgement = replay.call, wrong[0]
    comparison, (index,) = judgement.comparison, judgement.indices
    assert comparison is not None
    pattern = pattern_of(judgement, comparison)
    # What holds for one part of the input, or one incoming gradient, is no pattern of the whole.
    if judgement.where and pattern.name not in ("none", "zero", "ignores-output"):
        pattern = Pattern("formula")
    words = {
        "name": call.input_name(index),
        "other": "" if pattern.other_input is None else call.input_name(pattern.other_input),
        "factor": number(pattern.factor or 0.0),
        "output": str(0 if pattern.output is None else call.output_positions[pattern.output]),
        "gap": percent(comparison.relative_gap),
        "where": judgement.where,
    }
    message = _DESCRIPTIONS[pattern.name].format(**words)
    elements = elements_of(judgement.function, index, comparison)
    if elements and pattern.name in ("formula", "spurious", "sign-of-incoming"):
        worst = elements[0]
        where = f"at {list(worst.index)} " if worst.index else ""
        message += f": {where}it gives {worst.claimed + 0:.4g} for a true {worst.measured + 0:.4g}"
    if index in call.domains:
        message += f", within its declared domain ({' and '.join(call.domains[index])})"
    others = [call.input_name(other.indices[0]) for other in wrong[1:]]
    if more := [f"`{name}`" for name in others if name != words["other"]][:4]:
        message += f" (also wrong: {', '.join(more)})"
    evidence = _evidence(judgement, pattern, elements) | {"input": words["name"], "also": others}
    if call.callee.kind is Kind.BUILTIN or call.callee.is_from_torch:
        return Fault(
            incorrect_builtin_gradient.RULE,
            f"PyTorch's backward of `{call.callee.name}` {message} (torch {torch.__version__})",
            evidence | {"torch": str(torch.__version__)},
            help=replay.convention.advice,
        )
    rule = missing_gradient.RULE if pattern.name == "none" else incorrect_gradient.RULE
    cure = _CURES.get(pattern.name, f"{rule.help}; {_DECLARE}").format(**words)
    actor = "backward" if call.callee.is_custom else f"the backward of {call.callee.name}"
    return Fault(rule, f"{actor} {message}", evidence, help=cure, input_index=index)


def _evidence(
    judgement: Judgement, pattern: Pattern, elements: Sequence[Element]
) -> dict[str, Any]:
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
    if elements:
        worst = elements[0]
        evidence["worst_element"] = {
            "index": list(worst.index),
            "claimed": worst.claimed,
            "measured": worst.measured,
        }
        shown = elements[:: -(-len(elements) // _PLOTTED)]
        evidence["samples"] = [[float(f"{v:.4g}") for v in (e.measured, e.claimed)] for e in shown]
    return evidence


def surrogate_note(call: Call, kind: str, judgement: Judgement) -> Fault:
    comparison, factor, (index,) = judgement.comparison, judgement.factor, judgement.indices
    assert comparison is not None
    name, gap = call.input_name(index), comparison.relative_gap
    message = f"the gradient of `{name}` is a surrogate: {surrogate_gradient.KINDS[kind]}"
    evidence: dict[str, Any] = {"input": name, "kind": kind, "relative_gap": gap}
    declaration = f"rtol={2 * gap:.1g}" if kind == "solver" else "surrogate"
    if factor is None or kind == "solver":
        message += f" ({percent(gap)} from the true gradient)"
    else:
        message += f", here by a factor of {number(factor)}"
        evidence["factor"], declaration = factor, f"scale={number(factor)}"
    cure = f"if that is intended, declare `# gradlint: {declaration}` on the class"
    return Fault(surrogate_gradient.RULE, message, evidence, help=cure, input_index=index)
