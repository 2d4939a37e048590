"""The cheap test on raw bytes that spares parsing 97 files in 100."""

from __future__ import annotations

import os
import re

from gradlint.static.limits import MAX_FILE_BYTES, refuse_size

# Each pattern starts with a literal, which is what makes searching a whole tree cheap.
_METHOD = re.compile(
    rb"def\s+(?:backward\b|vjp\b|setup_context\b|forward\s*\(\s*(?:cls\s*,\s*)?(?!self\b)\w*ctx)"
)
_BASE = re.compile(rb"Function\s*(?:,[\s\w.,=]*)?\)\s*:")


def may_define_functions(data: bytes) -> bool:
    """Goes by method names too, as a Function's base may be defined in any other file."""
    if _METHOD.search(data):
        return True
    return b"autograd" in data and (b"register_autograd" in data or bool(_BASE.search(data)))


def may_have_directives(data: bytes) -> bool:
    return b"gradlint" in data or b"noqa: GL" in data


def is_relevant(data: bytes) -> bool:
    return may_define_functions(data) or may_have_directives(data)


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        refuse_size(os.fstat(file.fileno()).st_size, MAX_FILE_BYTES)
        return file.readall()
