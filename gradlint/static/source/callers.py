"""What the callers in a Function's own file show about how it is used."""

from __future__ import annotations

import ast
from collections.abc import Collection

from gradlint.core import conventions
from gradlint.static.source.discover import CallSite, FunctionDefinition, calls_of
from gradlint.static.source.facts import last_name
from gradlint.static.source.scope import Scope, dotted_name

_REPEATS = (ast.For, ast.While, ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp)
_MAX_WRAPPERS = 3


def is_made_for_each_call(definition: FunctionDefinition, slot: int, name: str) -> bool:
    """Every caller passes an object that it has just made, and passes it only once."""
    sites = definition.call_sites
    for site in sites:
        passed = site.argument(slot, name)
        made = site.scope.bindings.get(passed.id, []) if isinstance(passed, ast.Name) else [passed]
        if not made or not all(_is_new_object(each) for each in made):
            return False
        if isinstance(passed, ast.Name):
            neighbours = [each.argument(slot, name) for each in sites if each.scope is site.scope]
            uses = sum(each is not None and dotted_name(each) == passed.id for each in neighbours)
            loops = [node for node in _around(site) if isinstance(node, _REPEATS)]
            if uses > len(made) or (loops and set(ast.walk(loops[0])).isdisjoint(made)):
                return False
    return bool(sites)


def _is_new_object(node: object) -> bool:
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.Dict)
    callee = last_name(node)
    return conventions.is_class(callee) or callee in ("dict", "copy", "deepcopy")


def uses_outputs_together(definition: FunctionDefinition, outputs: Collection[int]) -> bool:
    """Nothing outside the file is meant to call it, and no caller parts these outputs."""
    sites = definition.call_sites
    is_private = _is_private(definition.scope) or all(_is_private(each.scope) for each in sites)
    return bool(sites) and is_private and all(_keeps_together(each, outputs) for each in sites)


def _keeps_together(site: CallSite, outputs: Collection[int], depth: int = 0) -> bool:
    parent, is_private = _around(site)[0], _is_private(site.scope)
    if isinstance(parent, ast.Return):
        if not is_private or depth == _MAX_WRAPPERS:
            return False
        return all(_keeps_together(each, outputs, depth + 1) for each in calls_of(site.scope))
    if not isinstance(parent, ast.Assign):
        return isinstance(parent, ast.Starred | ast.Call)
    nodes, target = list(ast.walk(site.scope.node)), parent.targets[0]
    if isinstance(target, ast.Name):
        indexed = [node.value for node in nodes if isinstance(node, ast.Subscript)]
        return is_private and target.id not in map(dotted_name, indexed)
    parts = getattr(target, "elts", [])
    names = {dotted_name(parts[index]) if index < len(parts) else None for index in outputs}
    if any(isinstance(node, ast.BinOp | ast.Call) and names <= _read_in(node) for node in nodes):
        return True
    return is_private and names <= _read_in(site.scope.node)


def _read_in(tree: ast.AST) -> set[str]:
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


def _is_private(scope: Scope) -> bool:
    names = [getattr(each.node, "name", "") for each in (scope, scope.parent) if each]
    return any(map(conventions.is_private, names))


def _around(site: CallSite) -> list[ast.AST]:
    """The nodes that hold the call, from its parent up to its scope."""
    tree = ast.walk(site.scope.node)
    parents = {child: node for node in tree for child in ast.iter_child_nodes(node)}
    chain = [parents[site.call]]
    while chain[-1] in parents:
        chain.append(parents[chain[-1]])
    return chain
