"""The Python state that a Function can reach: its class, its object arguments, its globals."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gradlint.runtime.sites import Origin, origin_of

_MAX_DEPTH = 6
_MAX_OBJECTS = 20_000
_MAX_LENGTH = 10_000
_ATOMS = (str, bytes, int, float, type(None), torch.Tensor, torch.dtype, types.ModuleType)
_ABSENT = object()


class _Variables:
    """Some of a module's globals. The rest are left alone, since other threads may own them."""

    def __init__(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        self.namespace = namespace
        self.names = [name for name in names if name in namespace]


class ObjectState:
    """Shallow copies of everything reachable from some roots, which can be put back."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.roots = list(roots)
        self.generators: list[torch.Generator] = []
        self._copies: list[tuple[Any, Any]] = []
        seen: set[int] = set()
        pending = collections.deque((root, 0) for root in self.roots)
        while pending and len(seen) < _MAX_OBJECTS:
            value, depth = pending.popleft()
            if isinstance(value, torch.nn.Module):
                depth = min(depth, 1)  # A model is followed to its last layer.
            if isinstance(value, _ATOMS) or id(value) in seen or depth > _MAX_DEPTH:
                continue
            seen.add(id(value))
            pending.extend((child, depth + 1) for child in self._visit(value))

    def now(self) -> ObjectState:
        """The present state of the same objects, and of whatever the roots have come to reach."""
        state = ObjectState(self.roots)
        state._copies += [(holder, _read(holder)) for holder, _ in self._copies]
        return state

    def restore(self) -> None:
        for holder, copy in self._copies:
            _write(holder, copy)

    def _keep(self, holder: object) -> Iterable[object]:
        copy = _read(holder)
        self._copies.append((holder, copy))
        return copy.values() if isinstance(copy, dict) else copy if isinstance(copy, list) else ()

    def _visit(self, value: Any) -> Iterator[object]:
        if isinstance(value, torch.Generator):
            self.generators.append(value)
        elif isinstance(value, (dict, list, set, collections.deque, tuple)):
            if len(value) <= _MAX_LENGTH:
                yield from value if isinstance(value, tuple) else self._keep(value)
        elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
            yield from (value.__func__, getattr(value, "__self__", None))
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, types.FunctionType):
            yield from self._visit_function(value)
        elif isinstance(value, type):
            if _belongs_to_program(value):
                yield from self._keep(value)
                yield from value.__bases__
        elif type(value).__module__.startswith("numpy.random") and hasattr(value, "random"):
            self._keep(value)
        elif _holds_program_state(value):
            yield from self._keep(vars(value))

    def _visit_function(self, function: types.FunctionType) -> Iterator[object]:
        for cell in function.__closure__ or ():
            yield from self._keep(cell)
        if origin_of(function.__code__.co_filename) in (Origin.USER, Origin.PACKAGE):
            yield function.__defaults__
            yield from self._keep(_Variables(function.__globals__, _names(function.__code__)))


def _names(code: types.CodeType) -> set[str]:
    nested = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*nested)


def _belongs_to_program(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    return package not in ("torch", "numpy", "triton") and package not in sys.stdlib_module_names


def _holds_program_state(value: object) -> bool:
    kind = type(value)
    is_record = isinstance(value, torch.nn.Module) or kind.__name__.endswith("Namespace")
    return (is_record or _belongs_to_program(kind)) and hasattr(value, "__dict__")


def _read(holder: Any) -> Any:
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, (list, set, collections.deque)):
        return list(holder)
    if isinstance(holder, type):
        return {name: v for name, v in vars(holder).items() if not name.startswith("__")}
    if isinstance(holder, _Variables):
        return {name: holder.namespace.get(name) for name in holder.names}
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):
            return [holder.cell_contents]
        return []
    is_legacy = hasattr(holder, "get_state")
    return (holder.get_state() if is_legacy else holder.bit_generator.state,)


def _write(holder: Any, copy: Any) -> None:
    if isinstance(copy, tuple):
        if hasattr(holder, "set_state"):
            holder.set_state(*copy)
        else:
            (holder.bit_generator.state,) = copy
        return
    current = _read(holder)
    if isinstance(copy, dict):
        _write_names(holder, current, copy)
    elif list(map(id, current)) != list(map(id, copy)):
        if isinstance(holder, types.CellType):
            holder.cell_contents = copy[0] if copy else None
        else:
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(copy)


def _write_names(holder: Any, current: dict[Any, Any], copy: dict[Any, Any]) -> None:
    if isinstance(holder, _Variables):
        holder = holder.namespace
    is_class = isinstance(holder, type)
    for name in current.keys() - copy.keys():
        delattr(holder, name) if is_class else holder.pop(name)
    for name, value in copy.items():
        if current.get(name, _ABSENT) is not value:
            setattr(holder, name, value) if is_class else holder.update({name: value})
