"""Tensor operations: the term that each gives, the memory it shares, and what it overwrites."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import libcst as cst

from gradlint.core import ops
from gradlint.static.events import Operation, Phase
from gradlint.static.interpreter import lengths, sizes
from gradlint.static.interpreter import vocabulary as words
from gradlint.static.interpreter.machine import Machine, Unfollowable
from gradlint.static.terms import METADATA_OPS, Term, subterms
from gradlint.static.values import Items, Named, Sharing, Value

Keywords = dict[str, Value]

_FOLDED: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
_MAX_REPEAT = 256


def binary(m: Machine, op: str, left: Value, right: Value, node: cst.CSTNode) -> Value:
    if op not in ("eq", "ne"):
        m.use(left, node)
        m.use(right, node)
    if isinstance(left, Items) or isinstance(right, Items):
        return _on_sequences(m, op, left, right, node)
    if left.is_const and right.is_const and op in _FOLDED:
        operands = (left.term.data, right.term.data)
        if op in ("eq", "ne") or all(_is_foldable(each) for each in operands):
            try:
                return m.const(_FOLDED[op](*operands))
            except ArithmeticError as error:
                raise Unfollowable from error
    result = Value(_noted(m, m.apply(op, (left, right)), node), left.is_tensor or right.is_tensor)
    if (
        all(each in m.path.arrays or each.is_const for each in (left, right))
        and result.term.sources
    ):
        m.path.arrays.add(result)
    if op in ("add", "sub", "mul", "div"):
        m.made_from[result] = (left, right)
    return lengths.counted(result, lengths.shifted(op, left, right))


def _is_foldable(number: object) -> bool:
    """Integers are bounded, or repeated squaring would fill the memory."""
    return isinstance(number, float) or (isinstance(number, int) and number.bit_length() < 128)


def _on_sequences(m: Machine, op: str, left: Value, right: Value, node: cst.CSTNode) -> Value:
    ours, other = (left, right) if isinstance(left, Items) else (right, left)
    assert isinstance(ours, Items)
    if other.is_tensor or op in ("sub", "div", "pow", "matmul"):
        m.use_as_tensor(ours, node)
    if op not in ("add", "mul") or other.is_surely_tensor:
        return Value(m.apply(op, (left, right)))
    if ours.items is not None:
        added = other.items if op == "add" and isinstance(other, Items) else None
        if added is not None and len(ours.items) + len(added) <= _MAX_REPEAT:
            return m.sequence(ours.items + added, ours.is_list)
        other = sizes.resolved(m, other)
        times = other.term.data if other.is_const else None
        if op == "mul" and isinstance(times, int) and times * len(ours.items) <= _MAX_REPEAT:
            repeated = m.sequence(ours.items * times, ours.is_list)
            # `2 * saved * grad` fails only at its second product.
            repeated.is_saved = ours.is_saved and times > 1
            return repeated
    surplus = other.surplus if len(ours.items or ()) == 1 else None
    surplus = lengths.joined((left, right)) if op == "add" else surplus
    return lengths.counted(m.open_sequence(node, (left, right), ours.is_list), surplus)


def operate(
    m: Machine, name: str, args: list[Value], keywords: Keywords, node: cst.CSTNode
) -> Value:
    """`torch.name(*args)`, which is the same as `args[0].name(*args[1:])`."""
    keywords = {k: v for k, v in keywords.items() if k not in words.PLACEMENT_KEYWORDS}
    if not args and "input" in keywords:
        args = [keywords.pop("input")]
    if len(args) == 1 and "other" in keywords:
        args = [*args, keywords.pop("other")]
    m.note_operands(leaf for value in (*args, *keywords.values()) for leaf in value.leaves())
    if args and name in words.ONE_TENSOR:
        for operand in args[0].leaves() if name in ("stack", "cat") else args[:1]:
            m.use(operand, node)
        if name not in words.TAKE_SEQUENCES:
            m.use_as_tensor(args[0], node)
        if name in ("add", "sub", "mul", "div", "matmul", "mm", "bmm") and len(args) > 1:
            m.use(args[1], node)
    if name == "requires_grad_" and args:
        track(m, args[0])
    if (name in ops.KEEP_VALUES and args) or (name == "copy_" and len(set(args)) == 1):
        return args[0]

    target, how = keywords.pop("out", None), "out="
    flag = keywords.pop("inplace", None)
    if args and name.endswith("_") and not name.endswith("__"):
        target, how, name = args[0], name, name[:-1]
    elif args and flag is not None and m.decide(flag.term):
        target, how = args[0], "inplace=True"
    result = _pure(m, words.SYNONYMS.get(name, name), args, keywords, node)
    if target is None or target.is_const:
        return result
    if isinstance(target, Items):
        m.release([target, *args], node)
    elif how in words.RESHAPES_IN_PLACE:
        target.term, m.reshaped = result.term, True
    else:
        m.write(target, result.term, how, node)
        target.is_tensor = True
    return target


def track(m: Machine, tensor: Value) -> None:
    """Tell a detached copy that requires a gradient from the other tensors with the same values."""
    if m.phase is Phase.BACKWARD and tensor.term.op == "same" and type(tensor) is Value:
        tensor.term = m.terms.make("same", (tensor.term,), len(m.leaves))
        m.leaves.append(tensor.term)


def _pure(m: Machine, name: str, args: list[Value], keywords: Keywords, node: cst.CSTNode) -> Value:
    if not args:
        return m.unknown(name, keywords.values())
    first = args[0]
    if name in words.METADATA_METHODS:
        term = m.terms.make("metadata", (first.born.plain, m.apply("tuple", args[1:])), name)
        if name == "data_ptr":
            m.addresses.setdefault(term, []).append(first)
        return Value(term)
    if name == "view" or (name in ("sum", "mean") and (len(args) > 1 or "dim" in keywords)):
        m.record(Operation(name, first, [*args[1:], *keywords.values()]), node)
    if name in ("max", "min") and _names_a_dimension(args, keywords):
        return m.sequence(
            [_pure(m, prefix + name, args, keywords, node) for prefix in ("a", "arg")]
        )
    if name == "where" and len(args) == 1:
        name, keywords = "nonzero", {"as_tuple": m.const(True)}
    if name in words.TUPLE_LENGTHS and (name != "median" or _names_a_dimension(args, keywords)):
        whole, count = Value(_term(m, name, args, keywords, node)), words.TUPLE_LENGTHS[name]
        results = [sizes.part(m, whole, position, count).term for position in range(count)]
        return m.sequence([Value(term, is_tensor=True) for term in results])
    is_tensor = name in words.TENSOR_RESULTS or (name == "where" and len(args) == 3)
    result = Value(_term(m, name, args, keywords, node), is_tensor)
    if name in ("sum", "mean"):
        m.made_from[result] = (first,)
    if name in words.VIEWS:
        result.share_memory_of(first, Sharing.VIEW)
    elif name in words.CASTS or name in words.VIEWS_OR_COPIES:
        is_copy = name not in words.CASTS - {"contiguous"} and first.born.op in words.REORDERS
        result.share_memory_of(first, Sharing.UNKNOWN if is_copy else Sharing.MAYBE)
    if name in words.CASTS:
        is_offloaded = name == "to" and any(each.term.data == "cpu" for each in args[1:])
        m.path.conversions[result] = ("cpu" if is_offloaded else name, first)
    if name == "numpy":
        m.path.arrays.add(result)
    if first in m.path.arrays and name in ("T", "reshape", "transpose", "sum", "mean"):
        m.path.arrays.add(result)
    if name.startswith("einops."):
        result.share_memory_of(first, Sharing.UNKNOWN)
    if "copy" in keywords or result.born.op in ("trunc", "bool"):
        result.sharing = Sharing.UNKNOWN if result.base is not result else result.sharing
    return result


def _names_a_dimension(args: list[Value], keywords: Keywords) -> bool:
    """`max` then returns values and indices, unless it is NumPy's."""
    if "dim" in keywords or "keepdim" in keywords:
        return True
    is_listed = len(args) > 1 and args[1].is_const and type(args[1].term.data) is int
    return (
        is_listed and args[0].is_tensor and all(t.op != "numpy" for t in subterms([args[0].term]))
    )


def _term(m: Machine, name: str, args: list[Value], keywords: Keywords, node: cst.CSTNode) -> Term:
    make, terms = m.terms.make, [m.term_of(arg) for arg in args]
    if name in words.CASTS or name in words.INTEGER_CASTS:
        targets = [
            each.target for each in (*args[1:], *keywords.values()) if isinstance(each, Named)
        ]
        quantises = any(words.QUANTISED_DTYPE.fullmatch(str(target)) for target in targets)
        if name in words.INTEGER_CASTS or quantises:
            is_float = any("float8" in str(target) for target in targets)
            return make("trunc", (terms[0],), "float8" if is_float else None)
        if isinstance(args[0], Items):
            terms[0] = make("tensor", (terms[0],))
        return make("bool" if "torch.bool" in targets else "same", (terms[0],))
    if name in words.SAME_VALUES:
        return make("same", (terms[0],))
    if name == "new" and args[1:] == args[:1]:
        return make("same", (terms[0],))
    if name == "rand":
        name, terms = "rand_like", [make("zeros", tuple(terms))]
    if name in ("new", *words.LEGACY_CONSTRUCTORS):
        # `x.new([1, 2])` and `x.new(array)` take data; `x.new(2, 3)` and `x.new(shape)` take sizes.
        is_data = any(
            each in m.path.arrays or getattr(each, "is_list", False) for each in args[-1:]
        )
        name = "new_" * (name == "new") + ("tensor" if is_data else "empty")
    if name in METADATA_OPS:
        terms[0] = terms[0].plain
    elif name in words.SHAPED_LIKE_OTHER and len(terms) == 2:
        name, terms[1] = name.removesuffix("_as"), make("shape", (terms[1].plain,))
    elif name == "copy" and len(terms) > 1:
        name, terms = "expand", [terms[1], make("shape", (terms[0].plain,))]
    elif name == "bernoulli" and len(terms) <= 2 and not keywords:
        terms = [make("rand_like", (terms[0].plain,)), terms[-1]]
    elif name in ("zero", "fill"):
        name, terms[0] = "zeros_like" if name == "zero" else "full_like", terms[0].plain
    terms += [m.apply("keyword", [v], key) for key, v in keywords.items() if key != "dtype"]
    term = _noted(m, make(name, tuple(terms)), node)
    dtype = keywords.get("dtype")
    return make("bool", (term,)) if dtype and dtype.term.data == "torch.bool" else term


def _noted(m: Machine, term: Term, node: cst.CSTNode) -> Term:
    if term.op in ("mul", "div"):
        m.path.products.setdefault(term, m.site(node))
    return term


def index(m: Machine, tensor: Value, where: Value) -> Value:
    result = Value(m.apply("index", (tensor, where)), tensor.is_tensor)
    parts = [sizes.resolved(m, part) for part in where.leaves()]
    if tensor in m.path.arrays and any(part.term.op == "slice" for part in parts):
        m.path.arrays.add(result)
    if any(part.is_tensor for part in parts) or tensor.term.op in METADATA_OPS:
        return result
    is_basic = all(part.is_const or part.term.op == "slice" or part in m.counters for part in parts)
    return result.share_memory_of(tensor, Sharing.VIEW if is_basic else Sharing.UNKNOWN)
