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


@functools.lru_cache(maxsize=1024)
def conditions_of(line: Line) -> set[ast.AST]:
    """The statements and expressions that decide, each time anew, what becomes of a line."""
    around = nodes_around(line)
    repeated = [node for node in around if isinstance(node, (*_LOOPS, *_FUNCTIONS))]
    found: set[ast.AST] = set()
    for node in ast.walk(repeated[0]) if repeated else ():
        if isinstance(node, (ast.If, ast.IfExp, ast.Match)):
            if node in around or (_leaves_early(node) and node.lineno < line.number):
                found.add(node)
        elif isinstance(node, ast.With) and node.lineno == line.number:
            # As in `with context:` and `with torch.set_grad_enabled(flag):`.
            found |= {each for each in node.items if not _is_fixed(each.context_expr)}
    return found


def has_no_alternative(condition: ast.AST) -> bool:
    """Whether nothing runs in place of the code that a condition guards."""
    return isinstance(condition, ast.If) and not (condition.orelse or _leaves_early(condition))


def _leaves_early(node: ast.AST) -> bool:
    return any(isinstance(each, (ast.Return, ast.Continue)) for each in ast.walk(node))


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


def has_other_backward(ran: Collection[Line]) -> bool:
    """Whether the running code has a `backward` call that is not among the lines that `ran`.

    The other branch of an `if` around one that ran does not count, as under a flag for AMP.
    """
    places = {(line.path, line.number) for line in ran}
    choices = {node for line in ran for node in nodes_around(line) if _is_a_choice(node)}
    return any(
        (line.path, line.number) not in places and choices.isdisjoint(nodes_around(line))
        for line in calls_to({"backward"}, ran)
    )


def _is_a_choice(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and bool(node.orelse)
