"""Resolves names across files. It reads imports from disk, so that the answer for a file does not
depend on which other files are being checked."""

from __future__ import annotations

import ast
import builtins
import contextlib
import os
import sys
import tokenize
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gradlint.static.source.module import Module
from gradlint.static.source.scope import Binding, Definition, Import, Scope, dotted_name

_KNOWN_BY_NAME = sys.stdlib_module_names | {"torch", "numpy", "triton"}
_MAX_HOPS = 24


class Assigned(NamedTuple):
    """The one expression that a name is ever bound to."""

    scope: Scope
    value: ast.expr


class Package(NamedTuple):
    """A module or package on disk, by its path without `.py`."""

    stem: str


Target = str | Scope | Assigned | Package | None
"""What a name means: a dotted name from outside the project, a class or function, an assignment,
a module, or None if unknown."""


class Project:
    def __init__(self, unsaved: Mapping[str, str] | None = None) -> None:
        self._unsaved = unsaved or {}
        self._scopes: dict[str, Scope | None] = {}
        self._resolved: dict[tuple[Scope, str], Target] = {}
        self._roots: dict[tuple[str, str], str | None] = {}
        self._files: dict[str, str] = {}
        self._hops = 0

    @property
    def paths(self) -> frozenset[str]:
        """The files that it has read, or tried to."""
        return frozenset(self._scopes)

    def module_from(self, path: str, text: str) -> Scope:
        scope = self._scopes.get(path)
        if scope is None or scope.module.text != text:
            module = Module(self, path, _module_name(path), text)
            scope = self._scopes[path] = Scope(module, module.tree, None)
        return scope

    @contextlib.contextmanager
    def trying(self, path: str, text: str) -> Iterator[Scope]:
        """The module with another text, which later imports of it must not see."""
        scopes, resolved = dict(self._scopes), dict(self._resolved)
        try:
            yield self.module_from(path, text)
        finally:
            self._scopes |= scopes
            self._resolved = resolved

    def resolve(self, scope: Scope, dotted: str) -> Target:
        """What a dotted name means when used in `scope`."""
        key = (scope, dotted)
        if key not in self._resolved and self._hops < _MAX_HOPS:
            # A name that is defined through itself finds this None.
            self._resolved[key] = None
            self._hops += 1
            owner, _, name = dotted.rpartition(".")
            self._resolved[key] = (
                self.member(self.resolve(scope, owner), name) if owner else self._name(scope, name)
            )
            self._hops -= 1
        return self._resolved.get(key)

    def member(self, owner: Target, name: str) -> Target:
        if isinstance(owner, str):
            return f"{owner}.{name}"
        if isinstance(owner, Package):
            stem = os.path.join(owner.stem, name)
            scope = self._load(owner.stem)
            found = scope and self.resolve(scope, name)
            return found or (Package(stem) if _exists(stem) else None)
        if isinstance(owner, Scope) and isinstance(owner.node, ast.ClassDef):
            for ancestor in self.ancestry(owner):
                if not isinstance(ancestor, Scope):
                    return None
                if name in ancestor.bindings:
                    return self.resolve(ancestor, name)
        return None

    def ancestry(self, cls: Scope, depth: int = 0) -> list[Target]:
        """The class and its ancestors in lookup order, with None for a base that is unknown."""
        order: list[Target] = [cls]
        for base in getattr(cls.node, "bases", ()):
            name = dotted_name(base.value if isinstance(base, ast.Subscript) else base)
            target = self.resolve(cls.parent, name) if name and cls.parent else None
            if not isinstance(target, Scope):
                order.append(target if isinstance(target, str) else None)
            elif target is not cls and depth < _MAX_HOPS:
                inherited = self.ancestry(target, depth + 1)
                order = [each for each in order if each not in inherited] + inherited
        return order

    def _name(self, scope: Scope, name: str) -> Target:
        for outer in scope.visible():
            if bindings := outer.bindings.get(name):
                imports = [binding for binding in bindings if isinstance(binding, Import)]
                # `try: import x / except ImportError: x = None` means the import.
                if imports and all(b in imports or _is_placeholder(b) for b in bindings):
                    bindings = list(imports)
                targets = {self._target(outer, binding) for binding in bindings}
                return targets.pop() if len(targets) == 1 else None
        if hasattr(builtins, name):
            return f"builtins.{name}"
        *_, top = scope.visible()
        for star in top.bindings.get("*", ()):
            assert isinstance(star, Import)
            source = self._import(top.module, Import(star.dotted[:-1].rstrip("."), star.level))
            offers = isinstance(source, Package) or (source, name) == ("torch.autograd", "Function")
            if offers and (found := self.member(source, name)):
                return found
        return None

    def _target(self, scope: Scope, binding: Binding) -> Target:
        if isinstance(binding, Import):
            return self._import(scope.module, binding)
        if isinstance(binding, Definition):
            return scope.child(binding)
        if binding is None:
            return None
        alias = dotted_name(binding)
        return (alias and self.resolve(scope, alias)) or Assigned(scope, binding)

    def _import(self, module: Module, binding: Import) -> Target:
        folder, names = os.path.dirname(module.path), binding.dotted.split(".")
        if binding.level:
            if module.name.partition(".")[0] == "torch":
                package = _module_name(os.path.join(folder, "_.py")).split(".")[: -binding.level]
                return ".".join(package + names)
            for _ in range(binding.level - 1):
                folder = os.path.dirname(folder)
        elif (root := self._root_of(names[0], folder)) is None:
            return binding.dotted
        else:
            folder = root
        for name in names[:-1]:
            folder = os.path.join(folder, name)
        if not binding.dotted:
            return Package(folder)
        if len(names) == 1 and not binding.level:
            return Package(os.path.join(folder, names[0]))
        return self.member(Package(folder), names[-1])

    def _root_of(self, name: str, folder: str) -> str | None:
        """The nearest folder, at or above this one, from which `import name` could work."""
        if name in _KNOWN_BY_NAME:
            return None
        if (name, folder) not in self._roots:
            parent = os.path.dirname(folder)
            in_package = os.path.exists(os.path.join(folder, "__init__.py"))
            if not in_package and _exists(os.path.join(folder, name)):
                self._roots[name, folder] = folder
            else:
                self._roots[name, folder] = (
                    self._root_of(name, parent) if parent != folder else None
                )
        return self._roots[name, folder]

    def _load(self, stem: str) -> Scope | None:
        if (path := self._files.get(stem)) is None:
            file, package = stem + ".py", os.path.join(stem, "__init__.py")
            path = self._files[stem] = file if os.path.isfile(file) else package
        if path not in self._scopes:
            try:
                self.module_from(path, self._read(path))
            except (OSError, SyntaxError, UnicodeError):
                self._scopes[path] = None
        return self._scopes[path]

    def _read(self, path: str) -> str:
        if path in self._unsaved:
            return self._unsaved[path]
        with tokenize.open(path) as file:
            return file.read()


def _is_placeholder(binding: Binding) -> bool:
    if isinstance(binding, ast.Name):
        return binding.id == "object"
    return isinstance(binding, ast.Constant) and binding.value is None


def _exists(stem: str) -> bool:
    return os.path.isdir(stem) or os.path.isfile(stem + ".py")


def _module_name(path: str) -> str:
    folder, file = os.path.split(path)
    parts = [] if file == "__init__.py" else [os.path.splitext(file)[0]]
    while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.basename(folder):
        folder, package = os.path.split(folder)
        parts.insert(0, package)
    return ".".join(parts)
