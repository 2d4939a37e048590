"""The input that `check` refuses, because it would take too long or crash the parser."""

from __future__ import annotations

import ast

MAX_SOURCE_BYTES = 2_000_000
"""The largest Python file, or code of a notebook, that may define a Function."""
MAX_FILE_BYTES = 200_000_000
"""A larger file is not even searched for Functions."""
MAX_NESTING = 200
"""The deepest nesting of statements and expressions in a Function or its helpers."""

# libcst's parser recurses on the native stack, and a long enough expression crashes the process.
MAX_OPERATORS_IN_A_CHAIN = 1000
MAX_BRACKET_DEPTH = 100


def refuse_size(size: int, limit: int) -> None:
    if size > limit:
        raise OSError(f"it has {size:,} bytes, and the limit is {limit:,}")


def refuse_deep_nesting(outline: ast.stmt | ast.expr, text: str, path: str) -> None:
    if len(text) < 2 * MAX_NESTING:
        return
    level: list[ast.AST] = [outline]
    for room in range(MAX_NESTING, 0, -1):
        children = (child for node in level for child in ast.iter_child_nodes(node))
        level = [child for child in children if not _is_shorter(child, room)]
        if not level:
            return
    where = (path, outline.lineno, outline.col_offset + 1, "")
    raise SyntaxError(f"the code is nested more than {MAX_NESTING} levels deep", where)


def _is_shorter(node: ast.AST, length: int) -> bool:
    """Each level of nesting takes at least one character, so short code need not be walked."""
    if not isinstance(node, (ast.stmt, ast.expr)) or node.lineno != node.end_lineno:
        return False
    return (node.end_col_offset or 0) - node.col_offset < length
