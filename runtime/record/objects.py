"""The Python state that a Function can reach: its class, its object arguments, its globals."""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gradlint.runtime.sites import Origin, origin_of

_MAX_DEPTH = 6
_MAX_OBJECTS = 20_000
_MAX_LENGTH = 10_000
_MAX_BYTES = 1 << 16
_ATOMS = (str, bytes, int, float, type(None), torch.Tensor, torch.dtype, types.ModuleType)
_ABSENT = object()


class _Variables:
    """Some of a module's globals. The rest are left alone, since other threads may own them."""

    def __init__(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        self.namespace = namespace
        self.names = list(names)


class _Slots:
    def __init__(self, owner: object) -> None:
        self.owner = owner
        members = (vars(kind).items() for kind in type(owner).__mro__)
        self.names = [n for m in members for n, v in m if isinstance(v, types.MemberDescriptorType)]


class ObjectState:
    """Shallow copies of everything reachable from some roots, which can be put back."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.roots = list(roots)
        self.generators: list[torch.Generator] = []
        self.names: set[str] = set()
        """The globals and attributes that the reachable code mentions."""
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

    def held(self) -> Iterator[object]:
        """The roots, and what the objects that they reach hold."""
        yield from self.roots
        for _, copy in self._copies:
            yield from copy.values() if isinstance(copy, dict) else copy

    def restore(self) -> None:
        for holder, copy in self._copies:
            _write(holder, copy)

    def has_changed(self) -> bool:
        return any(not _is_same(_read(holder), copy) for holder, copy in self._copies)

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
        elif isinstance(value, types.BuiltinMethodType):
            self.names |= {"random"} if isinstance(value.__self__, random.Random) else set()
            yield value.__self__
        elif _is_generator(value) or _is_small_array(value):
            self._keep(value)
        elif _holds_program_state(value):
            yield type(value)
            yield from self._keep(vars(value)) if hasattr(value, "__dict__") else ()
            yield from self._keep(_Slots(value)) if hasattr(value, "__slots__") else ()

    def _visit_function(self, function: types.FunctionType) -> Iterator[object]:
        for cell in function.__closure__ or ():
            yield from self._keep(cell)
        if origin_of(function.__code__.co_filename) in (Origin.USER, Origin.PACKAGE):
            yield function.__defaults__
            names = _names(function.__code__)
            self.names |= names
            namespaces = [function.__globals__]
            for namespace in namespaces:
                values = list(self._keep(_Variables(namespace, names)))
                yield from values
                # `config.count += 1` changes a global of another module.
                modules = [vars(each) for each in values if _is_program_module(each)]
                namespaces += [m for m in modules if not any(m is seen for seen in namespaces)]


def _names(code: types.CodeType) -> set[str]:
    nested = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*nested)


def _belongs_to_program(kind: type) -> bool:
    return _is_program_package(str(kind.__module__))


def _is_program_package(module: str) -> bool:
    package = module.partition(".")[0]
    return (
        package not in ("torch", "numpy", "triton", "gradlint")
        and package not in sys.stdlib_module_names
    )


def _is_program_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and _is_program_package(value.__name__)


def _is_generator(value: object) -> bool:
    is_numpys = type(value).__module__.startswith("numpy.random") and hasattr(value, "random")
    return is_numpys or (
        isinstance(value, random.Random) and type(value) is not random.SystemRandom
    )


def _is_small_array(value: Any) -> bool:
    if type(value) is not getattr(sys.modules.get("numpy"), "ndarray", None):
        return False
    return bool(value.flags.writeable and not value.dtype.hasobject and value.nbytes <= _MAX_BYTES)


def _holds_program_state(value: object) -> bool:
    kind = type(value)
    is_record = isinstance(value, torch.nn.Module) or kind.__name__.endswith("Namespace")
    return is_record or _belongs_to_program(kind)


def _read(holder: Any) -> Any:
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, (list, set, collections.deque)):
        return list(holder)
    if isinstance(holder, type):
        return {name: v for name, v in vars(holder).items() if not name.startswith("__")}
    if isinstance(holder, _Variables):
        return {name: holder.namespace[name] for name in holder.names if name in holder.namespace}
    if isinstance(holder, _Slots):
        return {n: getattr(holder.owner, n) for n in holder.names if hasattr(holder.owner, n)}
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):
            return [holder.cell_contents]
        return []
    if isinstance(holder, random.Random):
        return (holder.getstate(),)
    if hasattr(holder, "flags"):
        return (holder.copy(),)
    is_legacy = hasattr(holder, "get_state")
    return (holder.get_state() if is_legacy else holder.bit_generator.state,)


def _is_same(first: Any, second: Any) -> bool:
    """For two results of `_read`."""
    if isinstance(first, tuple):
        return pickle.dumps(first) == pickle.dumps(second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(v is second[k] for k, v in first.items())
    return list(map(id, first)) == list(map(id, second))


def _write(holder: Any, copy: Any) -> None:
    if isinstance(copy, tuple):
        if _is_same(_read(holder), copy):
            return
        if isinstance(holder, random.Random):
            holder.setstate(*copy)
        elif hasattr(holder, "flags"):
            (holder[...],) = copy
        elif hasattr(holder, "set_state"):
            holder.set_state(*copy)
        else:
            (holder.bit_generator.state,) = copy
        return
    current = _read(holder)
    if isinstance(copy, dict):
        _write_names(holder, current, copy)
    elif not _is_same(current, copy):
        if isinstance(holder, types.CellType):
            holder.cell_contents = copy[0] if copy else None
        else:
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(copy)


def _write_names(holder: Any, current: dict[Any, Any], copy: dict[Any, Any]) -> None:
    if isinstance(holder, _Variables):
        holder = holder.namespace
    has_attributes = isinstance(holder, (type, _Slots))
    holder = holder.owner if isinstance(holder, _Slots) else holder
    for name in current.keys() - copy.keys():
        delattr(holder, name) if has_attributes else holder.pop(name)
    for name, value in copy.items():
        if current.get(name, _ABSENT) is not value:
            setattr(holder, name, value) if has_attributes else holder.update({name: value})
