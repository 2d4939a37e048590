"""What an input is to a formula, from how it is used: a selector, a dimension or an epsilon."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from gradlint.static.derive.elementwise import COMPARISONS
from gradlint.static.derive.evaluate import arguments_for
from gradlint.static.terms import Term, subterms

GUARDING_OPS = ("add", "sub", "clamp", "clamp_min", "clamp_max", "maximum", "max", "keyword")
_SINGULAR_OPS = frozenset(
    "sqrt rsqrt log log1p log2 log10 reciprocal atanh acos asin acosh logit normalize layer_norm"
    " rms_norm".split()
)
"""Operations whose value or slope is infinite somewhere."""
_DIMENSIONS = ("dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim")
_MASK_POSITIONS = {"where": 0, "masked_fill": 1, "logical_not": 0}


def selectors(terms: Iterable[Term]) -> set[Term]:
    """The terms that select elements of a tensor: indices, class labels and masks."""
    found: set[Term] = set()
    for term in terms:
        if term.op in _MASK_POSITIONS:
            found.update(
                arg for arg in term.args[_MASK_POSITIONS[term.op] :][:1] if arg.op == "input"
            )
        elif not _reads_a_size(term):
            found.update(arguments_for(term, ("index", "where", "target")))
    return found


def carried(selector: Term) -> list[Term]:
    """The selector itself, or the parts of one such as `x[rows, labels]`."""
    return list(selector.args) if selector.op == "tuple" else [selector]


def dimensions(terms: Iterable[Term]) -> set[Term]:
    """The inputs that say along which dimension something is done."""
    given: list[Term] = []
    for term in terms:
        given += term.args[1:] if _reads_a_size(term) else arguments_for(term, _DIMENSIONS)
    return {leaf for term in given for leaf in term.sources}


def _reads_a_size(term: Term) -> bool:
    return term.op == "index" and term.args[0].op in ("shape", "size")


def is_epsilon(option: Term, terms: Collection[Term]) -> bool:
    """Whether the option only offsets or bounds values, on their way to a singular operation."""
    alone = {option}
    uses = [t for t in terms if t.sources != alone and any(a.sources == alone for a in t.args)]
    if not all(
        term.op in GUARDING_OPS or term.op in COMPARISONS or _takes_keyword(term, alone)
        for term in uses
    ):
        return False
    singular = (operand for term in terms for operand in _singular_operands(term))
    return not set(uses).isdisjoint(subterms(singular))


def _takes_keyword(term: Term, alone: set[Term]) -> bool:
    return any(arg.sources == alone for arg in arguments_for(term, ("eps",)))


def _singular_operands(term: Term) -> tuple[Term, ...]:
    if term.op == "pow" and len(term.args) == 2:
        exponent = term.args[1]
        is_smooth = exponent.op == "const" and type(exponent.data) is int and exponent.data > 0
        return () if is_smooth else term.args[:1]
    if term.op in ("div", "addcdiv"):
        return term.args[1:]
    return (term,) if term.op in _SINGULAR_OPS else ()
