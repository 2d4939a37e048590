"""What the page's sections share: the findings' order, the rows, and the anchors between them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from xml.etree.ElementTree import Element

from gradlint.core.extent import ParameterPlace, Place
from gradlint.core.findings import Finding, Severity
from gradlint.output.html.folding import Flags, Leaf, folded_tree
from gradlint.output.html.markup import MARKS, Content, dotted, tag
from gradlint.output.html.steps import Step, steps_of
from gradlint.results.graph import GraphSummary
from gradlint.results.growth import explosion_in

EXPLOSION = "explosion"
"""The anchor of the card about it."""
_CODES_SHOWN = 3
_HIDDEN = "Its finding is silenced, or known to the baseline"


class Links:
    def __init__(self, findings: Sequence[Finding], graph: GraphSummary, tested: Iterable[str]):
        """`tested` names the rows of the table of Functions."""
        self.findings = sorted(findings, key=lambda each: list(Severity).index(each.severity))
        self.tested = list(tested)
        self._flags = _flags(self.findings, graph)
        self.tree = folded_tree(graph, self._flags)
        self.leaves = list(self.tree.walk())
        self.steps = steps_of(graph, self._flags)
        leaves = [leaf for _, leaf in self.leaves]
        self._leaf_at = {place: leaf for leaf in leaves for place in leaf.places}
        self._step_at: dict[object, Step] = {p: step for step in self.steps for p in step.places}
        self._anchors: dict[Leaf | Step | str, str] = {}
        self._name("module", leaves)
        self._name("node", self.steps)
        self._name("function", self.tested)
        is_measured = self.steps and any(history.spans for history in graph.sizes.values())
        sizes = graph.sizes if is_measured else {}
        self.explosion = explosion_in(sizes)
        growths = self.explosion.growths if self.explosion else ()
        self.sizes = {growth.layer: sizes[growth.layer] for growth in growths} | sizes
        """The layers that have a row of gradient sizes. Those that exploded first come first."""
        self._layer_numbers = {path: number for number, path in enumerate(self.sizes, 1)}
        self._in_layer = _by_layer(self._flags, self.sizes)

    def _name(self, prefix: str, rows: Iterable[Leaf | Step | str]) -> None:
        self._anchors |= {row: f"{prefix}-{number}" for number, row in enumerate(rows, 1)}

    def anchor(self, target: Leaf | Step | str | int) -> str:
        """The HTML id of a row, of a tested Function by name, or of a finding by number."""
        return f"finding-{target + 1}" if isinstance(target, int) else self._anchors[target]

    def link(self, target: Leaf | Step | str | int, classes: str, *content: Content) -> Element:
        return tag("a", classes, content, href=f"#{self.anchor(target)}")

    def layer_anchor(self, path: str) -> str:
        return f"layer-{self._layer_numbers[path]}"

    def to_layer(self, path: str, text: str | None = None) -> Element:
        """A link to a layer's gradient sizes."""
        return tag("a", "mono", text or dotted(path), href=f"#{self.layer_anchor(path)}")

    def in_layer(self, path: str) -> set[int]:
        """The findings that name one of a layer's own parameters."""
        return self._in_layer.get(path, set())

    def leaf_of(self, step: Step) -> Leaf:
        """A row that stands for several layers leads to one that is at fault, if any is."""
        return self._leaf_at[(step.faulty or step.places)[0]]

    def steps_of(self, leaf: Leaf, finding: int | None = None) -> list[Step]:
        """The backward steps of a row, faulty ones first.

        With `finding`, only those where it occurred.
        """
        places = [p for p in leaf.places if finding is None or finding in self._flags.get(p, ())]
        steps = dict.fromkeys(self._step_at[place] for place in places if place in self._step_at)
        return sorted(steps, key=lambda step: set(step.faulty).isdisjoint(places))

    def about(self, function: str) -> list[int]:
        return [n for n, each in enumerate(self.findings) if function in each.extent.functions]

    def status(self, verdicts: Counter[str], findings: Collection[int]) -> str:
        """The worst of a row's verdicts and of its findings' severities."""
        present = {*+verdicts, *(self.findings[number].severity.value for number in findings)}
        return next((status for status in MARKS if status in present), "skipped")

    def codes(self, verdicts: Counter[str], findings: Collection[int]) -> Element | None:
        """A link to each of a row's findings. A failure that has none says so."""
        shown = sorted(findings)[:_CODES_SHOWN]
        chips = [self._code(number) for number in shown]
        if rest := len(findings) - len(shown):
            chips.append(tag("small", "", f"+{rest}"))
        if verdicts["failed"] and not findings:
            chips.append(tag("span", "code skipped", "silenced", title=_HIDDEN))
        return tag("span", "codes", chips) if chips else None

    def _code(self, number: int) -> Element:
        finding = self.findings[number]
        link = self.link(number, f"code {finding.severity.value}", finding.code)
        link.set("title", finding.name)
        return link


def _flags(findings: Sequence[Finding], graph: GraphSummary) -> Flags:
    flags: dict[Place | ParameterPlace, set[int]] = defaultdict(set)
    modules = {place[0] for place in graph.places}
    for number, finding in enumerate(findings):
        parameters = [_housed(each, modules) for each in finding.extent.parameters]
        for call in sorted(finding.extent.calls):
            flags[call].add(number)
        for parameter in sorted(parameters):
            flags[parameter].add(number)
    # The nodes of a higher derivative fail through the call that they were derived from.
    places = list(graph.places)
    for module, op, file, line in (places[n] for n, status in graph.verdicts if status == "failed"):
        if found := flags.get((module, op.removesuffix(")").rpartition(" (")[0], file, line)):
            flags[module, op, file, line] |= found
    return dict(flags)


def _by_layer(flags: Flags, layers: Collection[str]) -> dict[str, set[int]]:
    found: dict[str, set[int]] = defaultdict(set)
    for place, findings in flags.items():
        root, dot, inner = place[0].partition(".")
        # A finding does not say to which of two models of one class a parameter belongs.
        if isinstance(place, ParameterPlace) and f"{root} (2){dot}{inner}" not in layers:
            found[place.module] |= findings
    return found


def _housed(parameter: ParameterPlace, modules: Collection[str]) -> ParameterPlace:
    """One that is known by name alone, as across ranks, belongs to the only module that fits."""
    path, dot, name = parameter.name.rpartition(".")
    if parameter.module or not dot:
        return parameter
    fitting = [module for module in modules if module.endswith(f".{path}")]
    return ParameterPlace(fitting[0], name) if len(fitting) == 1 else parameter
