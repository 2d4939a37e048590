"""Finds the Functions and `torch.library` ops that an imported module has made."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import Function

from gradlint.core.names import did_you_mean
from gradlint.runtime import internals
from gradlint.runtime.record.callee import Callee, function_callee, torch_callee
from gradlint.runtime.search.invent.subject import Subject
from gradlint.runtime.source.declarations import qualified_names
from gradlint.static.source.discover import only_raises

_registered: dict[str, list[str]] = {}
"""For each op with a backward, the modules that had a hand in registering it, innermost first."""


class NoSubject(Exception):
    """The message says why the name means no Function."""


class Abstract(NoSubject):
    """The class is a Function, but has nothing to check."""


def watch_registrations() -> None:
    """The dispatcher does not say who registered what, so that is noted as it happens."""

    def on_kernel(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **_: Any) -> None:
        is_generated = getattr(fn, "__module__", "") == "torch._library.autograd"
        if (dispatch_key or library.dispatch_key).startswith("Autograd") and not is_generated:
            _note(op_name, library.ns)

    _after(torch.library.Library, "impl", on_kernel)
    _after(torch.library, "register_autograd", lambda op, *_, **__: _note(op))
    _after(internals.custom_op_class(), "register_autograd", lambda op, *_, **__: _note(op))


def _after(owner: object, name: str, listener: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def noted(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        listener(*args, **kwargs)
        return result

    setattr(owner, name, noted)


def _note(op: Any, namespace: str = "") -> None:
    name = op if isinstance(op, str) else internals.operator_of(op).name()
    modules, frame = [], inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in ("torch", "gradlint"):
            modules.append(module)
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    name = name.removesuffix(".default")
    _registered.setdefault(name if "::" in name else f"{namespace}::{name}", modules)


def subjects_in(module: str) -> list[Subject]:
    subjects = [_subject(each, module) for each in _classes_of(module) if not _lack(each)]
    for name, modules in _registered.items():
        if module in modules and (op := _operator_named(name)) is not None:
            subjects.append(Subject(name, op, module))
    # Of two classes with one name, the later has replaced the earlier.
    return list({subject.name: subject for subject in subjects}.values())


def abstract_in(module: str) -> list[str]:
    return [_qualified(each) for each in _classes_of(module) if _lack(each)]


def subject_of(module: str, name: str, attribute: str | None) -> Subject:
    if attribute is None:
        return next(subject for subject in subjects_in(module) if subject.name == name)
    found = _lookup(module, attribute)
    if found is None:
        names = [each.name.rpartition(".")[2] for each in subjects_in(module)]
        raise NoSubject(f"`{module}` has no `{attribute}`{did_you_mean(attribute, names)}")
    if (op := internals.operator_of(found)) is not None:
        return Subject(op.name(), op, next(iter(_registered.get(op.name(), ())), module))
    if (function := _function_behind(found)) is None:
        # A decorator may have put something else in the class's place.
        hidden = [each for each in _classes_of(module) if each.__qualname__ == attribute]
        if not hidden:
            raise NoSubject("it is neither a `torch.autograd.Function` nor a `torch.library` op")
        function = hidden[-1]
    if lack := _lack(function):
        raise Abstract(f"it has no {lack}")
    return _subject(function, module)


def traced_name(subject: Subject) -> str:
    return qualified_names(_callee(subject.target))[0]


def parameters(subject: Subject) -> tuple[str, ...]:
    return tuple(_callee(subject.target).parameter_names)


def _callee(target: Any) -> Callee:
    is_class = isinstance(target, type)
    return function_callee(target, target.apply) if is_class else torch_callee(target)


def _classes_of(module: str) -> list[type]:
    """The Functions that a module defines, and those that it has had a factory make."""
    bound = [_function_behind(each) for each in list(vars(sys.modules[module]).values())]

    def is_own(function: type) -> bool:
        home = _home(function)
        is_made = "<locals>" in function.__qualname__ and function in bound
        return home == module or (is_made and not _alias(function, home))

    return list(filter(is_own, dict.fromkeys(_descendants(Function))))


def _descendants(base: type[object]) -> Iterator[type]:
    for each in base.__subclasses__():
        yield each
        yield from _descendants(each)


def _home(function: Any) -> str:
    """A package may set `__module__` to where it exports the class from."""
    method = function.backward
    is_own = getattr(method, "__qualname__", "") == f"{function.__qualname__}.backward"
    return str(method.__module__ if is_own else function.__module__)


def _subject(function: type, module: str) -> Subject:
    """A class that a factory made goes by the name that it was given."""
    home = _home(function)
    if "<locals>" in function.__qualname__ or _lookup(home, function.__qualname__) is None:
        for owner in (home, module):
            if alias := _alias(function, owner):
                return Subject(f"{owner}.{alias}", function, owner)
    return Subject(_qualified(function), function, home)


def _qualified(function: type) -> str:
    return f"{_home(function)}.{function.__qualname__.replace('<locals>.', '')}"


def _alias(function: type, module: str) -> str | None:
    names = getattr(sys.modules.get(module), "__dict__", {})
    return next((name for name in list(names) if _function_behind(names[name]) is function), None)


def _function_behind(value: Any) -> type | None:
    """The class, also of `square = Square.apply`. Asks nothing of the value, as it may be lazy."""
    if type(value) in (type(Function.apply), type(len)):
        value = value.__self__
    is_function = issubclass(type(value), type) and issubclass(value, Function)
    return value if is_function else None


def _lookup(module: str, dotted: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in dotted.split("."):
        found = getattr(found, part, None)
    return found


def _operator_named(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(
        getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None
    )


def _lack(function: Any) -> str | None:
    """The method that an abstract base leaves to its subclasses."""
    if _is_placeholder(function.backward) and _is_placeholder(function.vjp):
        return "backward"
    return "forward" if _is_placeholder(function.forward) else None


def _is_placeholder(method: Any) -> bool:
    if method in (Function.forward, Function.backward):
        return True
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return False
    return isinstance(definition, ast.FunctionDef) and only_raises(definition)
