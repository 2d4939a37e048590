"""The names of the domains that an input can be declared to lie in, for both passes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence

from gradlint.core.names import did_you_mean

Declared = tuple[tuple[str, tuple[str, ...]], ...]
"""Pairs of an input and the domains that it lies in, all at once."""

EITHER = {
    "triangular": ("lower-triangular", "upper-triangular"),
    "normalised": ("unit-norm", "sums-to-one"),
}
"""Names that leave it to the input which of two domains is meant."""
NAMES = ("symmetric", "positive-definite", "positive", *EITHER, *itertools.chain(*EITHER.values()))
OF_MATRICES = ("symmetric", "positive-definite", "lower-triangular", "upper-triangular")
SPELLING = "|".join(
    name.replace("-", "[-_ ]").replace("ised", "i[sz]ed")
    for name in sorted(NAMES, key=len, reverse=True)
)
"""A pattern for every way to write a name."""


def canonical(written: str) -> str:
    """Raises ValueError for what names no domain."""
    name = re.sub("[_ ]", "-", written.strip()).replace("ized", "ised")
    if name not in NAMES:
        raise ValueError(f"unknown domain `{written}`{did_you_mean(name, NAMES, cutoff=0)}")
    return name


def declare(pairs: Iterable[tuple[str, Iterable[str]]]) -> Declared:
    """With each input once, and each name in its canonical spelling."""
    table: dict[str, tuple[str, ...]] = {}
    for name, domains in pairs:
        table[name] = tuple(dict.fromkeys((*table.get(name, ()), *map(canonical, domains))))
    return tuple(table.items())


def readings(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Each thing that these names can mean together, in names that mean one domain."""
    return list(itertools.product(*(EITHER.get(name, (name,)) for name in names)))


def spelled(name: str, domains: Sequence[str]) -> str:
    """As in a comment."""
    return f"domain[{name}]={'+'.join(domains)}"
