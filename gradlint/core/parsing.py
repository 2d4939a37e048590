"""Parses the user's code."""

from __future__ import annotations

import ast
import warnings


def parse_quietly(text: str) -> ast.Module:
    # Warnings about the user's code, such as invalid escapes, are not ours to print.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


def is_python(text: str) -> bool:
    try:
        parse_quietly(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
