"""Reads from the source whether a later step could run other code than the traced steps did."""

from __future__ import annotations

import ast
import collections
import functools
from collections.abc import Collection, Iterable, Iterator

from gradlint.runtime.sites import Line, line_of_source
from gradlint.runtime.source.definitions import syntax_tree

_LOOPS = (ast.For, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def _covers(node: ast.AST, number: int) -> bool:
    return bool(getattr(node, "lineno", number + 1) <= number <= getattr(node, "end_lineno", 0))


@functools.lru_cache(maxsize=1024)
def nodes_around(line: Line) -> list[ast.AST]:
    """The statements and expressions that span a line, outermost first."""
    return [node for node in ast.walk(syntax_tree(line.path)) if _covers(node, line.number)]


def called_name(call: ast.Call) -> str:
    """`step` for both `optimiser.step()` and `step()`."""
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def conditions_of(line: Line) -> list[ast.expr]:
    """The tests that decide, each time anew, whether a line runs or what it does."""
    around = nodes_around(line)
    repeated = [node for node in around if isinstance(node, (*_LOOPS, *_FUNCTIONS))]
    if not repeated:
        return []
    tests = []
    for node in ast.walk(repeated[0]):
        if isinstance(node, (ast.If, ast.IfExp)):
            exits = any(isinstance(each, (ast.Return, ast.Continue)) for each in ast.walk(node))
            if node in around or (exits and node.lineno < line.number):
                tests.append(node.test)
        elif isinstance(node, ast.Match) and node in around:
            tests.append(node.subject)
        elif isinstance(node, ast.With) and node.lineno == line.number:
            # As in `with context:` and `with torch.set_grad_enabled(flag):`.
            tests += [each.context_expr for each in node.items if not _is_fixed(each.context_expr)]
    return tests


def _is_fixed(switch: ast.expr) -> bool:
    return isinstance(switch, ast.Call) and (
        called_name(switch) in ("no_grad", "inference_mode", "set_grad_enabled")
        and all(isinstance(each, ast.Constant) for each in [*switch.args, *switch.keywords])
    )


def calls_to(names: Collection[str], running: Iterable[Line]) -> Iterator[Line]:
    """The calls with these names that the running functions could make, within their own files."""
    for line in running:
        functions = [node for node in nodes_around(line) if isinstance(node, _FUNCTIONS)]
        scope = functions[-1] if functions else syntax_tree(line.path)
        for call in _calls_from(scope, line.path, frozenset(names)):
            yield line_of_source(line.path, call.func.end_lineno or call.lineno)


@functools.lru_cache(maxsize=64)
def _calls_from(scope: ast.AST, path: str, names: frozenset[str]) -> list[ast.Call]:
    """Follows the other calls, by name, to the functions and methods of the same file."""
    defined = collections.defaultdict(list)
    for node in ast.walk(syntax_tree(path)):
        if isinstance(node, _FUNCTIONS):
            defined[node.name].append(node)
    calls, pending = [], [scope]
    while pending:
        node = pending.pop()
        pending += [each for each in ast.iter_child_nodes(node) if not isinstance(each, _FUNCTIONS)]
        if isinstance(node, ast.Call) and called_name(node) in names:
            calls.append(node)
        elif isinstance(node, ast.Call):
            pending += defined.pop(called_name(node), [])
    return calls


def is_in_loop(line: Line) -> bool:
    return any(isinstance(node, _LOOPS) for node in nodes_around(line))


def shares_a_block(line: Line, others: Iterable[Line]) -> bool:
    """Whether the innermost loop or function around one of `others` also holds the line."""
    for other in (each for each in others if each.path == line.path):
        blocks = [node for node in nodes_around(other) if isinstance(node, (*_LOOPS, *_FUNCTIONS))]
        if other.number == line.number or (blocks and _covers(blocks[-1], line.number)):
            return True
    return False
