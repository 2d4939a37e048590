"""The model of one Function, which is all that a rule sees."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from gradlint.findings import Severity
from gradlint.static.events import Escape, Event, Mark, Phase
from gradlint.static.values import Items, Value

if TYPE_CHECKING:
    import libcst as cst

    from gradlint.intent import Intent
    from gradlint.static.derive.verdict import Verdict
    from gradlint.static.source.discover import FunctionDefinition
    from gradlint.static.source.module import Site
    from gradlint.static.terms import Term

E = TypeVar("E", bound=Event)


@dataclass(frozen=True)
class Input:
    name: str
    site: Site
    has_default: bool
    annotation: str


@dataclass
class Result:
    """What forward or backward returned."""

    value: Value
    term: Term
    site: Site | None
    """The returned expression; None if the method ran off its end."""
    slots: list[Value] | None
    """One value to an output or gradient; None if their number is unknown."""
    terms: list[Term]
    """What the slots held at the return, before any later write."""

    def site_of(self, slot: int) -> Site:
        """The slot's own expression in a literal tuple, else the whole returned expression."""
        assert self.site is not None
        elements = getattr(self.site.node, "elements", ())
        if self.slots and len(elements) == len(self.slots):
            return self.site._replace(node=elements[slot].value)
        return self.site


@dataclass(eq=False)
class Path:
    """One run through forward, `setup_context` and backward."""

    inputs: list[Value] = field(default_factory=list)
    incoming: list[Value] = field(default_factory=list)
    """The gradients that backward receives."""
    has_star_incoming: bool = False
    """The last of `incoming` stands for each item of a `*grads` of unknown length."""
    outputs: Result | None = None
    gradients: Result | None = None
    """None if the path raised, or could not be followed to its end."""
    events: list[Event] = field(default_factory=list)
    decisions: dict[Term, bool] = field(default_factory=dict)
    is_plausible: bool = True
    """It branched only on what a caller is free to choose, so some call takes it."""
    reached: set[cst.CSTNode] = field(default_factory=set)
    operands: set[Value] = field(default_factory=set)
    """The values that backward computes with, or hands to unknown code."""
    products: dict[Term, Site] = field(default_factory=dict)
    """Where each product and quotient was computed."""

    def all(self, kind: type[E], *phases: Phase) -> list[E]:
        found = [event for event in self.events if isinstance(event, kind)]
        return [event for event in found if not phases or event.phase in phases]

    @property
    def ctx_escapes(self) -> bool:
        return bool(self.all(Escape))

    def is_marked(self, method: str, value: Value) -> bool:
        """Whether `mark_dirty` or `mark_non_differentiable` may have been given the value."""
        marks = [mark.values for mark in self.all(Mark) if mark.method == method]
        return any(values is None or value in values for values in marks)

    def gradient(self, slot: int) -> Value | None:
        """What backward returns for an input, unless that is None or unknown."""
        slots = self.gradients.slots if self.gradients else None
        value = slots[slot] if slots and slot < len(slots) else None
        return None if value is None or value.is_none or isinstance(value, Items) else value

    def is_none(self, value: Value) -> bool | None:
        """What the path's conditions say about the value being None."""
        for condition, holds in self.decisions.items():
            if condition.op == "is_none" and condition.args[0] is value.born.plain:
                return holds
        return None


@dataclass
class FunctionModel:
    definition: FunctionDefinition
    intent: Intent
    inputs: list[Input] = field(default_factory=list)
    has_star_inputs: bool = False
    paths: list[Path] = field(default_factory=list)
    is_exhaustive: bool = True
    """False if there were more branches than the exploration tries."""

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def finished_paths(self) -> list[Path]:
        return [path for path in self.paths if path.gradients]

    @functools.cached_property
    def verdicts(self) -> list[Verdict]:
        """For each input whose gradient is within reach: how it compares with the derivative."""
        from gradlint.static.derive.verdict import judge

        return judge(self)

    def faults(self, on_path: Callable[[Path], Iterable[E]]) -> Iterator[tuple[E, Path, Severity]]:
        """Each faulty event once: an error if every path that gets there has it, a warning if a
        plausible path has it, and otherwise not at all."""
        hits: dict[cst.CSTNode, dict[Path, E]] = {}
        for path in self.paths:
            for event in on_path(path):
                hits.setdefault(event.site.node, {}).setdefault(path, event)
        for node, events in hits.items():
            reaching = [path for path in self.paths if node in path.reached]
            well_sampled = self.is_exhaustive or len(reaching) > len(self.paths) // 2
            plausible = [path for path in events if path.is_plausible]
            path = (plausible or list(events))[0]
            if well_sampled and all(each in events for each in reaching):
                yield events[path], path, Severity.ERROR
            elif plausible:
                yield events[path], path, Severity.WARNING
