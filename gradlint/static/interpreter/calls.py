"""Calls: of torch, of helpers from the project, which are inlined, and of unknown code."""

from __future__ import annotations

import ast

import libcst as cst
from libcst.helpers import get_full_name_for_node

from gradlint.core import conventions, ops
from gradlint.static.derive.evaluate import is_within_reach
from gradlint.static.events import Differentiation, Phase
from gradlint.static.interpreter import (
    attributes,
    builtins,
    expressions,
    functions,
    lengths,
    tensors,
)
from gradlint.static.interpreter import vocabulary as words
from gradlint.static.interpreter.machine import Machine, Unfollowable
from gradlint.static.source.module import SyntaxSite
from gradlint.static.source.scope import Scope, dotted_name
from gradlint.static.terms import Unfollowed, subterms
from gradlint.static.values import Closure, Context, Frame, Items, Named, Value, items_of

MAX_CALL_DEPTH = 3
MAX_HELPER_STATEMENTS = 30
MAX_HELPER_NODES = 600
_NESTED_BACKWARD = ("torch.autograd.grad", "torch.autograd.backward")

_GRAD_PARAMETERS = {"outputs", "inputs", "grad_outputs", "retain_graph", "create_graph"}
_CODE = {Context, Closure}

Keywords = dict[str, Value]


def call(m: Machine, node: cst.Call) -> Value:
    receiver, method = None, ""
    if type(node.func) is cst.Attribute:
        receiver, method = expressions.evaluate(m, node.func.value), node.func.attr.value
        callee = attributes.read(m, receiver, method, node) if isinstance(receiver, Named) else None
    else:
        callee = expressions.evaluate(m, node.func)

    plain = [each for each in node.args if not each.keyword and each.star != "**"]
    args, is_exact, surplus = expressions.flatten(m, plain)
    keywords = {}
    for each in node.args:
        if each.keyword:
            keywords[each.keyword.value] = expressions.evaluate(m, each.value)
        elif each.star == "**":
            mapping = expressions.evaluate(m, each.value)
            keywords |= (known := expressions.keywords_in(m, mapping))
            if not known:
                args, is_exact = [*args, mapping], False

    if isinstance(receiver, Context):
        if attributes.call_ctx(m, method, args if is_exact else None, node):
            if method == "save_for_backward":
                m.ctx.saved_surplus = None if m.loops else surplus
            if not is_exact:
                m.release(args, node)
            return m.const(None)
        callee = attributes.read_ctx(m, method, node, is_called=True)
    if isinstance(callee, Named) and callee.target in _NESTED_BACKWARD and is_exact:
        return _differentiate(m, callee, args, keywords, node)
    if callee is None:
        assert receiver is not None
        if method == "backward":
            _note_differentiation(m, receiver, keywords.get("inputs"), node)
        return _method(m, receiver, method, args, keywords, is_exact, node)
    if is_exact and (result := _known(m, callee, args, keywords, node)):
        return result
    is_torch = (
        isinstance(callee, Named) and str(callee.target).rpartition(".")[0] in words.NAMESPACES
    )
    if is_torch and not is_exact and not any(each.star == "**" for each in node.args):
        # Only the number of arguments is unknown, as in `torch.zeros(*shape)`.
        result = m.unknown(callee.term.data, args)
        result.is_tensor = callee.term.data.rpartition(".")[2] in words.TENSOR_RESULTS
        m.release([*args, *keywords.values()], node)
        return result
    return _unknown(m, [callee, *args, *keywords.values()], node)


def _differentiate(
    m: Machine, callee: Named, args: list[Value], keywords: Keywords, node: cst.Call
) -> Value:
    is_grad = callee.target == "torch.autograd.grad"
    given = (
        dict(zip(("outputs", "inputs", "grad_outputs")[: 1 + 2 * is_grad], args, strict=False))
        | keywords
    )
    inputs = given.get("inputs")
    if roots := given.get("outputs") or given.get("tensors"):
        _note_differentiation(m, roots, inputs, node)
    if is_grad and roots and inputs and (known := _gradients(m, roots, inputs, given)):
        return known
    surplus = inputs.surplus if inputs and is_grad else None
    result = _unknown(m, [callee, *args, *keywords.values()], node)
    return lengths.counted(result, surplus)


def _gradients(m: Machine, roots: Value, inputs: Value, given: Keywords) -> Value | None:
    """What `autograd.grad` returns for one output that backward has recomputed from detached
    copies."""
    incoming, leaves = given.get("grad_outputs", m.const(1.0)), items_of(inputs) or [inputs]
    operands = [*(items_of(roots) or [roots]), *(items_of(incoming) or [incoming])]
    if len(operands) != 2 or given.keys() - _GRAD_PARAMETERS:
        return None
    output, weight = (each.term for each in operands)
    used = set(m.leaves).intersection(subterms([output]))
    if not used.issuperset(each.term for each in leaves) or not is_within_reach([output, weight]):
        return None
    m.note_operands([*operands, *leaves])
    terms = (m.terms.make("autograd", (output, each.term, weight)) for each in leaves)
    return m.sequence([Value(term, is_tensor=True) for term in terms])


def _note_differentiation(m: Machine, roots: Value, inputs: Value | None, node: cst.Call) -> None:
    reached = dict.fromkeys(roots.leaves())
    # autograd skips the branches that do not lead to the `inputs`, which may be detached copies.
    if inputs is None or any(leaf in m.path.inputs for leaf in inputs.leaves()):
        for result in reversed(m.made_from):
            if result in reached:
                reached |= dict.fromkeys(m.made_from[result])
    m.fault(Differentiation(list(reached)), node)


def _unknown(m: Machine, parts: list[Value], node: cst.Call) -> Value:
    callee = Unfollowed((get_full_name_for_node(node.func) or "an expression").removeprefix("None"))
    result = m.unknown(callee, parts)
    m.release(parts, node, callee)
    return result


def _method(
    m: Machine,
    receiver: Value,
    name: str,
    args: list[Value],
    keywords: Keywords,
    is_exact: bool,
    node: cst.Call,
) -> Value:
    m.use(receiver, node)
    if isinstance(receiver, Items):
        if name in words.TENSOR_METHODS:
            m.use_as_tensor(receiver, node)
        return builtins.call_list_method(m, receiver, name, args, node)
    given = [*args, *keywords.values()]
    if receiver in m.path.arrays and name in words.ARRAY_METHODS:
        return _numpy(m, words.ARRAY_METHODS[name], [receiver, *args], keywords, node)
    is_torch = receiver.is_tensor or name.endswith("_") or name in words.TENSOR_METHODS
    takes_code = not _CODE.isdisjoint(map(type, given))
    if not is_torch or takes_code or name == "backward" or type(receiver) is not Value:
        return _unknown(m, [receiver, *given], node)
    if not is_exact and not (len(args) == 1 and args[0].term.op in ("shape", "size")):
        args = [m.unknown(node, args)]
    if name in words.ONE_TENSOR or name in ("size", "dim", "numel"):
        receiver.is_tensor |= receiver.born.op == "input"
    if name == "where" and len(args) == 2:
        return tensors.operate(m, name, [args[0], receiver, args[1]], keywords, node)
    return tensors.operate(m, name, [receiver, *args], keywords, node)


def _known(
    m: Machine, callee: Value, args: list[Value], keywords: Keywords, node: cst.Call
) -> Value | None:
    if isinstance(callee, Closure):
        frame = Frame(callee.site.span, callee.frame.scope, enclosing=callee.frame)
        return _inline(m, frame, callee.site.node, args, keywords, node)
    if not isinstance(callee, Named):
        return None
    target = callee.target
    if isinstance(target, str):
        return _library(m, target, args, keywords, node)
    if not isinstance(target, Scope) or not isinstance(target.node, ast.FunctionDef):
        return None
    takes_ctx = Context in map(type, (*args, *keywords.values()))
    if len(m.calls) >= MAX_CALL_DEPTH or not (takes_ctx or _is_worth_reading(m, target)):
        return None
    if _is_wrapped(target.node):
        return None
    span = target.module.span(target.node)
    assert isinstance(span.node, cst.FunctionDef)
    if "classmethod" in functions.decorators(span.node):
        args = [callee.owner or m.unknown("cls"), *args]
    return _inline(m, Frame(span, enclosing_scope(target)), span.node, args, keywords, node)


def _is_wrapped(outline: ast.FunctionDef) -> bool:
    """Spares reading a helper that its decorator would then keep from being inlined."""
    callees = [each.func if isinstance(each, ast.Call) else each for each in outline.decorator_list]
    names = filter(None, map(dotted_name, callees))
    return any(name not in conventions.TRANSPARENT_DECORATORS for name in names)


def _is_worth_reading(m: Machine, helper: Scope) -> bool:
    if len(helper.statements) > MAX_HELPER_STATEMENTS or len(helper.nodes) > MAX_HELPER_NODES:
        return False
    # All that a `kernel[grid](...)` launcher tells is which of backward's gradients are None.
    is_launcher = any(isinstance(call.func, ast.Subscript) for call in helper.calls)
    return not is_launcher or (m.phase is Phase.BACKWARD and not m.calls)


def enclosing_scope(function: Scope) -> Scope:
    """Where a function looks up the names that are not its own."""
    return list(function.visible())[1]


def _inline(
    m: Machine,
    frame: Frame,
    function: cst.CSTNode,
    args: list[Value],
    keywords: Keywords,
    node: cst.Call,
) -> Value | None:
    assert isinstance(function, cst.FunctionDef | cst.Lambda)
    if len(m.calls) >= MAX_CALL_DEPTH or not functions.is_transparent(function):
        return None
    m.calls.append(SyntaxSite(m.frame.span, node))
    guards = m.guards
    try:
        return functions.enter(m, frame, function, args, keywords)
    except Unfollowable:
        return None
    finally:
        m.guards = guards
        m.calls.pop()


def _library(
    m: Machine, dotted: str, args: list[Value], keywords: Keywords, node: cst.Call
) -> Value | None:
    module, _, name = dotted.rpartition(".")
    if dotted == "builtins.dict" and keywords and not args:
        return expressions.dictionary(m, list(keywords), list(keywords.values()), node)
    if dotted == "builtins.map" and len(args) == 2 and (items := items_of(args[1])):
        mapped = [_known(m, args[0], [item], {}, node) for item in items]
        return m.sequence(list(filter(None, mapped)), is_list=True) if all(mapped) else None
    if module == "builtins":
        return None if keywords.keys() - {"strict"} else builtins.call_builtin(m, name, args, node)
    if not _CODE.isdisjoint(map(type, (*args, *keywords.values()))):
        return None
    if dotted in words.RENAMED:
        return tensors.operate(m, words.RENAMED[dotted], args, keywords, node)
    if dotted == "torch.Size" and len(args) == 1:
        return builtins.call_builtin(m, "tuple", args, node)
    # aten's own operators, such as its backwards, may write into any of their arguments.
    is_plain = name in words.TENSOR_RESULTS or module != "torch.ops.aten"
    if module in words.NAMESPACES and is_plain and not name.startswith("_"):
        result = tensors.operate(m, words.NAMESPACES[module] + name, args, keywords, node)
        result.is_tensor &= module != "math"
        return result
    name_in_numpy = dotted.removeprefix("numpy.")
    is_shared = len(args) in words.NUMPY_ARITIES.get(name_in_numpy, ()) and "where" not in keywords
    if dotted.startswith("numpy.") and is_shared:
        return _numpy(m, words.NUMPY_NAMES.get(name_in_numpy, name_in_numpy), args, keywords, node)
    if module == "scipy.special" and name in words.SCIPY_FUNCTIONS and not keywords:
        return _numpy(m, name, args, keywords, node)
    if module == "torch.distributed" and name in ops.WRITING_COLLECTIVES:
        target = args[0] if args else keywords.get("tensor")
        if target is not None and type(target) is Value and not target.is_const:
            m.write(target, m.unknown(name, [target, *args]).term, name, node)
    elif module == "numpy" and type(target := keywords.get("out")) is Value and not target.is_const:
        m.write(target, m.unknown(name, args).term, "out=", node)
    return None


def _numpy(m: Machine, name: str, args: list[Value], keywords: Keywords, node: cst.Call) -> Value:
    result = tensors.operate(m, name, args, keywords, node)
    result.is_tensor &= any(each.base.is_tensor for each in args)
    # Given a tensor, most of NumPy's functions return one.
    if name in words.MAKE_ARRAYS or any(each in m.path.arrays for each in args):
        m.path.arrays.add(result)
    return result
