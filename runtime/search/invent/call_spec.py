"""A way to call a Function, with a value for each parameter, as a short program."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gradlint.runtime.search.invent.values import (
    OMITTED,
    STAND_IN,
    ArgumentSpec,
    Array,
    Code,
    Imported,
    Instance,
    Setting,
    Value,
    holes_in_use,
)

_SIGNATURE = Imported("inspect", "signature", inspect.signature)


@dataclass(frozen=True, eq=False)
class EntryPoint:
    """What is called: the Function itself, or something that calls it."""

    callee: Code | Instance
    holes: tuple[ArgumentSpec, ...]
    method: str | None = None
    caller: str | None = None
    """The name of the wrapper or module; None for a direct call."""
    guards: frozenset[str] = frozenset()
    """The names that the caller's branches depend on."""

    @property
    def all_holes(self) -> tuple[ArgumentSpec, ...]:
        return (*(self.callee.holes if isinstance(self.callee, Instance) else ()), *self.holes)


class Invocation(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, eq=False)
class CallSpec:
    route: EntryPoint
    seed: int
    setting: Setting
    values: Mapping[ArgumentSpec, Value] = field(default_factory=dict)
    """Where they differ from the first choice."""

    def __getitem__(self, hole: ArgumentSpec) -> Value:
        return self.values.get(hole, hole.choices[0])

    def given(self, changes: Mapping[ArgumentSpec, Value]) -> CallSpec:
        return dataclasses.replace(self, values={**self.values, **changes})

    def set_to(self, **changes: Any) -> CallSpec:
        return dataclasses.replace(self, setting=dataclasses.replace(self.setting, **changes))

    @functools.cached_property
    def holes(self) -> list[ArgumentSpec]:
        return list(holes_in_use(self.route.all_holes, self.values))

    @functools.cached_property
    def arrays(self) -> dict[ArgumentSpec, Array]:
        return {hole: value for hole in self.holes if isinstance(value := self[hole], Array)}

    @property
    def elements(self) -> int:
        """The number of elements in the call's largest tensor."""
        shapes = (each.shape(self.setting.n) for each in self.arrays.values())
        return max(map(math.prod, shapes), default=0)

    @functools.cached_property
    def program(self) -> str:
        """Defines `function`, `args` and `kwargs`."""
        route = self.route
        callee = self._text(route.callee)
        function = callee + f".{route.method}" * bool(route.method)
        is_by_forward = route.method == "apply" and route.caller is None
        signed = f"{callee}.forward" if is_by_forward else "getattr(function, 'forward', function)"
        args, kwargs = self._arguments(route.holes, signed, may_name=route.caller is not None)
        lines = [f"torch.manual_seed({self.seed})", f"function = {function}", "args = ("]
        lines += [f"    {text},  # {name}" for name, text in args]
        named = ", ".join(f"{name!r}: {text}" for name, text in kwargs)
        return "\n".join([*lines, ")", f"kwargs = {{{named}}}"])

    def invocation(self) -> Invocation:
        """Fresh objects, with the same values each time."""
        names = {"torch": torch} | {each.name: each.value for each in self._mentioned()}
        exec(self.program, names)
        return Invocation(names["function"], names["args"], names["kwargs"])  # type: ignore[arg-type]

    def script(self, options: str = "") -> str:
        """A program that stands alone, and checks the call."""
        mentioned = set(self._mentioned())
        imports = sorted(f"from {e.module} import {e.name}" for e in mentioned - {STAND_IN})
        parts = ["\n".join(["import gradlint", "import torch", *imports])]
        parts += [inspect.getsource(STAND_IN.value).rstrip()] * (STAND_IN in mentioned)
        parts += [f"{self.program}\ngradlint.verify(function, args, kwargs{options})"]
        return "\n\n".join(parts)

    def _mentioned(self) -> Iterator[Imported]:
        if f"{_SIGNATURE.name}(" in self.program:
            yield _SIGNATURE
        for value in (self.route.callee, *map(self.__getitem__, self.holes)):
            if value.mentions is not None:
                yield value.mentions

    def _text(self, value: Value) -> str:
        if not isinstance(value, Instance):
            return value.text(self.setting)
        args, kwargs = self._arguments(value.holes, value.mentions.name, may_name=True)
        texts = [text for _, text in args] + [f"{name}={text}" for name, text in kwargs]
        move = Code("{to}").text(self.setting) * issubclass(value.mentions.value, torch.nn.Module)
        return f"{value.mentions.name}({', '.join(texts)}){move}"

    def _arguments(
        self, holes: tuple[ArgumentSpec, ...], signed: str, *, may_name: bool
    ) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
        """Positional and keyword arguments, each with its name. `apply` takes no keywords.

        `signed` is an expression for what has these parameters.
        """
        given = [hole for hole in holes if self[hole] is not OMITTED]
        positional = [hole for hole in given if hole.parameter.kind != hole.parameter.KEYWORD_ONLY]
        has_star = any(hole.is_starred for hole in given)
        if may_name and not has_star:
            positional = [h for h in positional if not _is_better_named(h.parameter)]
        count = holes.index(positional[-1]) + 1 if positional else 0
        args = [(hole.name, self._positional(hole, signed)) for hole in holes[:count]]
        return args, [
            (hole.name, self._text(self[hole])) for hole in holes[count:] if hole in given
        ]

    def _positional(self, hole: ArgumentSpec, signed: str) -> str:
        if self[hole] is OMITTED:
            looked_up = f"signature({signed}).parameters[{hole.name!r}].default"
            return _literal(hole.parameter.default) or looked_up
        return "*" * (hole.is_starred) + self._text(self[hole])


def _is_better_named(parameter: inspect.Parameter) -> bool:
    return parameter.default is not parameter.empty and parameter.kind != parameter.POSITIONAL_ONLY


def _literal(value: object) -> str | None:
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    with contextlib.suppress(ValueError, SyntaxError):
        ast.literal_eval(repr(value))
        return repr(value)
    return None
