"""Follows forward and backward through their helpers, and records the calls of kernels."""

from __future__ import annotations

import ast

from gradlint.core.conventions import LAYOUT_FUNCTIONS
from gradlint.static.events import Phase
from gradlint.static.kernels import reach
from gradlint.static.kernels.body import KernelBody
from gradlint.static.kernels.usage import KernelCall, KernelUsage, Place, leaves, strided_source
from gradlint.static.kernels.walk import HelperFrame, Walk
from gradlint.static.source.discover import FunctionDefinition, decorators_of
from gradlint.static.source.scope import Scope, dotted_name
from gradlint.static.terms import Term

MAX_HELPERS = 200

# Each returns a view when it can: even `reshape(-1)` keeps the zero stride of an expanded tensor.
_VIEWS = {"view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze", "detach"}
_VIEWS |= {"t", "transpose", "permute", "to", "type", "type_as", "float", "half", "bfloat16"}
_CONTAINER_METHODS = {*dir(dict), *dir(list), *dir(set), "format", "debug", "info"}

Arguments = tuple[Term, ...]
Keywords = dict[str, Term]


def follow(definition: FunctionDefinition) -> KernelUsage:
    walk = _Calls()
    forward, setup, backward = definition.forward, definition.setup_context, definition.backward
    if forward is None:
        return walk.usage
    ctx = () if definition.is_split else (walk.ctx,)
    walk.usage.inputs = _parameters(forward)[len(ctx) :]
    inputs = tuple(walk.make("input", (), slot) for slot in range(len(walk.usage.inputs)))
    output = walk.enter(forward, (*ctx, *inputs), {})
    if setup:
        walk.enter(setup, (walk.ctx, walk.make("tuple", inputs), output), {})
    if backward:
        walk.phase, walk.usage.incoming = Phase.BACKWARD, _parameters(backward)[1:]
        incoming = [walk.make("grad", (), slot) for slot in range(len(walk.usage.incoming))]
        walk.enter(backward, (walk.ctx, *incoming), {})
    return walk.usage


def _parameters(function: Scope) -> list[str]:
    assert isinstance(function.node, ast.FunctionDef)
    listed = [*function.node.args.posonlyargs, *function.node.args.args]
    return [each.arg for each in listed]["classmethod" in decorators_of(function) :]


def _by_name(names: list[str], args: Arguments, keywords: Keywords) -> dict[str | int, Term]:
    """After a star, only the arguments that end the list can be named, by counting back."""
    stars = [index for index, each in enumerate(args) if each.op == "star"]
    first, last = (stars[0], stars[-1]) if stars else (len(args), len(args))
    free = [name for name in names if name not in keywords]
    bound: dict[str | int, Term] = {}
    for index, value in enumerate(args):
        slot = index if index < first else index + len(free) - len(args)
        is_known = (index < first or index > last) and 0 <= slot < len(free)
        bound[free[slot] if is_known and free[slot] not in bound else index] = value
    bound.update(keywords.items())
    return bound


class _Calls(Walk):
    def __init__(self) -> None:
        super().__init__()
        self._callers: list[Place] = []
        self._entered = 0
        self._bodies: dict[Scope, KernelBody] = {}

    def enter(self, function: Scope, args: Arguments, keywords: Keywords) -> Term:
        assert isinstance(function.node, ast.FunctionDef)
        if reach.may_make_contiguous(function):
            given = [each for each in (*args, *keywords.values()) if strided_source(each)]
            args = tuple(self._guarded(each) if each in given else each for each in args)
            keywords = {k: self._guarded(v) if v in given else v for k, v in keywords.items()}
        return self._run(function, function.node, _parameters(function), args, keywords, {})

    def _guarded(self, value: Term) -> Term:
        return self.make("guarded", (value,))

    def _run(
        self,
        scope: Scope,
        node: ast.FunctionDef | ast.Lambda,
        listed: list[str],
        args: Arguments,
        keywords: Keywords,
        outer: dict[str, Term],
    ) -> Term:
        caller, self.frame = getattr(self, "frame", None), HelperFrame(scope, dict(outer))
        given, signature = (*args, *keywords.values()), node.args
        is_exact = all(each.op != "star" for each in given)
        defaults: dict[str, ast.expr | None] = dict(
            zip(listed[::-1], signature.defaults[::-1], strict=False)
        )
        defaults.update(
            zip((a.arg for a in signature.kwonlyargs), signature.kw_defaults, strict=True)
        )
        bound = _by_name(listed if is_exact else [], args, keywords)
        for name in (*listed, *(each.arg for each in signature.kwonlyargs)):
            default = defaults.get(name) if is_exact else None
            self.frame.names[name] = bound.get(name) or (
                self.evaluate(default) if default else self.unknown(name, given)
            )
        for star in filter(None, (signature.vararg, signature.kwarg)):
            self.frame.names[star.arg] = self.unknown(star, given)
        self.usage.ctx_escapes |= self.ctx in given and self.ctx not in self.frame.names.values()
        if isinstance(node, ast.Lambda):
            self.frame.returned.append(self.evaluate(node.body))
        else:
            self.run(node.body)
        result, self.frame = self.join(self.frame.returned), caller or self.frame
        return result

    def call(self, node: ast.Call) -> Term:
        args = self.evaluate_all(node.args)
        keywords = {each.arg or "**": self.evaluate(each.value) for each in node.keywords}
        if "**" in keywords:
            keywords["**"] = self.make("star", (keywords["**"],))
        given, scope = (*args, *keywords.values()), self.frame.scope
        name = dotted_name(node.func) or ""
        if isinstance(node.func, ast.Subscript):
            return self._launch(node, node.func, args, keywords)
        if name and name.partition(".")[0] not in self.frame.names:
            target = scope.module.project.resolve(scope, name)
            if isinstance(target, Scope) and reach.is_helper(target):
                if result := self._helper(node, target, args, keywords):
                    return result
            elif reach.is_extension(scope, name) and name not in LAYOUT_FUNCTIONS:
                return self._extension(node, name, args, keywords)
            elif isinstance(target, str) and target.removeprefix("torch.") in _VIEWS and args:
                return self.make("view", args, name)
            elif target == "builtins.divmod":
                self.usage.remainders.append(self.make("Mod", args))
            if not str(target).startswith("builtins.") and self._has_pointer(given):
                return self._extension(node, name, args, keywords)
        elif isinstance(node.func, ast.Attribute):
            return self._method(node, node.func, args, keywords)
        elif (callee := self.evaluate(node.func)).op == "closure":
            if result := self._closure(callee, args, keywords):
                return result
        elif self._has_pointer(given):
            return self._extension(node, name or "kernel", args, keywords)
        self.usage.ctx_escapes |= self.ctx in given
        result = self.make("call", given, name.rpartition(".")[2])
        if name in LAYOUT_FUNCTIONS:
            self.usage.conditions += [self.make("stride", (each,)) for each in given]
        return result

    def _has_pointer(self, given: Arguments) -> bool:
        return any(leaf.op == "data_ptr" for each in given for leaf in leaves(each))

    def _helper(
        self, node: ast.Call, helper: Scope, args: Arguments, keywords: Keywords
    ) -> Term | None:
        if len(self._callers) >= reach.MAX_DEPTH or self._entered >= MAX_HELPERS:
            return None
        self._entered += 1
        self._callers.append(Place(self.frame.scope, node))
        result = self.enter(helper, args, keywords)
        self._callers.pop()
        return result

    def _closure(self, closure: Term, args: Arguments, keywords: Keywords) -> Term | None:
        node, scope = closure.data
        if scope is not self.frame.scope or self._entered >= MAX_HELPERS:
            return None
        self._entered += 1
        listed = [each.arg for each in node.args.args]
        outer = {name: value for name, value in self.frame.names.items() if value is not closure}
        return self._run(scope, node, listed, args, keywords, outer)

    def _method(
        self, node: ast.Call, func: ast.Attribute, args: Arguments, keywords: Keywords
    ) -> Term:
        owner, name, given = self.evaluate(func.value), func.attr, (*args, *keywords.values())
        self.usage.ctx_escapes |= self.ctx in given
        if owner is self.ctx and name == "save_for_backward":
            self.usage.saved.append(self.make("tuple", args))
        elif name in _VIEWS and "memory_format" not in keywords:
            return self.make("view", (owner, *given), name)
        elif name == "is_contiguous":
            self.usage.conditions.append(self.make("stride", (owner,)))
        elif name == "stride":
            self.usage.strides.append(self.make("stride", (owner, *given)))
            return self.usage.strides[-1]
        elif name in ("data_ptr", "size", "numel"):
            return self.make("shape" if name == "size" else name, (owner, *given))
        elif name in _CONTAINER_METHODS:
            if isinstance(func.value, ast.Name) and name in (
                "append",
                "extend",
                "update",
                "insert",
            ):
                self.frame.names[func.value.id] = self.unknown(node, (owner, *given))
        elif self._has_pointer(given):
            return self._extension(node, name, args, keywords)
        return self.make("call", (owner, *given), name)

    def _extension(self, node: ast.Call, name: str, args: Arguments, keywords: Keywords) -> Term:
        return self._record(node, name, _by_name([], args, keywords))

    def _launch(
        self, node: ast.Call, func: ast.Subscript, args: Arguments, keywords: Keywords
    ) -> Term:
        kernel, scope = func.value, self.frame.scope
        if isinstance(kernel, ast.Call) and kernel.args:  # `wrap_triton(kernel)[grid]`
            kernel = kernel.args[0]
        name, grid = dotted_name(kernel) or "kernel", self.evaluate(func.slice)
        target, body = scope.module.project.resolve(scope, name), None
        if grid.op == "closure":
            grid = self._closure(grid, (self.make("meta"),), {}) or grid
        if isinstance(target, Scope) and reach.is_helper(target):
            body = self._bodies.setdefault(target, KernelBody(target))
        elif grid.op != "tuple":  # A table of functions.
            self.usage.ctx_escapes |= self.ctx in args
            return self.unknown(node, (*args, *keywords.values()))
        arguments = _by_name(body.parameters if body else [], args, keywords)
        if body and all(each.op != "star" for each in arguments.values()):
            for parameter, default in body.defaults.items():
                arguments.setdefault(parameter, self.make("const", (), default))
        return self._record(node, name, arguments, grid, body)

    def _record(
        self,
        node: ast.Call,
        name: str,
        arguments: dict[str | int, Term],
        grid: Term | None = None,
        body: KernelBody | None = None,
    ) -> Term:
        origin = Place(self.frame.scope, node)
        site = self._callers[0] if self._callers else origin
        self.usage.ctx_escapes |= self.ctx in arguments.values()
        self.usage.calls.append(KernelCall(name, self.phase, site, origin, arguments, grid, body))
        return self.unknown(node)
