"""The lines where a value leaves the graph and still reaches the loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element

from gradlint.core.names import quoted
from gradlint.output.html.markup import first_few, prose, section, tag
from gradlint.results.cuts import PartialCut

_LEAD = (
    "Here a value leaves the graph and still reaches the loss, so the parameters behind it get "
    "only a part of their gradient. That is the purpose of a target, a teacher or a pass-through; "
    "a cut that looks like a slip also has a finding."
)


def cuts_sections(summary: Mapping[str, Any]) -> list[Element]:
    """One section, or none if the trace saw no such cut."""
    rows = [_row(PartialCut(**each)) for each in summary.get("partial_cuts", ())]
    card = tag("div", "card", first_few(rows))
    return [section("cuts", "Partial cuts", _LEAD, card)] if rows else []


def _row(cut: PartialCut) -> Element:
    behind = tag("small", "remark", prose(f"Behind it: {quoted(cut.parameters)}"))
    place = tag("code", "", cut.place)
    return tag("div", "row", tag("span", "grow", place, " ", prose(cut.how), behind))
