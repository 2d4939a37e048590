"""What the plot of a wrong gradient shows, in words."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from gradlint.core.findings import Finding
from gradlint.output.text import counted

_GAP = (
    "“Off by” is the norm of the error as a share of the norm of the whole tensor, and may be a "
    "rough estimate. Single elements can be much further off."
)


def headline(evidence: Mapping[str, Any]) -> str | None:
    """The finding's own pattern is of the whole gradient, and that of the ratios only of these."""
    if (ratios := evidence.get("ratios")) is None:
        return None
    factor, whole = ratios["factor"], evidence.get("pattern")
    values = [value for value in ratios["values"] if isinstance(value, int | float)]
    span = _span(min(values), max(values)) if values else ""
    match ratios["pattern"]:
        case "dropped" if whole in ("none", "zero"):
            return "Dropped: backward claims exactly zero, or None."
        case "dropped":
            return "Dropped in these elements, though not in all of the gradient."
        case "spurious":
            return "Spurious: none of these elements has a measurable effect on the output."
        case "constant" if whole == "sign":
            return f"Wrong sign: the ratio is {_ratio(evidence['factor'])} throughout."
        case "constant" if whole == "factor":
            return f"Constant factor: the ratio is {_ratio(evidence['factor'])} throughout."
        case "constant":
            return (
                f"The ratio is {_ratio(factor)} in these elements, but no one factor fits "
                "all elements and all incoming gradients."
            )
        case "axes":
            *first, last = map(str, ratios["axes"])
            axes = f"axes {', '.join(first)} and {last}" if first else f"axis {last}"
            return f"One factor for each index along {axes} of {ratios['shape']}, {span}."
        case "some":
            how = "" if factor is None else f", with a ratio of {_ratio(factor)}"
            how = ", and claims zero there" if factor == 0 else how
            return (
                f"Some elements only: backward is wrong in {ratios['wrong']} of those shown{how}."
            )
        case "none":
            return f"No pattern found: the ratio runs {span}."
    if not ratios["wrong"]:
        return "No pattern found: none of these elements is measurably wrong by itself."
    return "No pattern found: too few elements have a ratio that can be measured."


def details(finding: Finding, shown: int) -> Iterator[str]:
    if shown:
        yield from _of_samples(finding.evidence, shown)
    if "off by" in finding.message:
        yield _GAP


def _of_samples(evidence: Mapping[str, Any], shown: int) -> Iterator[str]:
    count = math.prod(evidence.get("ratios", {}).get("shape", [shown]))
    which = f"{shown} of {count:,} elements" if shown < count else counted(shown, "element")
    of_input = f" of the gradient of `{evidence['input']}`" if evidence.get("input") else ""
    yield f"{which}{of_input}. A right gradient lies on a dashed line."
    if left_out := len(evidence["samples"]) - shown:
        yield f"Not finite, and left out: {left_out}."
    if element := evidence.get("worst_element"):
        values = f"claimed {element['claimed'] + 0:.4g}, measured {element['measured'] + 0:.4g}"
        yield f"Ringed, the worst of them, at {element['index']}: {values}."


def _span(low: float, high: float) -> str:
    digits = next((n for n in range(3, 7) if f"{low:.{n}g}" != f"{high:.{n}g}"), 7)
    return f"from {low:.{digits}g} to {high:.{digits}g}"


def _ratio(value: float) -> str:
    """Four digits, or seven where four would show 1."""
    return f"{value:.{7 if f'{value:.4g}' == '1' else 4}g}"
