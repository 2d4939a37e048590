"""The state of one run through a Function."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import libcst as cst

from gradlint.static.derive.evaluate import Point
from gradlint.static.derive.tensor import OutOfReach, Tensor
from gradlint.static.events import Escape, Event, NoneUse, Phase, SavedTupleUse, Write
from gradlint.static.interpreter.decisions import Decisions
from gradlint.static.paths import Path
from gradlint.static.source.module import SyntaxSite
from gradlint.static.terms import NO_SOURCES, Term, TermTable, Unfollowed, subterms
from gradlint.static.values import Closure, Context, Frame, Items, Value

MAX_STEPS = 8000
MAX_ITEMS = 512
"""In one tuple or list, nested ones included."""


class Unfollowable(Exception):
    """The code does something that the interpreter does not model."""


class Raised(Exception):
    """The code raises on this path."""


class Machine:
    def __init__(self, terms: TermTable, decisions: Decisions) -> None:
        self.terms, self.decisions = terms, decisions
        self.path = Path(decisions=decisions.made)
        self.ctx = Context(terms.make("opaque", data="ctx"))
        self.phase = Phase.FORWARD
        self.frames: list[Frame] = []
        # The calls that led from the Function's method to the current frame.
        self.calls: list[SyntaxSite] = []
        self.guards: tuple[Term, ...] = ()
        # What was stored on objects other than ctx, by owner and name.
        self.stored: dict[tuple[Term, str], Value] = {}
        # The incoming gradients of outputs that are known to be tensors.
        self.materialised: set[Value] = set()
        # Whether `jvp` is followed in the place of backward, and gets what was saved for it.
        self.is_forward_mode = False
        self.has_star_inputs = False
        # The variables of loops over a `range`, which index a view and never a copy.
        self.counters: set[Value] = set()
        # The operands of sums and products. A term cannot tell a tensor from its recomputation.
        self.made_from: dict[Value, tuple[Value, ...]] = {}
        # The tensors that each `data_ptr()` points into.
        self.addresses: dict[Term, list[Value]] = {}
        # A shape was changed in place, so how a view was made no longer says where it lies.
        self.reshaped = False
        # Example inputs, on a run that writes out loops: see `sizes`.
        self.sample: Point | None = None
        # The values in each dictionary that was written out with strings for keys.
        self.contents: dict[Value, list[Value]] = {}
        # The detached copies on which backward has set `requires_grad`.
        self.leaves: list[Term] = []
        self.consulted: list[Term] = []
        self.steps = 0
        # Enclosing loops that run an unknown number of times, and `try` blocks with handlers.
        self.loops = self.handlers = 0
        self.keeps_undefined = self.escaped = False

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    def step(self) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise Unfollowable

    def site(self, node: cst.CSTNode) -> SyntaxSite:
        return self.calls[0] if self.calls else SyntaxSite(self.frame.span, node)

    def record(self, event: Event, node: cst.CSTNode) -> None:
        event.phase, event.guards = self.phase, self.guards
        event.site, event.origin = self.site(node), SyntaxSite(self.frame.span, node)
        self.path.events.append(event)

    def fault(self, event: Event, node: cst.CSTNode) -> None:
        """Record what would raise, unless a handler or an earlier iteration may prevent it."""
        if not self.loops and not self.handlers:
            self.record(event, node)

    def decide(self, term: Term, assume: bool | None = None) -> bool:
        if self.sample is None:
            return self.decisions.decide(term, len(self.calls), assume)
        if term.op in ("not", "truth"):
            is_negated = term.op == "not"
            return (
                self.decide(term.args[0], assume if assume is None else assume != is_negated)
                != is_negated
            )
        if isinstance(settled := self.settled(term), int | float):
            return bool(settled)
        outcome = self.decisions.decide(term, len(self.calls), assume)
        if self.decisions.free:
            raise OutOfReach("a condition inside a loop")
        return outcome

    def example(self, term: Term) -> Any:
        """The term's value at the sample; None if there is no sample, or it is out of reach."""
        if self.sample is None:
            return None
        self.consulted.append(term)
        try:
            return self.sample(term)
        except OutOfReach:
            return None

    def settled(self, term: Term) -> Any:
        """As `example`, but None too if the value depends on the elements of a tensor."""
        known = self.sample.values if self.sample else {}
        is_of_elements = any(type(known.get(leaf)) is Tensor for leaf in term.sources)
        return None if is_of_elements else self.example(term)

    def const(self, data: Any) -> Value:
        return Value(self.terms.make("const", (), data))

    def term_of(self, value: Value) -> Term:
        if isinstance(value, Items) and value.items is not None:
            self.step()
            return self.terms.make("tuple", tuple(map(self.term_of, value.items)))
        return value.term

    def apply(self, op: str, args: Iterable[Value], data: Any = None) -> Term:
        terms = [arg.term if type(arg) is Value else self.term_of(arg) for arg in args]
        return self.terms.make(op, tuple(terms), data)

    def unknown(self, label: Any, parts: Iterable[Value] = ()) -> Value:
        """A value that is made from `parts` in some way that is not followed."""
        return Value(self.apply("opaque", parts, label))

    def sequence(self, items: list[Value], is_list: bool = False) -> Items:
        if sum(len(item.leaves()) or 1 for item in items) > MAX_ITEMS:
            raise Unfollowable
        return Items(self.apply("tuple", items), items, is_list)

    def open_sequence(self, label: Any, parts: Iterable[Value], is_list: bool = False) -> Items:
        return Items(self.apply("opaque", parts, label), None, is_list)

    def use(self, value: Value, node: cst.CSTNode) -> None:
        """The value is computed with, which fails if it is None."""
        born = value.born
        if self.phase is Phase.BACKWARD:
            self.path.operands.add(value)
        if (born.op == "const" and born.data is None) or (
            born.op == "input" and self.decisions.is_none(born)
        ):
            self.fault(NoneUse(value, is_certain=True), node)
        elif born.op == "grad" and self.keeps_undefined and not self.handlers:
            is_none = self.decisions.is_none(born)
            if is_none is not False:
                self.record(NoneUse(value, is_certain=bool(is_none)), node)

    def use_as_tensor(self, value: Value, node: cst.CSTNode) -> None:
        if isinstance(value, Items) and value.is_saved:
            self.fault(SavedTupleUse(), node)

    def note_operands(self, values: Iterable[Value]) -> None:
        if self.phase is Phase.BACKWARD:
            self.path.operands.update(values)

    def write(self, target: Value, content: Term, how: str, node: cst.CSTNode) -> None:
        """Overwrite a tensor in place. Views of the same tensor follow; what other aliases hold is
        unknown from here on."""
        if self.loops:
            content = self.terms.make("opaque", (content,), node)
        self.record(Write(target, how, content), node)
        make, (root, view) = self.terms.make, self._viewed(target)
        whole = content if target is root else make("write_view", (root.term, view, content))
        for alias in (target.base, *target.base.aliases):
            if alias is target:
                continue
            owner, part = self._viewed(alias)
            if owner is root and not self.reshaped:
                new = whole if alias is root else make("read_view", (whole, part))
                alias.term = make("overwritten", (alias.term, new))
            else:
                alias.term = make("touched", (alias.term, content))
        if content.op in ("add", "sub", "mul", "div") and content.args[0] is target.term:
            # An operation in place cannot broadcast its target to a larger shape.
            content = make("same", (content, make("shape", (target.term.plain,))))
        target.term = content

    def _viewed(self, value: Value) -> tuple[Value, Term]:
        """The tensor that the value is a view of, and the same view of that tensor's offsets."""
        if value.parent is None:
            return value, self.terms.make("numbered", (value.born.plain,))
        root, view = self._viewed(value.parent)
        return root, self.terms.make(value.born.op, (view, *value.born.args[1:]), value.born.data)

    def release(
        self, values: Iterable[Value], node: cst.CSTNode, to: Unfollowed | None = None
    ) -> None:
        """Hand values to unknown code, which may write any of them into any other."""
        pending, exposed = list(values), {}
        self.note_operands(leaf for value in pending for leaf in value.leaves())
        if self.addresses:
            terms = subterms(map(self.term_of, pending))
            pending += [tensor for term in terms for tensor in self.addresses.get(term, ())]
        while pending:
            value = pending.pop()
            if value not in exposed and value.term.op != "const":
                if type(value) is Value and not value.base.aliases and value not in self.contents:
                    exposed[value] = value.term
                else:
                    exposed[value] = self.term_of(value)
                    pending += self._reachable_from(value, node)
        sources = NO_SOURCES.union(*[term.sources for term in exposed.values()])
        self.path.hands_over_gradient |= any(source.op == "grad" for source in sources)
        mixed = self.terms.make("opaque", tuple(sorted(sources, key=id)), to or "mixed")
        for value, term in exposed.items():
            if isinstance(value, Items):
                if value.is_list:
                    value.term, value.items = self.terms.make("opaque", (term, mixed), node), None
                    value.surplus = None
            elif type(value) is Value and not _covers(term, mixed):
                value.term = self.terms.make("touched", (term, mixed))

    def _reachable_from(self, value: Value, node: cst.CSTNode) -> Iterable[Value]:
        if isinstance(value, Context):
            self.escape(node)
            return value.attributes.values()
        if isinstance(value, Closure):
            return value.frame.names.values()
        if isinstance(value, Items):
            return value.items or ()
        if value in self.contents:
            self.stored = {k: v for k, v in self.stored.items() if k[0] is not value.born.plain}
            return self.contents[value]
        return (value.base, *value.base.aliases) if value.base.aliases else ()

    def escape(self, node: cst.CSTNode) -> None:
        if not self.escaped:
            self.record(Escape(), node)
        self.escaped, self.ctx.saved = True, None


def _covers(term: Term, mixed: Term) -> bool:
    """Whether the term is already as unknown as handing it over again would make it."""
    if term.op != "touched" or not mixed.sources <= term.sources:
        return False
    return isinstance(term.args[1].data, Unfollowed) or not isinstance(mixed.data, Unfollowed)
