"""Finding and replacing the tensors in nested arguments and results."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_LONGEST_INDEX = 16
_MOST_OPTIONS = 64


def _is_plain_data(sequence: list[Any] | tuple[Any, ...]) -> bool:
    """A long list of numbers, which is not worth a visit to each."""
    return (
        len(sequence) > _LONGEST_INDEX
        and type(sequence) is list
        and type(sequence[0]) in (int, float)
    )


def tensors_in(tree: object) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = tuple(tree.values())
    found: list[Tensor] = []
    if isinstance(tree, (tuple, list)) and not _is_plain_data(tree):
        for item in tree:
            if isinstance(item, Tensor):
                found.append(item)
            elif isinstance(item, (tuple, list, dict)):
                found += tensors_in(item)
    return found


def replace_leaves(tree: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Replace every `kind` in the tree. A container without any keeps its identity."""
    if isinstance(tree, kind):
        return replace(tree)
    if isinstance(tree, dict) and tree:
        values = tuple(tree.values())
        replaced = replace_leaves(values, kind, replace)
        return tree if replaced is values else dict(zip(tree, replaced, strict=True))
    if not isinstance(tree, (tuple, list)) or _is_plain_data(tree):
        return tree
    items, visited = list(tree), (kind, tuple, list, dict)
    for position, item in enumerate(items):
        if isinstance(item, visited):
            items[position] = replace_leaves(item, kind, replace)
    if all(map(operator.is_, items, tree)):
        return tree
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def options_in(tree: object) -> Iterator[object]:
    """The flags, numbers, names and dtypes in the tree."""
    if isinstance(tree, (bool, int, float, str, type(None), enum.Enum, torch.dtype)):
        yield tree
    elif isinstance(tree, dict):
        yield from options_in(tuple(tree.items()))
    elif isinstance(tree, (tuple, list)) and len(tree) <= _MOST_OPTIONS:
        for item in tree:
            yield from options_in(item)
