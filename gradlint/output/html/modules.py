"""The module tree, with the verdicts of each module's nodes and the faults of its parameters."""

from __future__ import annotations

from collections import Counter
from xml.etree.ElementTree import Element

from gradlint.output.html.folding import Branch, Leaf
from gradlint.output.html.links import Links
from gradlint.output.html.markup import Content, badge, dotted, meter, section, split, tag

OUTSIDE = "(outside any module)"
_LEVELS_OPEN = 4
_LEAD = (
    "A module shows the worst that is in it, and a parameter has a row if a finding names it. "
    "Numbered layers with the same ops, verdicts and findings are folded."
)


def modules_section(links: Links) -> Element:
    branches = list(links.tree.children.values())
    if links.tree.leaves:
        branches.append(Branch(OUTSIDE, leaves=links.tree.leaves))
    tree = tag("div", "card tree", (_branch(each, 0, links) for each in branches))
    return section("modules", "Modules", _LEAD, tree)


def _branch(branch: Branch, depth: int, links: Links) -> Element:
    name = [tag("b", "mono", dotted(branch.name)), copies(branch.copies)]
    leaves = [leaf for _, leaf in branch.walk()]
    if not branch.children and len(leaves) == 1:
        return _leaf(leaves[0], links, name)
    verdicts = sum((leaf.verdicts for leaf in leaves), Counter[str]())
    findings = {number for leaf in leaves for number in leaf.findings}
    inside = [_branch(child, depth + 1, links) for child in branch.children.values()]
    inside += [_leaf(leaf, links) for leaf in branch.leaves.values()]
    cells = [
        badge(links.status(verdicts, findings)),
        tag("span", "grow", name, links.codes(verdicts, findings)),
        _figures(verdicts, None),
    ]
    details = tag("details", "", tag("summary", "row", cells), tag("div", "inside", inside))
    if verdicts["failed"] or findings or (branch.children and depth < _LEVELS_OPEN):
        details.set("open", "")
    return details


def _leaf(leaf: Leaf, links: Links, module: Content = None) -> Element:
    status, steps = links.status(leaf.verdicts, leaf.findings), links.steps_of(leaf)
    label = [
        module,
        tag("span", "mono parameter" if leaf.is_parameter else "mono op", dotted(leaf.name)),
        links.codes(leaf.verdicts, leaf.findings),
    ]
    if steps:
        figures = _figures(leaf.verdicts, links.link(steps[0], "jump", "graph"))
    else:
        rules = dict.fromkeys(links.findings[number].name for number in sorted(leaf.findings))
        figures = tag("small", "", ", ".join(rules).replace("-", " "))
    cells = [badge(status), tag("span", "grow", label), figures]
    return tag("div", f"row leaf {status}", cells, id=links.anchor(leaf))


def copies(count: int) -> Element | None:
    return tag("span", "copies", f"\N{MULTIPLICATION SIGN}{count}") if count > 1 else None


def _figures(verdicts: Counter[str], link: Element | None) -> Element:
    jump = tag("span", "jump") if link is None else link
    return tag("span", "figures", split(verdicts), meter(verdicts), jump)
