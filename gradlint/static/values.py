"""The values that the interpreter passes around. Each stands for one Python object."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gradlint.static.terms import Term

if TYPE_CHECKING:
    import libcst as cst

    from gradlint.static.source.module import Span, SyntaxSite
    from gradlint.static.source.project import Target
    from gradlint.static.source.scope import Scope


class Sharing(enum.IntEnum):
    """How a value is related to the one that owns its memory."""

    SAME = 0
    VIEW = 1
    MAYBE = 2
    """A view or a copy, by the strides or type: `contiguous`, `to`, `reshape`."""
    UNKNOWN = 3
    """Probably a copy, as when the index is not known."""


class Value:
    __slots__ = ("aliases", "base", "born", "is_tensor", "parent", "sharing", "surplus", "term")

    def __init__(self, term: Term, is_tensor: bool = False) -> None:
        # `term` follows in-place writes; `born` stays what the value was made as.
        self.term = self.born = term
        # True only on evidence; False means unknown.
        self.is_tensor = is_tensor
        self.base = self
        self.sharing = Sharing.SAME
        # What this is a view of, if it is sure to be one.
        self.parent: Value | None = None
        self.aliases: tuple[Value, ...] = ()
        # By how much a count, or a sequence's length, exceeds the number of forward's `*inputs`.
        self.surplus: int | None = None

    def share_memory_of(self, other: Value, sharing: Sharing) -> Value:
        self.base, self.sharing = other.base, max(sharing, other.sharing)
        self.parent = other if sharing is Sharing.VIEW else None
        self.base.aliases += (self,)
        return self

    @property
    def is_const(self) -> bool:
        return self.term.op == "const"

    @property
    def is_none(self) -> bool:
        return self.term.op == "const" and self.term.data is None

    @property
    def is_surely_tensor(self) -> bool:
        """Saving a value marks it as a tensor, but None can be saved too."""
        return self.is_tensor and self.born.op not in ("input", "opaque", "attribute", "index")

    @property
    def is_view(self) -> bool:
        """A view in autograd's sense, which `detach` and NumPy's arrays are not."""
        untracked = self.born.op in ("same", "numpy", "from_numpy", "opaque")
        return self.sharing is Sharing.VIEW and self.base.is_tensor and not untracked

    @property
    def input_index(self) -> int | None:
        """The input whose memory this value is, or may be, in."""
        return self.base.born.data if self.base.born.op == "input" else None

    def leaves(self) -> list[Value]:
        return [self]


class Items(Value):
    """A tuple or list. `items` is None when the length is unknown."""

    __slots__ = ("element", "is_list", "is_saved", "items")

    def __init__(self, term: Term, items: list[Value] | None, is_list: bool = False) -> None:
        super().__init__(term)
        self.items, self.is_list = items, is_list
        # Stands for each item of a sequence of unknown length.
        self.element: Value | None = None
        # This is `ctx.saved_tensors`.
        self.is_saved = False

    def leaves(self) -> list[Value]:
        inner = self.items or ([self.element] if self.element else [])
        return [leaf for item in inner for leaf in item.leaves()]


class Context(Value):
    __slots__ = ("attributes", "saved", "saved_surplus")

    def __init__(self, term: Term) -> None:
        super().__init__(term)
        self.attributes: dict[str, Value] = {}
        self.saved: list[Value] | None = []
        self.saved_surplus: int | None = None


class Named(Value):
    """A module, class or function that a name resolves to."""

    __slots__ = ("owner", "target")

    def __init__(self, term: Term, target: Target, owner: Named | None = None) -> None:
        super().__init__(term)
        # `owner` is the class that a method was reached through.
        self.target, self.owner = target, owner


@dataclass
class Frame:
    span: Span
    scope: Scope
    """Where names that are not local are looked up."""
    names: dict[str, Value] = field(default_factory=dict)
    enclosing: Frame | None = None
    global_names: set[str] = field(default_factory=set)
    method: Scope | None = None
    """The frame's own scope, if it is one of the Function's methods."""
    returned: Value | None = None
    returned_at: cst.CSTNode | None = None


class Closure(Value):
    """A `def` or `lambda` inside the code being followed."""

    __slots__ = ("frame", "site")

    def __init__(self, term: Term, site: SyntaxSite, frame: Frame) -> None:
        super().__init__(term)
        self.site, self.frame = site, frame


def items_of(value: Value) -> list[Value] | None:
    return value.items if isinstance(value, Items) else None
