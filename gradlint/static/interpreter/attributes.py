"""Names and attributes: of ctx, of tensors, of modules and classes, and of other objects."""

from __future__ import annotations

import ast
import math

import libcst as cst

from gradlint.static import events
from gradlint.static.interpreter import expressions, lengths, sizes, tensors
from gradlint.static.interpreter import vocabulary as words
from gradlint.static.interpreter.machine import Machine, Raised
from gradlint.static.source import facts
from gradlint.static.source.project import Assigned, Target
from gradlint.static.source.scope import Scope
from gradlint.static.values import Context, Frame, Items, Named, Value, items_of

_NUMBERS = {
    f"{module}.{name}": getattr(math, name)
    for module in ("math", "numpy", "torch")
    for name in ("pi", "e", "inf")
} | {"math.tau": math.tau}
_LIMITS = {"eps": 1.2e-7, "resolution": 1e-6, "tiny": 1.2e-38, "max": 3.4e38, "min": -3.4e38}
"""The attributes of `torch.finfo`, for float32."""
_NUMERIC_CALLS = ("math.", "np.sqrt", "np.log", "torch.tensor", "torch.sqrt", "torch.log")
_KEYWORDS = {"None": None, "True": True, "False": False}
_MAX_FRAMES = 12


def lookup(m: Machine, node: cst.Name) -> Value:
    name = node.value
    frame: Frame | None = m.frame
    while frame is not None:
        if name in frame.names:
            return frame.names[name]
        frame = frame.enclosing
    if name in _KEYWORDS:
        return m.const(_KEYWORDS[name])
    scope = m.frame.scope
    if m.stored and (module_of(m).born, name) in m.stored:
        return read(m, module_of(m), name, node)
    target = scope.module.project.resolve(scope, name)
    if _is_unassigned_local(m, name) or (target is None and not scope.may_bind(name)):
        m.fault(events.UnboundName(name), node)
        # The conditions that come later have no say in whether a caller gets here.
        is_certain = not (m.calls or m.loops or m.handlers)
        if is_certain and m.decisions.free and m.phase is events.Phase.BACKWARD:
            raise Raised
    return named(m, target, name)


def _is_unassigned_local(m: Machine, name: str) -> bool:
    """A name that backward assigns anywhere hides a global or built-in one everywhere."""
    method = m.frame.method
    if method is None or m.phase is not events.Phase.BACKWARD or not m.decisions.free:
        return False
    is_local = name in method.bindings and name not in m.frame.global_names
    return is_local and name not in method.module.names_declared("nonlocal")


def module_of(m: Machine) -> Value:
    """The owner of the current frame's globals."""
    return m.unknown(m.frame.scope.module)


def key_name(where: Value) -> str | None:
    """An item under a string key belongs to no tensor, and is tracked like an attribute."""
    return f"[{where.term.data!r}]" if where.is_const and type(where.term.data) is str else None


def named(m: Machine, target: Target, label: object, owner: Named | None = None) -> Value:
    if isinstance(target, str) and target in _NUMBERS:
        return m.const(_NUMBERS[target])
    if isinstance(target, Assigned):
        return _module_constant(m, target, str(label[-1] if type(label) is tuple else label))
    if target is None:
        return m.unknown(label)
    return Named(m.terms.make("opaque", data=target), target, owner)


def _module_constant(m: Machine, assigned: Assigned, name: str) -> Value:
    """Numbers are taken as written. Flags and objects are often replaced from outside."""
    scope, outline = assigned
    if _is_numeric(outline) and len(m.frames) < _MAX_FRAMES:
        if isinstance(outline, ast.List | ast.Call) and facts.file_mutates(m.frame.scope, name):
            return m.unknown(outline)
        span = scope.module.span(outline)
        m.frames.append(Frame(span, scope))
        m.handlers += 1
        try:
            return expressions.evaluate(m, span.node)
        finally:
            m.handlers -= 1
            m.frames.pop()
    return m.unknown(outline)


def _is_numeric(outline: ast.expr) -> bool:
    if isinstance(outline, ast.Call):
        return ast.unparse(outline.func).startswith(_NUMERIC_CALLS)
    # A list of one number is often a cell that other code writes.
    if isinstance(outline, ast.Tuple) or (isinstance(outline, ast.List) and len(outline.elts) > 1):
        return all(map(_is_numeric, outline.elts))
    return isinstance(outline, ast.BinOp | ast.UnaryOp) or facts.number_in(outline) is not None


def read(m: Machine, owner: Value, name: str, node: cst.CSTNode) -> Value:
    if isinstance(owner, Context):
        return read_ctx(m, name, node)
    if (stored := m.stored.get((owner.born.plain, name))) is not None:
        m.record(events.AttributeRead(owner, name, stored), node)
        return stored
    if isinstance(owner, Named):
        member = m.frame.scope.module.project.member(owner.target, name)
        is_class = isinstance(owner.target, Scope)
        if isinstance(member, Assigned) and not _is_constant(member, name):
            member = None
        return named(m, member, (owner.term, name), owner if is_class else None)
    if name in words.FIELDS and words.FIELDS[name] < len(fields := items_of(owner) or []):
        return fields[words.FIELDS[name]]
    if owner.term.op == "finfo" and name in _LIMITS:
        return m.const(_LIMITS[name])
    m.use(owner, node)
    if name in words.METADATA_ATTRIBUTES or name in ("shape", "T"):
        m.use_as_tensor(owner, node)
    if name in ("shape", "ndim"):
        return Value(m.terms.make("shape" if name == "shape" else "dim", (owner.term.plain,)))
    if name in words.METADATA_ATTRIBUTES:
        return Value(m.terms.make("metadata", (owner.born.plain,), name))
    if name == "requires_grad":
        return Value(m.terms.make("needs_grad", (owner.born.plain,)))
    if name in ("T", "mT", "H", "mH", "data", "real", "imag"):
        return tensors.operate(m, name, [owner], {}, node)
    return Value(m.apply("attribute", [owner], name))


def _is_constant(member: Assigned, name: str) -> bool:
    """False for a number on a class or a module that is an enumeration's, or is assigned anew."""
    ancestry = member.scope.module.project.ancestry(member.scope)
    is_enum = any(isinstance(each, str) and each.startswith("enum.") for each in ancestry)
    return not _is_numeric(member.value) or not (is_enum or facts.file_assigns(member.scope, name))


def read_ctx(m: Machine, name: str, node: cst.CSTNode, is_called: bool = False) -> Value:
    ctx = m.ctx
    if name in ctx.attributes:
        m.record(events.AttributeRead(ctx, name, ctx.attributes[name]), node)
        return ctx.attributes[name]
    if name in ("saved_tensors", "saved_variables"):
        if ctx.saved is None or m.phase is not events.Phase.BACKWARD:
            surplus = None if m.escaped else ctx.saved_surplus
            return lengths.counted(m.open_sequence(name, m.path.inputs), surplus)
        saved = m.sequence(list(ctx.saved))
        saved.is_saved = True
        return saved
    if name == "needs_input_grad":
        surplus = len(m.path.inputs) if m.has_star_inputs else None
        return lengths.counted(Value(m.terms.make("needs_input_grad")), surplus)
    if name in ("__dict__", "save_for_backward"):
        m.escape(node)
    elif not m.escaped and name not in words.CTX_BUILTINS and not name.startswith("_"):
        m.fault(events.AttributeRead(ctx, name, None, is_called), node)
    return m.unknown(("ctx", name))


def store(m: Machine, owner: Value, name: str, value: Value, node: cst.CSTNode) -> None:
    m.record(events.AttributeSet(owner, name, value), node)
    if m.loops:
        value = m.unknown(node, [value])
    if isinstance(owner, Context):
        owner.attributes[name] = value
        if name == "to_save":
            owner.saved = owner.saved_surplus = None
    elif name == "requires_grad" and value.term.data is True:
        tensors.track(m, owner)
    elif name == "data":
        # The tensor is pointed at other memory; its own is not written.
        owner.term = m.unknown(node, [value]).term
    else:
        m.stored[owner.born.plain, name] = value
        if isinstance(value, Context):
            m.escape(node)


def call_ctx(m: Machine, name: str, args: list[Value] | None, node: cst.Call) -> bool:
    """Do what a built-in method of ctx does; False if it has none of this name."""
    if name == ("save_for_forward" if m.is_forward_mode else "save_for_backward"):
        known = None if m.loops else args
        m.record(events.Save(known, _saved_names(node, known)), node)
        m.ctx.saved = None if m.escaped else known
        for value in known or ():
            value.is_tensor |= type(value) is Value and not value.is_const
    elif name in ("mark_dirty", "mark_non_differentiable"):
        m.record(events.Mark(name, None if m.loops else args), node)
    elif name == "set_materialize_grads":
        flags = args or [expressions.evaluate(m, argument.value) for argument in node.args]
        m.keeps_undefined = bool(flags) and flags[0].is_const and not flags[0].term.data
        if m.keeps_undefined:
            m.record(events.KeepUndefined(), node)
    else:
        return name in words.CTX_BUILTINS or name == "save_for_backward"
    return True


def _saved_names(node: cst.Call, values: list[Value] | None) -> list[str | None]:
    if any(argument.star for argument in node.args):
        return [None] * len(values or ())
    return [a.value.value if isinstance(a.value, cst.Name) else None for a in node.args]


def _resolved_index(m: Machine, where: Value) -> Value:
    if isinstance(bounds := m.settled(where.term), slice):
        return Value(m.apply("slice", map(m.const, (bounds.start, bounds.stop, bounds.step))))
    return sizes.resolved(m, where)


def subscript(m: Machine, owner: Value, where: Value, node: cst.CSTNode) -> Value:
    m.use(owner, node)
    if m.sample and isinstance(owner, Items):
        where = _resolved_index(m, where)
    position = where.term.data if where.is_const and type(where.term.data) is int else None
    if owner.term.op == "needs_input_grad" and position is not None:
        if not m.handlers:
            m.record(events.NeedsGrad(position), node)
        if 0 <= position < len(m.path.inputs):
            return Value(m.terms.make("needs_grad", (m.path.inputs[position].born,)))
        return Value(m.terms.make("needs_grad", (), position))
    if key := key_name(where):
        is_stored = (owner.born.plain, key) in m.stored
        return read(m, owner, key, node) if is_stored else Value(m.apply("attribute", [owner], key))
    if owner in m.contents:
        m.release([owner], node)
    if not isinstance(owner, Items):
        return lengths.counted(tensors.index(m, owner, where), lengths.sliced(owner, where.term))
    items = items_of(owner)
    if where.term.op == "slice":
        bounds = where.term.args
        if items is None or not all(
            b.op == "const" and type(b.data) in (int, type(None)) for b in bounds
        ):
            rest = m.open_sequence(node, (owner, where), owner.is_list)
            return lengths.counted(rest, lengths.sliced(owner, where.term))
        part = slice(*(bound.data for bound in bounds))
        return m.sequence(items[part] if part.step != 0 else [], owner.is_list)
    if items is not None and position is not None:
        needed = position + 1 if position >= 0 else -position
        if owner.is_saved:
            m.fault(events.Unpack(len(items), needed, is_exact=False, names=[]), node)
        if needed <= len(items):
            return items[position]
        if m.sample:
            raise Raised
    # Which item this is stays unknown, so a write through it could reach any of them.
    m.release(items or (), node)
    return owner.element or m.unknown("item", (owner, where))
