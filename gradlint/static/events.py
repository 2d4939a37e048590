"""What the interpreter records along a path."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradlint.core.findings import Related

if TYPE_CHECKING:
    from gradlint.static.source.module import SyntaxSite
    from gradlint.static.terms import Term
    from gradlint.static.values import Value


class Phase(enum.Enum):
    FORWARD = "forward"
    SETUP = "setup_context"
    BACKWARD = "backward"


class Event:
    phase: Phase
    site: SyntaxSite
    """In the Function's own method: for a helper's doing, the call of the helper."""
    origin: SyntaxSite
    """Where it happens, which may be inside a helper."""
    guards: tuple[Term, ...]
    """The conditions of the enclosing `if`s that hold, such as a "needs_grad" term."""


@dataclass
class Save(Event):
    values: list[Value] | None
    names: list[str | None]
    """What the code calls each saved value."""


@dataclass
class Unpack(Event):
    """`ctx.saved_tensors` is unpacked or indexed."""

    saved: int
    needed: int
    is_exact: bool
    """False if more than `needed` would do too: an index, or a starred target."""
    names: list[str | None]

    @property
    def fits(self) -> bool:
        return self.saved == self.needed if self.is_exact else self.saved >= self.needed


@dataclass
class SavedTupleUse(Event):
    """`ctx.saved_tensors` itself is treated as a tensor."""


@dataclass
class AttributeSet(Event):
    owner: Value
    name: str
    value: Value


@dataclass
class AttributeRead(Event):
    """A read from ctx, or of what this path stored on another object."""

    owner: Value
    name: str
    value: Value | None
    """None if nothing was stored."""
    is_called: bool = False


@dataclass
class Write(Event):
    target: Value
    how: str
    """The method, operator, collective or `out=`."""
    content: Term
    """What the target holds afterwards."""

    @property
    def described(self) -> str:
        return self.how if " " in self.how else f"`{self.how}`"

    @property
    def in_helper(self) -> list[Related]:
        return [] if self.origin == self.site else [Related(self.origin.location, "written here")]


@dataclass
class Operation(Event):
    """A tensor operation whose operand matters to a rule, such as `view`."""

    name: str
    operand: Value
    arguments: list[Value]


@dataclass
class Differentiation(Event):
    """A nested backward pass, by `autograd.grad` or `backward`."""

    roots: list[Value]
    """Tensors that it is sure to pass through."""


@dataclass
class NeedsGrad(Event):
    """An item of `ctx.needs_input_grad` is read."""

    index: int


@dataclass
class Mark(Event):
    method: str
    """`mark_dirty` or `mark_non_differentiable`."""
    values: list[Value] | None


@dataclass
class KeepUndefined(Event):
    """`ctx.set_materialize_grads(False)`."""


@dataclass
class UnboundName(Event):
    name: str


@dataclass
class NoneUse(Event):
    """A value that is None, or an incoming gradient that nothing has tested, is computed with."""

    value: Value
    is_certain: bool


@dataclass
class Escape(Event):
    """ctx reaches code that is not followed."""
