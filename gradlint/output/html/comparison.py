"""The page of `gradlint compare`: the result, and each parameter's difference against its noise."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any
from xml.etree.ElementTree import Element

from gradlint.output import coverage
from gradlint.output.html.markup import Content, badge, dotted, prose, section, tag
from gradlint.output.text import counted, tally
from gradlint.results.report_data import ReportData

_STATUSES = {
    "equal": ("verified", "differs by rounding at most"),
    "different": ("failed", "differs by more than rounding"),
    "unmatched": ("skipped", "has no partner"),
    "undecided": ("inconclusive", "could not be compared"),
}
"""The verdict whose colour and sign each takes, and its meaning."""
_LOWEST, _HIGHEST = -8, 1
"""The powers of ten at the ends of the scale."""
_LEAD = (
    f"Each bar is a difference, as a share of the layer's gradient or of the update, on a "
    f"logarithmic scale from 1e{_LOWEST} to 1e{_HIGHEST}. The tick is the most that rounding "
    "explains. Shown is the first step beyond it, or else the one that came nearest."
)


def headline(report: ReportData) -> str:
    if report.findings:
        return tally(report.findings)
    if report.summary["incomplete"]:
        return "The comparison is incomplete"
    return "No findings to show" if report.summary["different"] else "No difference found"


def summary_section(report: ReportData) -> Element:
    summary = report.summary
    caveats = [
        coverage.sentence(each)
        for each in (summary["incomplete"], *coverage.hidden(report))
        if each
    ]
    is_clear = not (caveats or summary["different"])
    status = "failed" if report.failing() else "verified" if is_clear else "inconclusive"
    tiles = [
        tag(
            "div",
            f"tile {verdict}" if summary[name] else "tile empty",
            tag("b", "", f"{summary[name]:,}"),
            tag("span", "", badge(verdict), name),
            tag("small", "", meaning),
        )
        for name, (verdict, meaning) in _STATUSES.items()
    ]
    return tag(
        "section",
        "",
        tag("h1", "", badge(status), headline(report)),
        tag("p", "lead", _facts(summary)),
        (tag("p", "caveat", prose(text)) for text in caveats),
        (tag("p", "lead", text) for text in summary["alignments"]),
        tag("div", "tiles", tiles),
        id="summary",
    )


def _facts(summary: Mapping[str, Any]) -> Iterator[Content]:
    reference = summary["since"] or summary["reference"]
    yield [tag("code", "", summary["candidate"]), " against ", tag("code", "", reference)]
    yield f" · {counted(summary['parameters'], 'parameter')} in {counted(summary['steps'], 'step')}"
    if summary["precision"]:
        yield f" · the rounding of {summary['precision']}"


def layers_sections(summary: Mapping[str, Any]) -> Iterator[Element]:
    if summary["layers"]:
        head = tag(
            "div", "size", (tag("small", "", t) for t in ("Parameter", "Gradient", "Update"))
        )
        rows = map(_row, summary["layers"])
        yield section("layers", "Layers", _LEAD, tag("div", "card sizes", head, rows))


def _row(layer: Mapping[str, Any]) -> Element:
    verdict = _STATUSES[layer["status"]][0]
    remark = f"only in the {layer['only_in']}" if "only_in" in layer else None
    if layer.get("candidate", layer["name"]) != layer["name"]:
        remark = f"in the candidate {layer['candidate']}"
    name = tag(
        "span", "grow", tag("span", "mono", dotted(layer["name"])), tag("small", "remark", remark)
    )
    return tag(
        "div",
        f"size {verdict}{' ill' * (layer['status'] == 'different')}",
        tag("span", "verdict label", badge(verdict), name),
        (_bar(layer.get(stage)) for stage in ("gradient", "update")),
    )


def _bar(measured: Mapping[str, float] | None) -> Element:
    if measured is None:
        return tag("small", "", "none")
    difference, limit = measured["difference"], measured["limit"]
    colour = "var(--failed)" if difference > limit else "var(--accent)"
    drawing = tag(
        "svg",
        "chart",
        tag("rect", y=25, width=_position(difference), height=50, style=f"fill:{colour}"),
        tag("rect", x=_position(limit), width=2, height=100, style="fill:var(--ink)"),
        viewBox="0 0 302 100",
        preserveAspectRatio="none",
        style="display:block;height:14px",
    )
    caption = f"{difference:.1e} against {limit:.1e}, step {measured['step']}"
    return tag("span", "", drawing, tag("small", "", caption))


def _position(share: float) -> float:
    exponent = min(math.log10(max(share, 10**_LOWEST)), _HIGHEST)
    return 300 * (exponent - _LOWEST) / (_HIGHEST - _LOWEST)
