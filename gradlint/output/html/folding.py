"""The module tree, and the folding of numbered layers that are alike."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gradlint.results.graph import GraphSummary

_FEWEST_FOLDED = 3
_RANGES_SHOWN = 4
_DEEPEST = 40
"""Deeper modules share one level: browsers and Python's stack both limit nesting."""
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")


@dataclass(eq=False)
class Branch:
    """A module, or several that are folded into one."""

    name: str
    paths: list[str] = field(default_factory=list)
    """Of the modules that it stands for, where they made calls of their own."""
    copies: int = 1
    ops: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    children: dict[str, Branch] = field(default_factory=dict)

    def verdicts(self) -> Counter[str]:
        below = (child.verdicts() for child in self.children.values())
        return sum((*self.ops.values(), *below), Counter())

    def shape(self, by_verdict: bool) -> object:
        ops = [(op, frozenset(seen if by_verdict else ())) for op, seen in self.ops.items()]
        below = [(name, child.shape(by_verdict)) for name, child in self.children.items()]
        return (frozenset(ops), frozenset(below))

    def absorb(self, twin: Branch) -> None:
        self.paths += twin.paths
        for op, verdicts in twin.ops.items():
            self.ops[op] += verdicts
        for name, child in twin.children.items():
            self.children[name].absorb(child)


def folded_tree(graph: GraphSummary, *, by_verdict: bool) -> Branch:
    """With `by_verdict`, a layer whose verdicts differ from its siblings' stays apart."""
    root, places = Branch(""), list(graph.places)
    # Backward's order reversed is the order in which the layers ran.
    for (number, status), nodes in sorted(graph.verdicts.items(), reverse=True):
        path, op, _, _ = places[number]
        branch = root
        for name in path.split(".", _DEEPEST) if path else ():
            branch = branch.children.setdefault(name, Branch(name))
        branch.paths.append(path)
        branch.ops[op][status] += nodes
    _fold(root, by_verdict)
    return root


def _fold(parent: Branch, by_verdict: bool) -> None:
    groups: dict[object, list[Branch]] = defaultdict(list)
    for name, child in parent.children.items():
        numbered = _NUMBERED.fullmatch(name)
        groups[(numbered[1], child.shape(by_verdict)) if numbered else name].append(child)
    for first, *twins in groups.values():
        if len(twins) + 1 >= _FEWEST_FOLDED:
            first.name = _joint_name([each.name for each in (first, *twins)])
            first.copies += len(twins)
            for twin in twins:
                first.absorb(parent.children.pop(twin.name))
    for child in parent.children.values():
        _fold(child, by_verdict)


def _joint_name(names: Sequence[str]) -> str:
    matches = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    return f"{matches[0][1]}[{_ranges(int(match[2]) for match in matches)}]"


def _ranges(numbers: Iterable[int]) -> str:
    """For example "0-6, 8-11"."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda entry: entry[1] - entry[0])
    spans = [[number for _, number in run] for _, run in runs]
    parts = [f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans]
    return ", ".join([*parts[:2], "…", parts[-1]] if len(parts) > _RANGES_SHOWN else parts)
