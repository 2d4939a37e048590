"""Reads the targets' source, to learn which modules are worth importing and what they define."""

from __future__ import annotations

import ast
import collections
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gradlint.core.findings import display_path
from gradlint.discover.naming import Source
from gradlint.discover.targets import Target
from gradlint.static import filter
from gradlint.static.source.discover import FunctionDefinition, find_functions, only_raises
from gradlint.static.source.project import Project
from gradlint.static.source.scope import Definition, Scope, dotted_name

_PROGRAMS = ("setup.py", "__main__.py")
_REGISTRATION = re.compile(rb"register_autograd\s*\(|[\"']Autograd(?:CPU|CUDA)?[\"']")
_MADE_BY_TYPE = re.compile(rb"\btype\([^()]*,\s*\([\w.]*Function,")
_LOCALS = "<locals>."


@dataclass
class Survey:
    """A module to import."""

    source: Source
    prefix: str
    """What its Functions' keys start with: the module's name, unless another has it too."""
    expected: dict[str, str] = field(default_factory=dict)
    """What its source defines, each with the reason to give if the import does not."""
    is_whole: bool = False
    attributes: dict[str, str] = field(default_factory=dict)
    """The names that were asked for, each with its target."""
    refusal: str | None = None
    """Why it is not imported after all."""


def survey(targets: Sequence[Target]) -> list[Survey]:
    whole = {s.path: s for target in targets if not target.attribute for s in target.sources}
    named = {target.sources[0].path for target in targets if target.is_single}
    reader = _Reader()
    surveys = {
        path: Survey(whole[path], whole[path].module, expected, is_whole=True)
        for path, expected in reader.definitions_in(list(whole.values())).items()
    }
    for target in targets:
        if target.attribute:
            (source,) = target.sources
            fresh = Survey(source, source.module, reader.definitions_of(source) or {})
            surveys.setdefault(source.path, fresh).attributes[target.attribute] = target.text
    uses = collections.Counter(each.source.module for each in surveys.values())
    for path, each in surveys.items():
        if uses[each.source.module] > 1:
            each.prefix = ".".join(re.findall(r"[^./\\]+", display_path(path).removesuffix(".py")))
        if os.path.basename(path) in _PROGRAMS and path not in named:
            each.refusal = f"{display_path(path)} is a program; name that file to have it imported"
    return sorted(surveys.values(), key=lambda each: (each.source.root or "", each.source.module))


class _Reader:
    def __init__(self) -> None:
        self._project = Project()
        self._makers: dict[Scope, str] = {}
        """The Functions, and the functions that make one or register an op, with their names."""

    def definitions_in(self, sources: list[Source]) -> dict[str, dict[str, str]]:
        found = {s.path: each for s in sources if (each := self.definitions_of(s)) is not None}
        rest = [source for source in sources if source.path not in found]
        return found | {source.path: {} for source in rest if self._uses_maker(source)}

    def definitions_of(self, source: Source) -> dict[str, str] | None:
        """None if the module has nothing to import it for."""
        if not source.path.endswith(".py"):
            return {}
        try:
            data = filter.read(source.path)
            is_dynamic = b"autograd" in data and bool(_MADE_BY_TYPE.search(data))
            if not (is_dynamic or filter.may_define_functions(data) or _REGISTRATION.search(data)):
                return None
            top = self._parse(source.path, data)
            found = dict(self._functions(top, source.module))
            registers = list(self._registrations(top, data))
        except (OSError, SyntaxError, UnicodeError, RecursionError):
            return {}  # Importing it will name the fault.
        found |= {name: _not_defined(scope) for name, scope in registers if name}
        return found if found or registers or is_dynamic else None

    def _parse(self, path: str, data: bytes) -> Scope:
        return self._project.module_from(path, importlib.util.decode_source(data))

    def _functions(self, top: Scope, module: str) -> Iterator[tuple[str, str]]:
        known = {each.scope: each for each in find_functions(top)}
        yield from ((each.name, _not_defined(scope)) for scope, each in known.items() if each.is_op)
        for scope in _scopes(top):
            if not isinstance(scope.node, ast.ClassDef):
                continue
            if scope not in known and not _looks_like_function(scope, scope.node):
                continue
            self._note_maker(scope)
            if scope not in known or _is_concrete(known[scope]):
                inner = scope.qualified_name.removeprefix(f"{top.module.name}.")
                yield f"{module}.{inner.replace(_LOCALS, '')}", _not_defined(scope)

    def _note_maker(self, scope: Scope) -> None:
        for each in scope.visible():
            if isinstance(each.node, Definition):
                self._makers[each] = each.node.name

    def _registrations(self, top: Scope, data: bytes) -> Iterator[tuple[str | None, Scope]]:
        """Each call that gives an op a backward, with the op's name if that is spelt out."""
        for statement in top.node.body if _REGISTRATION.search(data) else ():
            scope = top.child(statement) if isinstance(statement, Definition) else top
            for call in _calls(statement):
                callee = (dotted_name(call.func) or "").rpartition(".")[2]
                values = [*call.args, *(keyword.value for keyword in call.keywords)]
                texts = [str(each.value) for each in values if isinstance(each, ast.Constant)]
                is_kernel = callee in ("impl", "Library") and "Autograd" in " ".join(texts)
                if callee == "register_autograd" or is_kernel:
                    self._note_maker(scope)
                    yield next((text for text in texts if "::" in text), None), scope

    def _uses_maker(self, source: Source) -> bool:
        """Whether importing it subclasses a Function, or calls what makes one."""
        try:
            data = filter.read(source.path)
            if not any(name.encode() in data for name in set(self._makers.values())):
                return False
            top = self._parse(source.path, data)
        except (OSError, SyntaxError, UnicodeError):
            return False
        names = map(dotted_name, _used_on_import(top))
        return any(name and self._project.resolve(top, name) in self._makers for name in names)


def _used_on_import(top: Scope) -> Iterator[ast.expr]:
    """The bases, decorators and callees of a module's own statements."""
    guards = [n for n in top.node.body if isinstance(n, ast.If) and "__main__" in ast.dump(n.test)]
    for node in top.statements:
        if any(guard.lineno <= node.lineno <= (guard.end_lineno or 0) for guard in guards):
            continue
        if isinstance(node, Definition):
            used = [*node.decorator_list, *getattr(node, "bases", ())]
            yield from (each.func if isinstance(each, ast.Call) else each for each in used)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.Expr):
            yield from (call.func for call in _calls(node))


def _is_concrete(function: FunctionDefinition) -> bool:
    methods = {"forward": function.forward, "backward": function.backward}
    return all(
        not only_raises(method.node)
        if method
        else function.defines(name) or not function.is_complete
        for name, method in methods.items()
    )


def _calls(node: ast.AST) -> Iterator[ast.Call]:
    return (each for each in ast.walk(node) if isinstance(each, ast.Call))


def _scopes(scope: Scope) -> Iterator[Scope]:
    for node in scope.statements:
        if isinstance(node, Definition):
            yield scope.child(node)
            yield from _scopes(scope.child(node))


def _looks_like_function(scope: Scope, node: ast.ClassDef) -> bool:
    """For a class whose base is in another package, or is chosen when the module runs."""
    return bool(node.bases) and any(
        isinstance(method, ast.FunctionDef)
        and any(first.arg.endswith("ctx") for first in method.args.args[:1])
        and not only_raises(method)
        for method in scope.bindings.get("backward", ())
    )


def _not_defined(scope: Scope) -> str:
    for outer in reversed(list(scope.visible())):
        is_op = outer is scope and bool(getattr(scope.node, "decorator_list", None))
        if isinstance(outer.node, ast.FunctionDef | ast.AsyncFunctionDef) and not is_op:
            return f"it is defined inside `{outer.node.name}()`, so it exists only while that runs"
    return "importing its module did not define it: it is in a branch that was not taken"
