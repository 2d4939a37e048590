"""What the kernel rules see: each call of a kernel, and where its arguments come from."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gradlint.core.findings import Location, Related
from gradlint.static.events import Phase
from gradlint.static.kernels.body import KernelBody
from gradlint.static.source.scope import Scope
from gradlint.static.terms import Term


class Place(NamedTuple):
    scope: Scope
    node: ast.expr | ast.stmt

    @property
    def location(self) -> Location:
        module, node = self.scope.module, self.node
        last = node.end_lineno or node.lineno
        start = module.column(node.lineno, node.col_offset)
        end = module.column(last, node.end_col_offset or 0)
        return Location(module.path, node.lineno, start + 1, last, end + 1)


@dataclass
class KernelCall:
    name: str
    phase: Phase
    site: Place
    """In the Function's own method: for a helper's call, the call of the helper."""
    origin: Place
    arguments: dict[str | int, Term]
    """By the parameter's name where that is known, and otherwise by position."""
    grid: Term | None = None
    """None for an extension."""
    body: KernelBody | None = None

    @property
    def in_helper(self) -> list[Related]:
        here = Related(self.origin.location, "the kernel is called here")
        return [] if self.origin == self.site else [here]


@dataclass
class KernelUsage:
    """Both arms of every branch are in it, so a check on any path counts for all."""

    inputs: list[str] = field(default_factory=list)
    incoming: list[str] = field(default_factory=list)
    calls: list[KernelCall] = field(default_factory=list)
    conditions: list[Term] = field(default_factory=list)
    """What is compared, asserted or branched on."""
    requirements: list[Term] = field(default_factory=list)
    """The conditions that decide whether the code raises."""
    remainders: list[Term] = field(default_factory=list)
    strides: list[Term] = field(default_factory=list)
    stored: dict[str, tuple[Term, Place]] = field(default_factory=dict)
    """The attributes of ctx."""
    saved: list[Term] = field(default_factory=list)
    """The arguments of each `save_for_backward`, as a tuple."""
    recalled: list[Term] = field(default_factory=list)
    """What backward reads from ctx."""
    ctx_escapes: bool = False

    def name_of(self, leaf: Term) -> str:
        return (self.inputs if leaf.op == "input" else self.incoming)[int(leaf.data)]


def strided_source(term: Term) -> Term | None:
    """The input or incoming gradient whose strides a tensor may still have."""
    while term.op == "view":
        term = term.args[0]
    return term if term.op in ("input", "grad") else None


def leaves(term: Term) -> Iterator[Term]:
    if term.op in ("tuple", "star"):
        for item in term.args:
            yield from leaves(item)
    else:
        yield term
