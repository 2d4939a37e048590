"""The module tree, and the folding of numbered layers that are alike."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gradlint.core.extent import ParameterPlace, Place
from gradlint.results.graph import GraphSummary

_FEWEST_FOLDED = 3
_DEEPEST = 40
"""Deeper modules share one level: browsers and Python's stack both limit nesting."""
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")

Path = tuple[str, ...]
Flags = Mapping[Place | ParameterPlace, set[int]]
"""The numbers of the findings that occurred at each place."""


@dataclass(eq=False)
class Leaf:
    """All the calls of one op in a module, or one of its parameters."""

    name: str
    is_parameter: bool
    places: list[Place | ParameterPlace] = field(default_factory=list)
    verdicts: Counter[str] = field(default_factory=Counter)
    findings: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Branch:
    """A module, or several that are folded into one."""

    name: str
    copies: int = 1
    leaves: dict[tuple[str, bool], Leaf] = field(default_factory=dict)
    children: dict[str, Branch] = field(default_factory=dict)

    def walk(self, above: Sequence[Branch] = ()) -> Iterator[tuple[Sequence[Branch], Leaf]]:
        """Every leaf, with the branches that lead to it from this one."""
        for child in self.children.values():
            yield from child.walk((*above, child))
        for leaf in self.leaves.values():
            yield above, leaf

    def leaf_at(self, place: Place | ParameterPlace) -> Leaf:
        branch, key = self, (place[1], isinstance(place, ParameterPlace))
        for name in place[0].split(".", _DEEPEST) if place[0] else ():
            branch = branch.children.setdefault(name, Branch(name))
        leaf = branch.leaves.setdefault(key, Leaf(*key))
        if place not in leaf.places[-1:]:
            leaf.places.append(place)
        return leaf

    def shape(self, by_verdict: bool) -> object:
        leaves = [
            (key, frozenset([*leaf.verdicts, *leaf.findings] if by_verdict else ()))
            for key, leaf in self.leaves.items()
        ]
        below = [(name, child.shape(by_verdict)) for name, child in self.children.items()]
        return (frozenset(leaves), frozenset(below))

    def absorb(self, twin: Branch) -> None:
        for key, leaf in twin.leaves.items():
            self.leaves[key].places += leaf.places
            self.leaves[key].verdicts += leaf.verdicts
        for name, child in twin.children.items():
            self.children[name].absorb(child)


def folded_tree(graph: GraphSummary, flags: Flags | None = None) -> Branch:
    """With `flags`, a layer whose verdicts or findings differ from its siblings' stays apart."""
    root, places = Branch(""), list(graph.places)
    # Backward's order reversed is the order in which the layers ran.
    for (number, status), nodes in sorted(graph.verdicts.items(), reverse=True):
        root.leaf_at(places[number]).verdicts[status] += nodes
    for place, findings in (flags or {}).items():
        root.leaf_at(place).findings |= findings
    _fold(root, by_verdict=flags is not None)
    return root


def path_of(branches: Sequence[Branch]) -> Path:
    return tuple(branch.name for branch in branches)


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
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
