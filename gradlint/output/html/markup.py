"""Builds the page as a tree, so that no text of the user's can become markup."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeAlias
from xml.etree.ElementTree import Element, tostring

from gradlint.output.text import harmless

Content: TypeAlias = "Element | str | Iterable[Content] | None"

MARKS = {
    "failed": "✕",
    "error": "✕",
    "warning": "!",
    "inconclusive": "?",
    "skipped": "\N{MINUS SIGN}",
    "surrogate": "≈",
    "note": "i",
    "verified": "✓",
}
"""A sign for each verdict and severity, so that colour is never the only one. Worst first."""
_ROWS_OPEN = 6


def tag(name: str, classes: str = "", /, *content: Content, **attributes: str | float) -> Element:
    element = Element(name, {"class": classes} if classes else {})
    for key, value in attributes.items():
        text = harmless(value) if isinstance(value, str) else f"{round(value, 1):g}"
        element.set(key.replace("_", "-"), text)
    _append(element, content)
    return element


def _append(parent: Element, content: Content) -> None:
    if isinstance(content, Element):
        parent.append(content)
    elif isinstance(content, str) and len(parent):
        parent[-1].tail = (parent[-1].tail or "") + harmless(content)
    elif isinstance(content, str):
        parent.text = (parent.text or "") + harmless(content)
    else:
        for item in content or ():
            _append(parent, item)


def serialised(element: Element) -> str:
    """In ASCII, which survives any stream's encoding."""
    encoded: bytes = tostring(element, "us-ascii", method="html")
    return encoded.decode()


def prose(text: str) -> Content:
    """Text in which backticks mark code."""
    parts = text.split("`")
    if len(parts) % 2 == 0:
        return text
    return [tag("code", "", part) if index % 2 else part for index, part in enumerate(parts)]


def section(anchor: str, title: str, lead: str, *content: Content) -> Element:
    introduction = tag("p", "lead", prose(lead)) if lead else None
    return tag("section", "", tag("h2", "", title), introduction, content, id=anchor)


def dotted(name: str) -> Content:
    """A name that wraps after its dots rather than inside its words."""
    first, *rest = re.split(r"(?<=\.)(?=.)", name)
    return [first, [[tag("wbr"), part] for part in rest]]


def row(status: str, subject: Content, verdicts: Counter[str]) -> Element:
    return tag("div", "row", badge(status), tag("span", "grow", subject), split(verdicts))


def first_few(rows: Sequence[Element]) -> Content:
    """The others are a click away."""
    rest = rows[_ROWS_OPEN:]
    more = tag("details", "", tag("summary", "row", f"{len(rest)} more"), rest) if rest else None
    return [rows[:_ROWS_OPEN], more]


def badge(status: str) -> Element:
    return tag("span", f"badge {status}", MARKS[status], role="img", aria_label=status)


def split(verdicts: Counter[str]) -> Element:
    """For example "2 failed  40 verified"."""
    present = [status for status in MARKS if verdicts[status]]
    return tag("span", "split", ([tag("span", s, f"{verdicts[s]:,} {s}"), " "] for s in present))


def meter(verdicts: Counter[str]) -> Element:
    shares = [tag("i", s, style=f"flex:{verdicts[s]}") for s in reversed(MARKS) if verdicts[s]]
    return tag("span", "meter", shares, aria_hidden="true")
