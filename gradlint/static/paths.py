"""What following a Function has shown, before anything is derived from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from gradlint.static.events import AttributeSet, Escape, Event, Mark, Phase, Save, Write
from gradlint.static.source.facts import number_in
from gradlint.static.terms import subterms
from gradlint.static.values import Context, Items, Sharing, Value

if TYPE_CHECKING:
    from gradlint.config.intent import Intent
    from gradlint.static.source.discover import FunctionDefinition
    from gradlint.static.source.module import SyntaxSite
    from gradlint.static.terms import Term

E = TypeVar("E", bound=Event)


@dataclass(frozen=True)
class ForwardParameter:
    name: str
    site: SyntaxSite
    has_default: bool
    default_number: float | None
    annotation: str


@dataclass
class Returned:
    """What forward or backward returned."""

    value: Value
    term: Term
    site: SyntaxSite | None
    """The returned expression; None if the method ran off its end."""
    slots: list[Value] | None
    """One value to an output or gradient; None if their number is unknown."""
    terms: list[Term]
    """What the slots held at the return, before any later write."""

    def site_of(self, slot: int) -> SyntaxSite:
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
    outputs: Returned | None = None
    gradients: Returned | None = None
    """None if the path raised, or could not be followed to its end."""
    events: list[Event] = field(default_factory=list)
    decisions: dict[Term, bool] = field(default_factory=dict)
    is_plausible: bool = True
    """The path branched only on what a caller is free to choose, so some call takes it."""
    mode_option: str | None = None
    """The option, such as `training`, whose name alone keeps the path from being plausible."""
    reached: set[int] = field(default_factory=set)
    """The `id` of each node that it ran, which is cheaper than libcst's hash."""
    operands: set[Value] = field(default_factory=set)
    """The values that backward computes with, or hands to unknown code."""
    products: dict[Term, SyntaxSite] = field(default_factory=dict)
    """Where each product and quotient was computed."""
    conversions: dict[Value, tuple[str, Value]] = field(default_factory=dict)
    """For each result of a cast or a move: its name, such as "cpu", and what it was made of."""
    arrays: set[Value] = field(default_factory=set)
    """The values that are NumPy arrays."""
    ranks: dict[Term, int] = field(default_factory=dict)
    """The number of dimensions of each tensor whose shape is unpacked."""
    selections: dict[Value, list[Term]] = field(default_factory=dict)
    """The lists that a comprehension has filtered, each with the conditions that it tested."""
    iterates: bool = False
    """A loop runs as often as an option or a large constant says, as a solver's does."""
    hands_over_gradient: bool = False
    """An incoming gradient reaches unknown code, which may leave results anywhere."""

    def all(self, kind: type[E], *phases: Phase) -> list[E]:
        found = [event for event in self.events if isinstance(event, kind)]
        return [event for event in found if event.phase in phases] if phases else found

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

    def needs_grad(self, slot: int) -> bool | None:
        """What the path's conditions say about the input requiring a gradient."""
        return self._decided("needs_grad", self.inputs[slot])

    def writes(self, *phases: Phase) -> list[Write]:
        """The writes that reach the memory of their target's base, for some strides and types."""
        writes = [w for w in self.all(Write, *phases) if w.target.sharing is not Sharing.UNKNOWN]
        # Code that compares addresses or asks about strides has made sure of its copy.
        asked = {term.data for term in subterms(self.decisions)} if writes else set()
        if asked.isdisjoint(("Is", "data_ptr", "is_contiguous")):
            return writes
        return [write for write in writes if write.target.sharing is not Sharing.MAYBE]

    def kept(self) -> list[Value]:
        """What forward hands to backward, saved or as an attribute of ctx."""
        stores = self.all(AttributeSet, Phase.FORWARD, Phase.SETUP)
        on_ctx = [store.value for store in stores if isinstance(store.owner, Context)]
        return [*self.saved, *(leaf for value in on_ctx for leaf in value.leaves())]

    @property
    def saved(self) -> list[Value]:
        return [value for save in self.all(Save)[-1:] for value in save.values or ()]

    @property
    def output_values(self) -> list[Value]:
        return (self.outputs.slots or [self.outputs.value]) if self.outputs else []

    def is_none(self, value: Value) -> bool | None:
        """What the path's conditions say about the value being None."""
        return self._decided("is_none", value)

    def _decided(self, op: str, value: Value) -> bool | None:
        for condition, holds in self.decisions.items():
            if condition.op == op and condition.args == (value.born.plain,):
                return holds
        return None


@dataclass
class FunctionPaths:
    definition: FunctionDefinition
    intent: Intent
    inputs: list[ForwardParameter] = field(default_factory=list)
    has_star_inputs: bool = False
    paths: list[Path] = field(default_factory=list)
    is_exhaustive: bool = True
    """False if there were more branches than the exploration tries."""
    is_forward_mode: bool = False
    rerun: Callable[[Path, dict[Term, Any]], Path] | None = None
    """Follows one of the paths again, with the sizes of these example inputs."""

    @property
    def finished_paths(self) -> list[Path]:
        return [path for path in self.paths if path.gradients]

    def numbers_given(self, slot: int) -> list[float]:
        """The literals that an input has as its default, or gets from the calls in the file."""
        declared = self.inputs[slot]
        passed = [call.argument(slot, declared.name) for call in self.definition.call_sites]
        numbers = [declared.default_number, *map(number_in, passed)]
        return [number for number in numbers if number is not None]

    def gets_gradient(self, slot: int) -> bool:
        """Whether backward returns something other than None for the input, on some path."""
        return any(path.gradient(slot) for path in self.paths)
