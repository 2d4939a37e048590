"""Reduces the backward graph to a list of steps that is short enough to read."""

from __future__ import annotations

import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradlint.core.extent import Place
from gradlint.output.html.folding import Branch, Flags, Path, folded_tree, path_of
from gradlint.results.graph import GraphSummary

MAX_STEPS = 120
_FEW_STEPS = 30
_LONGEST_CHAIN = 4


@dataclass(eq=False)
class Step:
    module: Path
    op: str
    source: tuple[str, int] | None
    """The file's name, and the line."""
    layers: tuple[Path, int] | None = None
    """The outermost folded module around it, and how many layers that stands for."""
    places: list[Place] = field(default_factory=list)
    verdicts: Counter[str] = field(default_factory=Counter)
    faulty: list[Place] = field(default_factory=list)
    """The places that failed, or have a finding."""
    findings: set[int] = field(default_factory=set)
    size: int = 1
    """How many steps were joined to make it."""


def steps_of(graph: GraphSummary, flags: Flags) -> list[Step]:
    """In the order of backward."""
    steps = _folded_steps(graph, flags)
    if len(steps) > _FEW_STEPS:
        steps = [_joined(chain, is_chain=True) for chain in _chains(steps, graph)]
    # From the innermost modules outwards, each becomes a single step, until the graph fits.
    for depth in range(max((len(step.module) for step in steps), default=0), 1, -1):
        if len(steps) > MAX_STEPS:
            steps = _joined_within(steps, depth)
    if len(steps) > MAX_STEPS:
        steps = _joined_in_runs(steps, math.ceil(len(steps) / MAX_STEPS))
    return steps


def _folded_steps(graph: GraphSummary, flags: Flags) -> list[Step]:
    branches_to = {p: above for above, leaf in folded_tree(graph).walk() for p in leaf.places}
    places = list(graph.places)
    steps: dict[object, Step] = {}
    for (number, status), nodes in sorted(graph.verdicts.items()):
        _, op, file, line = place = places[number]
        module, layers = path_of(branches_to[place]), _layers(branches_to[place])
        source = (os.path.basename(file), line) if file else None
        step = steps.setdefault((module, op, file, line), Step(module, _short(op), source, layers))
        step.places.append(place)
        step.verdicts[status] += nodes
        step.findings |= flags.get(place, set())
        if status == "failed" or place in flags:
            step.faulty.append(place)
    return list(steps.values())


def _short(op: str) -> str:
    return op.removeprefix("torch.").removeprefix("nn.functional.").removeprefix("Tensor.")


def _layers(branches: Sequence[Branch]) -> tuple[Path, int] | None:
    for depth, branch in enumerate(branches, 1):
        if branch.copies > 1:
            return path_of(branches[:depth]), branch.copies
    return None


def _chains(steps: list[Step], graph: GraphSummary) -> list[list[Step]]:
    """Runs of verified steps in one module that feed only each other: joining hides no edge."""
    step_at = {graph.places[place]: step for step in steps for place in step.places}
    receivers: dict[Step | None, set[Step | None]] = defaultdict(set)
    senders: dict[Step | None, set[Step | None]] = defaultdict(set)
    for sender, receiver in ((step_at.get(a), step_at.get(b)) for a, b in graph.edges):
        if sender is not receiver:
            receivers[sender].add(receiver)
            senders[receiver].add(sender)
    chains = [steps[:1]]
    for last, step in itertools.pairwise(steps):
        is_link = receivers[last] == {step} and senders[step] == {last}
        is_alike = last.module == step.module and {*last.verdicts, *step.verdicts} == {"verified"}
        is_alike &= not (last.faulty or step.faulty)
        if is_link and is_alike and len(chains[-1]) < _LONGEST_CHAIN:
            chains[-1].append(step)
        else:
            chains.append([step])
    return chains


def _joined_within(steps: list[Step], depth: int) -> list[Step]:
    def key(step: Step) -> object:
        stands_alone = step.faulty or len(step.module) < depth
        return step if stands_alone else step.module[:depth]

    return [_joined(list(run)) for _, run in itertools.groupby(steps, key)]


def _joined_in_runs(steps: list[Step], length: int) -> list[Step]:
    """Failures keep their own rows, unless they would fill the page."""
    failures_fit = sum(bool(step.faulty) for step in steps) <= MAX_STEPS // 2

    def key(entry: tuple[int, Step]) -> object:
        position, step = entry
        return step if failures_fit and step.faulty else position // length

    runs = itertools.groupby(enumerate(steps), key)
    return [_joined([step for _, step in run]) for _, run in runs]


def _joined(steps: list[Step], *, is_chain: bool = False) -> Step:
    if len(steps) == 1:
        return steps[0]
    size = sum(step.size for step in steps)
    levels = zip(*(step.module for step in steps), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return Step(
        tuple(names[0] for names in shared),
        " → ".join(step.op for step in steps) if is_chain else f"{size} ops",
        steps[0].source if is_chain else None,
        steps[0].layers if len({step.layers for step in steps}) == 1 else None,
        [place for step in steps for place in step.places],
        sum((step.verdicts for step in steps), Counter()),
        [place for step in steps for place in step.faulty],
        {number for step in steps for number in step.findings},
        size,
    )
