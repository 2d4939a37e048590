"""The module tree, with the verdicts of the nodes that each module made."""

from __future__ import annotations

from collections import Counter
from xml.etree.ElementTree import Element

from gradlint.output.html.folding import Branch, folded_tree
from gradlint.output.html.markup import Content, badge, meter, section, split, tag, worst
from gradlint.results.graph import GraphSummary

_LEVELS_OPEN = 4
_LEAD = (
    "A module shows the worst verdict in it. Numbered layers with the same ops and "
    "verdicts are folded; one that differs stands alone."
)


def modules_section(graph: GraphSummary) -> Element:
    root = folded_tree(graph, by_verdict=True)
    branches = [_branch(child, 0) for child in root.children.values()]
    if root.ops:
        branches.append(_branch(Branch("(outside any module)", ops=root.ops), 0))
    return section("modules", "Modules", _LEAD, tag("div", "card tree", branches))


def _branch(branch: Branch, depth: int) -> Element:
    verdicts = branch.verdicts()
    name = [tag("b", "mono", branch.name), copies(branch.copies)]
    if not branch.children and len(branch.ops) == 1:
        return tag("div", "row leaf", _cells([name, _op(next(iter(branch.ops)))], verdicts))
    inside = [_branch(child, depth + 1) for child in branch.children.values()]
    inside += [tag("div", "row leaf", _cells(_op(op), seen)) for op, seen in branch.ops.items()]
    details = tag(
        "details", "", tag("summary", "row", _cells(name, verdicts)), tag("div", "inside", inside)
    )
    if verdicts["failed"] or (branch.children and depth < _LEVELS_OPEN):
        details.set("open", "")
    return details


def copies(count: int) -> Element | None:
    return tag("span", "copies", f"\N{MULTIPLICATION SIGN}{count}") if count > 1 else None


def _op(name: str) -> Element:
    return tag("span", "mono op", name)


def _cells(label: Content, verdicts: Counter[str]) -> Content:
    return [badge(worst(verdicts)), tag("span", "grow", label), split(verdicts), meter(verdicts)]
