"""Finds the definitions of a package that lead to a Function, the nearest first."""

from __future__ import annotations

import ast
import functools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gradlint.runtime.source.definitions import syntax_tree

_LEVELS = 3
_MOST = 12
_RULES = ("backward", "jvp", "vmap", "setup_context")
_NOT_LIBRARY = re.compile(
    r"(^|[._])(tests?|examples?|benchmarks?|bench|scripts?|demo|main|setup|train|fit|download|"
    r"save|load|export|plot)($|[._])"
)
"""What does more than compute is never called, and its modules are not imported."""


@dataclass(frozen=True)
class Caller:
    module: str
    definition: ast.FunctionDef
    owner: ast.ClassDef | None

    @property
    def name(self) -> str:
        return f"{self.owner.name}.{self.definition.name}" if self.owner else self.definition.name

    @property
    def guards(self) -> frozenset[str]:
        branches = [n for n in ast.walk(self.definition) if isinstance(n, (ast.If, ast.IfExp))]
        return frozenset(word for branch in branches for word in _words(branch.test))


def callers_of(module: str, names: set[str]) -> list[Caller]:
    """`names` are those under which `module` defines the Function."""
    found: dict[ast.FunctionDef, Caller] = {}
    wanted = [(name, "", module) for name in sorted(names)]
    for _ in range(_LEVELS):
        level = [caller for each in dict.fromkeys(wanted) for caller in _mentioning(*each)]
        level = [each for each in level if each.definition not in found]
        found |= {each.definition: each for each in level}
        wanted = [(*_called_as(each), each.module) for each in level[:_MOST]]
    return [
        each
        for each in found.values()
        if not (_is_function_class(each.owner) or _NOT_LIBRARY.search(each.definition.name))
    ][:_MOST]


def _called_as(caller: Caller) -> tuple[str, str]:
    """The name to look for, and one that the file must also have."""
    if caller.owner is None:
        return caller.definition.name, ""
    is_by_class = caller.definition.name in ("forward", "__init__", "__call__")
    is_by_class |= _is_function_class(caller.owner)
    return caller.owner.name if is_by_class else caller.definition.name, caller.owner.name


def _is_function_class(owner: ast.ClassDef | None) -> bool:
    return owner is not None and any(getattr(m, "name", "") in _RULES for m in owner.body)


def _mentioning(name: str, owner_name: str, home: str) -> Iterator[Caller]:
    for module, (path, text) in _sources(home).items():
        is_library = module == home or not _NOT_LIBRARY.search(module)
        if not (is_library and name in text and owner_name in text):
            continue
        tree, names = syntax_tree(path), {name}
        statements = list(_top_level(tree.body))
        # Another module may have a definition of its own with this name.
        if module != home and any(getattr(each, "name", "") == name for each in statements):
            continue
        for statement in statements:
            if isinstance(statement, ast.ImportFrom):
                names |= {each.asname or name for each in statement.names if each.name == name}
            elif isinstance(statement, ast.Assign) and names & _words(statement.value):
                names |= _words(statement.targets[0])
        for statement in statements:
            owner = statement if isinstance(statement, ast.ClassDef) else None
            for definition in owner.body if owner else [statement]:
                if isinstance(definition, ast.FunctionDef) and names & _words(definition):
                    yield Caller(module, definition, owner)


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, (ast.If, ast.Try)):
            fallbacks = [each for h in getattr(statement, "handlers", ()) for each in h.body]
            yield from _top_level([*statement.body, *fallbacks, *statement.orelse])
        else:
            yield statement


@functools.lru_cache(maxsize=4096)
def _words(tree: ast.AST) -> set[str]:
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(tree)}


@functools.cache
def _sources(module: str) -> dict[str, tuple[str, str]]:
    """The path and text of each module of its package, the nearest first."""
    package = module.partition(".")[0]
    own = getattr(sys.modules.get(module), "__file__", None)
    paths = {module: Path(own)} if own else {}
    for folder in map(Path, getattr(sys.modules.get(package), "__path__", ())):
        for path in sorted(folder.rglob("*.py")):
            parts = (package, *path.relative_to(folder).with_suffix("").parts)
            paths.setdefault(".".join(parts).removesuffix(".__init__"), path)
    parent = module.rpartition(".")[0]
    order = sorted(paths, key=lambda name: (name != module, not name.startswith(parent)))
    return {name: (str(paths[name]), _text_of(paths[name])) for name in order}


@functools.cache
def _text_of(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")
