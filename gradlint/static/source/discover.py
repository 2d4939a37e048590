"""Finds a file's Functions, its `torch.library` ops with a backward, and their call sites."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from gradlint.static.source.facts import last_name, nodes_near
from gradlint.static.source.module import SyntaxSite, spans_any
from gradlint.static.source.project import Assigned, Target
from gradlint.static.source.scope import Definition, Scope, dotted_name

_BASES = re.compile(r"torch\.autograd\.(?:function\.)?(?:Inplace)?Function")
_OP_DECORATORS = ("torch.library.custom_op", "torch.library.triton_op")
_ALIAS = re.compile(r"\b(\w+) *= *(?=([\w.]+)(?![\w.(]))")
_HARMLESS_BASES = ("abc.ABC", "typing.Generic", "builtins.object")


@dataclass(frozen=True)
class CallSite:
    scope: Scope
    call: ast.Call

    @property
    def count(self) -> int | None:
        """The number of arguments; None if a star hides it."""
        starred = any(isinstance(argument, ast.Starred) for argument in self.call.args)
        if starred or any(keyword.arg is None for keyword in self.call.keywords):
            return None
        return len(self.call.args) + len(self.call.keywords)

    def argument(self, index: int, name: str) -> ast.expr | None:
        """What the call passes for a parameter, by position or by keyword."""
        given = self.call.args[: index + 1]
        if any(isinstance(argument, ast.Starred) for argument in given):
            return None
        if index < len(given):
            return given[index]
        return next((each.value for each in self.call.keywords if each.arg == name), None)

    @property
    def site(self) -> SyntaxSite:
        span = self.scope.module.span(self.call)
        return SyntaxSite(span, span.node)


@dataclass
class FunctionDefinition:
    name: str
    scope: Scope
    """The class, or the function that implements the op."""
    forward: Scope | None
    setup_context: Scope | None
    backward: Scope | None
    jvp: Scope | None = None
    is_op: bool = False
    is_split: bool = False
    """Forward takes no ctx: the `setup_context` style."""
    is_complete: bool = True
    """False when a base or a method is defined in a way that cannot be read."""

    @property
    def qualified_name(self) -> str:
        return self.name if self.is_op else self.scope.qualified_name

    @property
    def intent_lines(self) -> list[int]:
        """The header lines on which a comment speaks for this Function, weakest first."""
        module = self.scope.module
        owners = module.project.ancestry(self.scope)[::-1]
        owners += [self.setup_context, self.backward] if self.is_op else []
        scopes = [each for each in owners if isinstance(each, Scope) and each.module is module]
        return [scope.node.lineno for scope in scopes if isinstance(scope.node, Definition)]

    def defines(self, name: str) -> bool:
        """Whether the class, or a base from the project, binds this name."""
        ancestry = [] if self.is_op else self.scope.module.project.ancestry(self.scope)
        return any(isinstance(each, Scope) and name in each.bindings for each in ancestry)

    @functools.cached_property
    def call_sites(self) -> list[CallSite]:
        """The `.apply` calls in the Function's own file, through aliases too."""
        if self.is_op or self.defines("apply") or getattr(self.scope.node, "decorator_list", None):
            return []
        return [site for site in self._nearby_calls if self._is_apply(site.scope, site.call.func)]

    @property
    def instantiations(self) -> list[CallSite]:
        """The calls of the class itself, in its own file."""
        calls = [] if self.is_op else self._nearby_calls
        return [site for site in calls if _meaning(site.scope, site.call.func) is self.scope]

    @functools.cached_property
    def _nearby_calls(self) -> list[CallSite]:
        *_, top = self.scope.visible()
        mentions = [top.module.lines[n - 1] for n in top.module.lines_with(self.name)]
        names = {self.name} | {
            alias
            for alias, meaning in _ALIAS.findall("\n".join(mentions))
            if meaning.endswith((self.name, f"{self.name}.apply"))
        }
        # Resolving any other callee on those lines would read modules for nothing.
        return [
            site
            for site in _calls_near(top, *names)
            if names.intersection((dotted_name(site.call.func) or "").split("."))
        ]

    def _is_apply(self, scope: Scope, callee: ast.expr) -> bool:
        if isinstance(callee, ast.Name) and isinstance(alias := _meaning(scope, callee), Assigned):
            scope, callee = alias
        if not isinstance(callee, ast.Attribute) or callee.attr != "apply":
            return False
        return _meaning(scope, callee.value) is self.scope


def find_functions(top: Scope) -> Iterator[FunctionDefinition]:
    for scope in _classes(top, top.module.lines_with("class ", "class\t", "class\\")):
        if definition := _function_class(scope):
            yield definition
    for site in _calls_near(top, "register_autograd"):
        if definition := _library_op(site):
            yield definition


def calls_of(function: Scope) -> list[CallSite]:
    """The calls, in its own file, of anything with the function's name."""
    name = getattr(function.node, "name", "")
    return [site for site in _calls_near(function, name) if last_name(site.call) == name]


def _classes(scope: Scope, class_lines: list[int]) -> Iterator[Scope]:
    for node in scope.statements:
        if isinstance(node, Definition) and spans_any(node, class_lines):
            if isinstance(node, ast.ClassDef):
                yield scope.child(node)
            yield from _classes(scope.child(node), class_lines)


def _function_class(scope: Scope) -> FunctionDefinition | None:
    assert isinstance(scope.node, ast.ClassDef)
    if not _could_be_function(scope, scope.node):
        return None
    project = scope.module.project
    ancestry = project.ancestry(scope)
    outside = [each for each in ancestry if not isinstance(each, Scope)]
    foreign = [each for each in outside if not _BASES.fullmatch(str(each))]
    if len(foreign) == len(outside):
        return None

    def method(name: str) -> Scope | None:
        return _function(project.member(scope, name))

    backward = method("backward") or method("vjp")
    definition = FunctionDefinition(
        scope.node.name, scope, method("forward"), method("setup_context"), backward, method("jvp")
    )
    definition.is_split = definition.defines("setup_context")
    definition.is_complete = all(each in _HARMLESS_BASES for each in foreign) and (
        definition.is_split == (definition.setup_context is not None)
    )
    return definition


def _could_be_function(scope: Scope, node: ast.ClassDef) -> bool:
    """Spares reading other files for the bases of every `nn.Module`."""
    if any(name in scope.bindings for name in ("backward", "vjp", "setup_context")):
        return True
    for forward in scope.bindings.get("forward", ()):
        if isinstance(forward, ast.FunctionDef) and [a.arg for a in forward.args.args[:1]] != [
            "self"
        ]:
            return True
    *_, top = scope.visible()
    for name in (dotted_name(base) or "" for base in node.bases):
        local = not any(isinstance(each, tuple) for each in top.bindings.get(name, ()))
        if name.endswith("Function") or (
            local and "." not in name and "__init__" not in scope.bindings
        ):
            return True
    return False


def _library_op(site: CallSite) -> FunctionDefinition | None:
    scope, call = site.scope, site.call
    if not isinstance(call.func, ast.Attribute | ast.Name):
        return None
    arguments: list[ast.expr] = list(call.args)
    if _meaning(scope, call.func) != "torch.library.register_autograd":
        if not isinstance(call.func, ast.Attribute) or call.func.attr != "register_autograd":
            return None
        arguments.insert(0, call.func.value)
    given = dict(zip(("op", "backward"), arguments, strict=False))
    given |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
    if "op" not in given or "backward" not in given:
        return None
    forward = _implementation(scope, given["op"])
    if forward is None or (name := _op_name(forward)) is None:
        return None
    setup = _function(_meaning(scope, given["setup_context"])) if "setup_context" in given else None
    backward = _function(_meaning(scope, given["backward"]))
    readable = "**" not in given and ("setup_context" in given) == (setup is not None)
    return FunctionDefinition(
        name, forward, forward, setup, backward, is_op=True, is_split=True, is_complete=readable
    )


def _implementation(scope: Scope, op: ast.expr) -> Scope | None:
    if not isinstance(op, ast.Constant):
        return _function(_meaning(scope, op))
    functions = [scope.child(s) for s in scope.statements if isinstance(s, ast.FunctionDef)]
    return next((each for each in functions if _op_name(each) == op.value), None)


def _op_name(function: Scope) -> str | None:
    assert isinstance(function.node, ast.FunctionDef) and function.parent
    for decorator in function.node.decorator_list:
        if isinstance(decorator, ast.Call) and (
            _meaning(function.parent, decorator.func) in _OP_DECORATORS
        ):
            name = decorator.args[0] if decorator.args else None
            return str(name.value) if isinstance(name, ast.Constant) else function.node.name
    return None


def _meaning(scope: Scope, node: ast.expr) -> Target:
    name = dotted_name(node)
    return scope.module.project.resolve(scope, name) if name else None


def _function(target: Target) -> Scope | None:
    is_function = isinstance(target, Scope) and isinstance(target.node, ast.FunctionDef)
    return target if is_function and isinstance(target, Scope) else None


def _calls_near(top: Scope, *words: str) -> list[CallSite]:
    nearby = nodes_near(top, *words)
    return [CallSite(scope, node) for scope, node in nearby if isinstance(node, ast.Call)]


def only_raises(method: ast.AST) -> bool:
    """Whether a method is a placeholder: a `raise`, a `pass` or a docstring, and no more."""
    return all(
        isinstance(each, ast.Raise | ast.Pass)
        or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        for each in getattr(method, "body", ())
    )


def decorators_of(method: Scope | None) -> list[str]:
    """The last name of each decorator: `custom_fwd` for `@torch.amp.custom_fwd(...)`."""
    return [last_name(each) for each in getattr(method and method.node, "decorator_list", ())]


def name_site(definition: Scope) -> SyntaxSite:
    """The name in a `class` or `def` line."""
    assert isinstance(definition.node, Definition)
    span = definition.module.span(definition.node)
    return SyntaxSite(span, getattr(span.node, "name", span.node))
