"""Symbolic terms: what a value is, written in the Function's inputs and incoming gradients."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

NO_SOURCES: frozenset[Term] = frozenset()
_PLAIN = operator.attrgetter("plain")

# These read only the shape or type of their first argument, never its elements.
METADATA_OPS = frozenset(
    {"shape", "size", "dim", "numel", "len", "metadata", "needs_grad", "numbered"}
    | {f"{fill}_like" for fill in ("zeros", "ones", "empty", "full", "rand", "randn")}
    | {f"new_{fill}" for fill in ("zeros", "ones", "empty", "full", "tensor")}
)


class Unfollowed(NamedTuple):
    """The `data` of an "opaque" term that a call of unknown code has made, or may have written."""

    callee: str


class Term:
    """Made by a `TermTable`, so terms of the same structure are the same object.

    `op` is a torch operation's name, or one of: "const", "input" and "grad" (leaves, with the
    value or the index in `data`); "opaque" (not followed); "touched" (its argument, unless
    unknown code has overwritten it); "overwritten" (its second argument, which a write through
    a view has made of its first); "keyword" (a named argument, with the name in `data`).
    """

    __slots__ = ("args", "data", "op", "plain", "sources")

    def __init__(self, op: str, args: tuple[Term, ...], data: Any) -> None:
        self.op, self.args, self.data = op, args, data
        # The inputs and incoming gradients whose elements may reach this term.
        self.sources = NO_SOURCES
        # The same term, had unknown code written nothing: conditions are compared by this.
        self.plain = self
        if op in ("input", "grad"):
            self.sources = frozenset((self,))
        for arg in args[1:] if op in METADATA_OPS else args:
            if not self.sources:
                self.sources = arg.sources
            elif not arg.sources <= self.sources:
                self.sources |= arg.sources

    def depends_on(self, op: str) -> set[Any]:
        """The indices of the "input" or "grad" leaves among the sources."""
        return {source.data for source in self.sources if source.op == op}


class TermTable:
    def __init__(self) -> None:
        self._terms: dict[tuple[Any, ...], Term] = {}

    def make(self, op: str, args: tuple[Term, ...] = (), data: Any = None) -> Term:
        key = (op, args, data, type(data))
        term = self._terms.get(key)
        if term is None:
            term = self._terms[key] = Term(op, args, data)
            if op in ("touched", "overwritten"):
                term.plain = args[0].plain
            elif args and (plain := tuple(map(_PLAIN, args))) != args:
                term.plain = self.make(op, plain, data)
        return term


def subterms(roots: Iterable[Term]) -> Iterator[Term]:
    """Each term at or below the roots, once."""
    pending, seen = list(roots), set()
    while pending:
        term = pending.pop()
        if term not in seen:
            seen.add(term)
            yield term
            pending += term.args
