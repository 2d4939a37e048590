"""What a formula shows about its inputs by how it uses them. Their names play no part."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from gradlint.core import ops
from gradlint.static.derive import windows
from gradlint.static.derive.elementwise import COMPARISONS
from gradlint.static.derive.evaluate import arguments_for
from gradlint.static.terms import Term, subterms

GUARDING_OPS = ("add", "sub", "clamp", "clamp_min", "clamp_max", "maximum", "max", "keyword")
FLAT_IN_PLACES = frozenset(
    "hardtanh relu relu6 amax amin argmax argmin where masked_fill assign topk threshold hardshrink"
    " softshrink hardsigmoid write_view".split()
).union(COMPARISONS, ops.CLAMPS, ops.EXTREMES)
"""Clamps and selections, whose result does not depend on some of the elements."""
_SINGULAR_OPS = frozenset(
    "sqrt rsqrt log log1p log2 log10 reciprocal atanh acos asin acosh logit normalize layer_norm"
    " rms_norm".split()
)
"""Operations whose value or slope is infinite somewhere."""
_MASK_POSITIONS = {"where": 0, "masked_fill": 1, "logical_not": 0}
# Parameters of the operations, as this package spells them.
_TENSORS = ("x", "a", "b", "like", "weight", "tensors")
_SELECTORS = ("index", "where", "target")
_DIMENSIONS = ("dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim")
_EXTENTS = ("start", "stop", "length", "split_size", "chunks", "k")
_COUNTS = (
    *_EXTENTS,
    *"row step turns repeats shifts pad kernel_size stride padding dilation groups".split(),
)
_RANKED_OPS = {"view", "reshape", "index", "unpack", *windows.OPERATIONS}
_ALSO_ON_NUMBERS = "same int len index numel prod max min sum conj real".split()
_LARGEST_SIZE = 9


def selectors(terms: Iterable[Term]) -> set[Term]:
    """The terms that select elements of a tensor: indices, class labels and masks."""
    found: list[Term] = []
    for term in terms:
        if term.op in _MASK_POSITIONS:
            found += [a for a in term.args[_MASK_POSITIONS[term.op] :][:1] if a.op == "input"]
        elif not _reads_a_size(term):
            found += arguments_for(term, _SELECTORS)
    return set(_items(found))


def tensors(terms: Iterable[Term]) -> set[Term]:
    """The terms that an operation takes for tensors, and would refuse if they were numbers."""
    return set(_passed((term for term in terms if term.op not in _ALSO_ON_NUMBERS), _TENSORS))


def dimensions(terms: Iterable[Term]) -> set[Term]:
    """The inputs that say along which dimension something is done."""
    given: list[Term] = []
    for term in terms:
        given += term.args[1:] if _reads_a_size(term) else arguments_for(term, _DIMENSIONS)
    return {leaf for term in given for leaf in term.sources}


def counts(terms: Iterable[Term]) -> set[Term]:
    """The inputs that count elements or iterations, and so are small integers."""
    given: list[Term] = []
    for term in terms:
        counts_all = term.op.startswith("einops.") or (term.op, term.data) == ("opaque", "range")
        given += term.args if counts_all else arguments_for(term, _COUNTS)
    return {leaf for term in given for leaf in term.sources}


def sizes_implied(terms: Collection[Term]) -> list[int]:
    """Other sizes than 3 that the code may be meant for, to judge by its literal indices."""
    rows = _integers(selectors(terms)) + _integers(_passed(terms, ("row",)))
    extents = [abs(n) for n in _integers(_passed(terms, _EXTENTS)) if abs(n) > 1]
    sizes = {max(rows, default=0) + 1}
    if extents:
        sizes |= {4, max(extents), max(extents) + 1, 2 * max(extents)} - {2}
    if any(term.op == "floor_divide" and not term.sources for term in terms):
        sizes.add(4)
    return sorted(size for size in sizes if 1 < size <= _LARGEST_SIZE and size != 3)


def depends_on_rank(terms: Collection[Term]) -> bool:
    """False if dimensions are only counted from the end, so that a further one is a mere batch."""
    counts_from_start = any(dim >= 0 for dim in _integers(_passed(terms, _DIMENSIONS)))
    return counts_from_start or any(t.op in _RANKED_OPS for t in terms)


def is_epsilon(option: Term, terms: Collection[Term]) -> bool:
    """Whether the option only offsets or bounds values, on their way to a singular operation."""
    alone = {option}
    uses = [t for t in terms if t.sources != alone and any(a.sources == alone for a in t.args)]
    for use in uses:
        is_named = any(each.sources == alone for each in arguments_for(use, ("eps",)))
        if not (is_named or use.op in GUARDING_OPS or use.op in COMPARISONS):
            return False
    singular = (operand for term in terms for operand in _singular_operands(term))
    return not set(uses).isdisjoint(subterms(singular))


def _singular_operands(term: Term) -> tuple[Term, ...]:
    if term.op == "pow" and len(term.args) == 2:
        is_smooth = any(exponent > 0 for exponent in _integers(term.args[1:]))
        return () if is_smooth else term.args[:1]
    if term.op in ("div", "addcdiv"):
        return term.args[1:]
    return (term,) if term.op in _SINGULAR_OPS else ()


def _reads_a_size(term: Term) -> bool:
    return term.op == "index" and term.args[0].op in ("shape", "size")


def _passed(terms: Iterable[Term], parameters: Collection[str]) -> list[Term]:
    return _items(arg for term in terms for arg in arguments_for(term, parameters))


def _items(terms: Iterable[Term]) -> list[Term]:
    return [item for term in terms for item in (term.args if term.op == "tuple" else [term])]


def _integers(terms: Iterable[Term]) -> list[int]:
    return [term.data for term in terms if term.op == "const" and type(term.data) is int]
