"""One pass over a function's outline, which gives each name a term and joins the branches.

Launchers are long and branch often, so following them path by path would cost too much.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradlint.static.events import Phase
from gradlint.static.kernels.usage import KernelUsage, Place, strided_source
from gradlint.static.source.scope import Scope
from gradlint.static.terms import Term, TermTable


@dataclass
class HelperFrame:
    scope: Scope
    names: dict[str, Term]
    returned: list[Term] = field(default_factory=list)


class Walk:
    """Statements and expressions. A subclass says what a call does."""

    def __init__(self) -> None:
        self.usage, self.phase, self.make = KernelUsage(), Phase.FORWARD, TermTable().make
        self.ctx = self.make("ctx")
        self.frame: HelperFrame

    def call(self, node: ast.Call) -> Term:
        raise NotImplementedError

    def unknown(self, label: object, parts: Iterable[Term] = ()) -> Term:
        return self.make("opaque", tuple(parts), label)

    def join(self, options: Iterable[Term]) -> Term:
        distinct = list(dict.fromkeys(options))
        tensors = [each for each in distinct if each is not self.make("const")]
        if len(distinct) == 1:
            return distinct[0]
        if len(sources := set(map(strided_source, tensors))) == 1 and None not in sources:
            return self.make("view", tuple(tensors))
        if {each.op for each in distinct} == {"tuple"} and len(
            {len(t.args) for t in distinct}
        ) == 1:
            columns = zip(*(each.args for each in distinct), strict=True)
            return self.make("tuple", tuple(map(self.join, columns)))
        return self.unknown("either", distinct)

    def run(self, body: list[ast.stmt]) -> bool:
        """Whether control may get past the end."""
        return all(map(self._statement, body))

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    self._assign(target, value)
            case ast.AnnAssign(value=ast.expr() as given):
                self._assign(node.target, self.evaluate(given))
            case ast.AugAssign():
                self._assign(node.target, self._binary(node.target, node.op, node.value))
            case ast.Expr():
                self.evaluate(node.value)
            case ast.Assert():
                self._test(node.test, is_required=True)
            case ast.Return():
                self.frame.returned.append(self.evaluate(node.value))
                return False
            case ast.Raise():
                return False
            case ast.If():
                arms = [node.body, node.orelse]
                raises = any(isinstance(each, ast.Raise) for arm in arms for each in arm)
                holds = self._test(node.test, is_required=raises)
                return self._branches(arms if holds is None else [arms[not holds]])
            case ast.For():
                self._assign(node.target, self.unknown(node, [self.evaluate(node.iter)]))
                self._branches([node.body, []])
            case ast.While():
                self._test(node.test)
                self._branches([node.body, []])
            case ast.With():
                for item in node.items:
                    self._assign(item.optional_vars, self.evaluate(item.context_expr))
                return self.run(node.body)
            case ast.Try():
                arms = [node.body + node.orelse, *(handler.body for handler in node.handlers)]
                return self._branches(arms) & self.run(node.finalbody)
            case ast.Match():
                self._test(node.subject)
                self._branches([*(case.body for case in node.cases), []])
            case ast.FunctionDef():
                self.frame.names[node.name] = self.make("closure", (), (node, self.frame.scope))
        return True

    def _branches(self, arms: list[list[ast.stmt]]) -> bool:
        frame, before, after = self.frame, self.frame.names, []
        for arm in arms:
            frame.names = dict(before)
            if self.run(arm):
                after.append(frame.names)
        for names in after[:-1]:
            for name, value in names.items():
                if after[-1].setdefault(name, value) is not value:
                    after[-1][name] = self.join([value, after[-1][name]])
        frame.names = after[-1] if after else before
        return bool(after)

    def _test(self, node: ast.expr, is_required: bool = False) -> bool | None:
        condition = self.evaluate(node)
        self.usage.conditions.append(condition)
        if is_required:
            self.usage.requirements.append(condition)
        return bool(condition.data) if condition.op == "const" else None

    def _assign(self, target: ast.expr | None, value: Term) -> None:
        match target:
            case ast.Name():
                self.frame.names[target.id] = value
            case ast.Starred():
                self._assign(target.value, value)
            case ast.Tuple() | ast.List():
                fits = len(value.args) == len(target.elts)
                for index, each in enumerate(target.elts):
                    self._assign(each, self._item(value, self.make("const", (), index), fits))
            case ast.Attribute() if self.evaluate(target.value) is self.ctx:
                if target.attr in self.usage.stored:
                    value = self.join([self.usage.stored[target.attr][0], value])
                self.usage.stored[target.attr] = value, Place(self.frame.scope, target)
            case ast.Subscript(value=ast.Name(id=name)) if name in self.frame.names:
                self.evaluate(target.slice)
                if not strided_source(owner := self.frame.names[name]):
                    self.frame.names[name] = self.unknown(target, [owner, value])

    def _item(self, owner: Term, index: Term, is_aligned: bool = True) -> Term:
        if owner.op == "tuple" and is_aligned and type(index.data) is int and index.op == "const":
            has_star = any(each.op == "star" for each in owner.args)
            if not has_star and -len(owner.args) <= index.data < len(owner.args):
                return owner.args[index.data]
        if owner.op == "meta":
            return self.make("parameter", (), index.data)
        return self.make(owner.op if owner.op in ("stride", "shape") else "item", (owner, index))

    def _binary(self, left: ast.expr, op: ast.operator, right: ast.expr) -> Term:
        term = self.make(type(op).__name__, (self.evaluate(left), self.evaluate(right)))
        if isinstance(op, ast.Mod | ast.BitAnd):
            self.usage.remainders.append(term)
        elif isinstance(op, ast.Mult):
            # `size // block * block` is where the remainder starts.
            quotients = [each for each in term.args if each.op == "FloorDiv"]
            self.usage.remainders += [each for each in quotients if each.args[1] in term.args]
        return term

    def evaluate_all(self, nodes: Iterable[ast.expr]) -> tuple[Term, ...]:
        found: list[Term] = []
        for term in map(self.evaluate, nodes):
            is_spread = term.op == "star" and term.args[0].op == "tuple"
            found += term.args[0].args if is_spread else [term]
        return tuple(found)

    def evaluate(self, node: ast.expr | None) -> Term:
        match node:
            case ast.Name():
                return self.frame.names.get(node.id) or self._global(node.id)
            case ast.Constant() | None:
                return self.make("const", (), node and node.value)
            case ast.Call():
                return self.call(node)
            case ast.Attribute():
                return self._attribute(self.evaluate(node.value), node.attr)
            case ast.BinOp():
                return self._binary(node.left, node.op, node.right)
            case ast.Tuple() | ast.List():
                return self.make("tuple", self.evaluate_all(node.elts))
            case ast.Starred():
                return self.make("star", (self.evaluate(node.value),))
            case ast.Subscript():
                return self._item(self.evaluate(node.value), self.evaluate(node.slice))
            case ast.IfExp():
                holds, arms = self._test(node.test), [node.body, node.orelse]
                return self.join(map(self.evaluate, arms if holds is None else [arms[not holds]]))
            case ast.Compare():
                sides = self.evaluate_all([node.left, *node.comparators])
                self.usage.conditions.append(self.make(type(node.ops[0]).__name__, sides))
                return self.usage.conditions[-1]
            case ast.Lambda():
                return self.make("closure", (), (node, self.frame.scope))
            case ast.NamedExpr():
                self._assign(node.target, value := self.evaluate(node.value))
                return value
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                return self._comprehension(node, node.generators)
        parts = [self.evaluate(n) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]
        if isinstance(node, ast.UnaryOp) and parts[0].op == "const":
            if isinstance(node.op, ast.Not):
                return self.make("const", (), not parts[0].data)
            if isinstance(node.op, ast.USub) and isinstance(parts[0].data, int | float):
                return self.make("const", (), -parts[0].data)
        return self.unknown(type(node), parts)

    def _comprehension(self, node: ast.expr, loops: list[ast.comprehension]) -> Term:
        outer = self.frame.names
        self.frame.names = dict(outer)
        for loop in loops:
            self._assign(loop.target, self.unknown("each", [self.evaluate(loop.iter)]))
        parts = [self.evaluate(n) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]
        self.frame.names = outer
        return self.unknown(node, parts)

    def _global(self, name: str) -> Term:
        *_, top = self.frame.scope.visible()
        match top.bindings.get(name):
            case [ast.Constant(value=int() | float() as value)] if not isinstance(value, bool):
                return self.make("const", (), value)
        return self.make("global", (), name)

    def _attribute(self, owner: Term, name: str) -> Term:
        if owner is self.ctx:
            if name in ("saved_tensors", "saved_variables"):
                value = self.join(self.usage.saved)
            else:
                value = self.usage.stored.get(name, [self.unknown(name)])[0]
            if self.phase is Phase.BACKWARD:
                self.usage.recalled.append(value)
            return value
        if name in ("T", "mT", "data"):
            return self.make("view", (owner,), name)
        return self.make("shape" if name == "shape" else "attribute", (owner,), name)
