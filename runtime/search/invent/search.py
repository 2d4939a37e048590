"""Changes a call spec, a little at a time, until the Function's backward runs.

It starts with all sizes equal, which fits most products and broadcasts, and keeps a change that
gets at least as far. The parameters that an error names are changed first.
"""

from __future__ import annotations

import dataclasses
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from gradlint.runtime.search.invent.attempt import Attempt, Runner, Stage
from gradlint.runtime.search.invent.call_spec import CallSpec
from gradlint.runtime.search.invent.values import (
    FLOATS,
    INTEGERS,
    LAYOUTS,
    SQUARE,
    ArgumentSpec,
    Array,
    Axis,
    Value,
)

_T = TypeVar("_T")
_PATIENCE = 120
"""Tries without progress, after which the search starts afresh."""
_NAMED = 6
"""How much likelier a parameter is to be changed if the error names it."""
_OWN_COST = 100
"""What one step of the search itself costs, in the units of `Attempt.cost`."""
_MOST_ELEMENTS = 1 << 14
_ASKED_FOR: tuple[tuple[str, dict[str, Any]], ...] = (
    (r"(?i)\bbool", {"contents": "a mask"}),
    (r"int32|\bInt\b", {"contents": "indices", "is_int32": True}),
    (r"(?i)int64|\blong|\bind[ei]|integ", {"contents": "indices", "is_int32": False}),
    (r"(?i)complex", {"contents": "complex"}),
    (r"(?i)definite|singular|symmetric", {"contents": "positive definite"}),
    (r"(?i)positive|negative", {"contents": "positive"}),
    (r"(?i)sparse|layout", {"layout": "coo"}),
    (r"(?i)sparse|layout", {"layout": "csr"}),
    (r"(?i)requires?.grad|numpy", {"is_constant": True}),
)
"""What an error's words suggest."""
_WANTS_A_TENSOR = r"must be Tensor|expected Tensor|'(int|float)' object (has no|is not sub)"
_SIZES = (4, 8, 16, 3, 2, 32, 64)
_LENGTHS: tuple[Axis, ...] = ("n", 3, 2, 1, "2n", "n/2", "n+1", "3n", 6, 7)
_DTYPES = ("float32", "float64", "bfloat16", "float16")
_OPTIONAL_OPERANDS = {"bias", "weight", "gamma", "beta", "residual"}


class Search:
    def __init__(self, runner: Runner, start: CallSpec) -> None:
        self._runner, self._start = runner, start
        self._random = random.Random(start.seed)
        self._tried = {start.program}
        self.best = self._current = runner.run(start)
        self._idle, self.cost = 0, self.best.cost

    @property
    def is_done(self) -> bool:
        return self.best.stage is Stage.ALIVE

    def step(self) -> None:
        self._idle, self.cost = self._idle + 1, self.cost + _OWN_COST
        is_restart = self._idle > _PATIENCE
        spec = self._changed(self._start if is_restart else self._current.spec)
        while self._random.random() < 0.25:
            spec = self._changed(spec)
        if spec.program in self._tried or spec.elements > _MOST_ELEMENTS:
            return
        self._tried.add(spec.program)
        attempt = self._runner.run(spec)
        self.cost += attempt.cost + spec.elements // 16
        if is_restart or attempt.progress > self._current.progress:
            self._current, self._idle = attempt, 0
        elif attempt.progress == self._current.progress:
            # A new error at the same line is a step; the same one is only drift.
            is_new = attempt.error != self._current.error
            is_larger = spec.elements > self._current.spec.elements
            if self._random.random() < (0.5 if is_new else 0.2 * (not is_larger)):
                self._current = attempt
        if attempt.progress > self.best.progress:
            self.best = attempt

    def _changed(self, spec: CallSpec) -> CallSpec:
        chance, words = self._random.random(), self._current.words
        guarding = [hole for hole in spec.holes if hole.aliases & spec.route.guards]
        if guarding and self._current.stage is Stage.BUILT and chance < (0.3 if words else 0.8):
            hole = self._random.choice(guarding)
            return spec.given({hole: self._other(hole, spec[hole])})
        if re.search(_WANTS_A_TENSOR, self._current.error) and self._random.random() < 0.3:
            others = [hole for hole in spec.holes if hole not in spec.arrays]
            arrays = [(h, e) for h in others for e in h.choices if isinstance(e, Array)]
            if named_arrays := [each for each in arrays if each[0].aliases & words]:
                return spec.given(dict([self._early(named_arrays)]))
        asked = [each for word, each in _ASKED_FOR if re.search(word, self._current.error)]
        if asked and spec.arrays and self._random.random() < 0.3:
            named = [hole for hole in spec.arrays if hole.aliases & words]
            hole = self._random.choice([*named * _NAMED, *spec.arrays])
            changed = dataclasses.replace(spec.arrays[hole], **self._random.choice(asked))
            return spec.given({hole: changed})
        chance = self._random.random()
        if chance < 0.06 or not spec.holes:
            return spec.set_to(n=self._early(_SIZES))
        if chance < (
            0.2 if {"Double", "double", "float64", "bfloat16", "float16"} & words else 0.07
        ):
            return spec.set_to(dtype=self._random.choice(_DTYPES))
        if chance < 0.08 and spec.setting.device != "cpu":
            return spec.set_to(device="cpu")
        if chance < 0.25 and len(spec.arrays) > 1:
            return self._reshaped_together(spec)
        weights = [
            (_NAMED if hole.aliases & words else 1) * (3 if hole in spec.arrays else 1)
            for hole in spec.holes
        ]
        hole = self._random.choices(spec.holes, weights)[0]
        return spec.given({hole: self._other(hole, spec[hole])})

    def _reshaped_together(self, spec: CallSpec) -> CallSpec:
        """Tensors of one shape often have to stay so."""
        axes = self._random.choice(list(spec.arrays.values())).axes
        other = self._other_axes(axes)
        alike = {hole: each for hole, each in spec.arrays.items() if each.axes == axes}
        return spec.given({h: dataclasses.replace(e, axes=other) for h, e in alike.items()})

    def _other(self, hole: ArgumentSpec, value: Value) -> Value:
        chance, pick = self._random.random(), self._random.choice
        if not isinstance(value, Array) or chance < 0.15:
            return self._early([each for each in hole.choices if each != value] or [value])
        if chance < 0.17:
            return dataclasses.replace(value, layout=pick(list(LAYOUTS)))
        if chance < 0.7:
            return dataclasses.replace(value, axes=self._other_axes(value.axes))
        if chance < 0.76 and not value.is_float:
            return dataclasses.replace(value, is_int32=not value.is_int32)
        if chance < 0.73:
            return dataclasses.replace(value, is_constant=not value.is_constant)
        is_float = value.is_float != (self._random.random() < 0.3)
        contents = pick(FLOATS[:3] * 2 + FLOATS) if is_float else pick(INTEGERS[:1] * 4 + INTEGERS)
        is_possible = contents not in SQUARE or len(value.axes) > 1
        return dataclasses.replace(value, contents=contents) if is_possible else value

    def _other_axes(self, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        chance = self._random.random()
        if chance < 0.55 or not axes:
            return ("n",) * self._random.choice((0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 4, 5))
        if chance < 0.62:
            return axes[1:] if self._random.random() < 0.5 or len(axes) > 4 else ("n", *axes)
        mentioned = sorted(
            int(w) for w in self._current.words if w.isdecimal() and 0 < int(w) <= 64
        )
        is_mentioned = bool(mentioned) and chance < 0.75
        length = self._random.choice(mentioned) if is_mentioned else self._early(_LENGTHS)
        if chance > 0.95:
            return (*axes[:-2], length, length)
        at = self._random.choice((len(axes) - 1, self._random.randrange(len(axes))))
        return (*axes[:at], length, *axes[at + 1 :])

    def _early(self, options: Sequence[_T]) -> _T:
        """The first ones are the likeliest, but none is ruled out."""
        return self._random.choices(options, [1 / (n + 2) for n in range(len(options))])[0]


def plainest(runner: Runner, attempt: Attempt) -> Attempt:
    """Undoes the changes that the call does not need, and adds the operands that it may have."""

    def adopt(spec: CallSpec) -> bool:
        nonlocal attempt
        if spec.program == attempt.spec.program:
            return True
        tried = runner.run(spec)
        attempt = tried if tried.stage >= attempt.stage else attempt
        return attempt is tried

    for _ in range(2):
        any(adopt(attempt.spec.set_to(n=n)) for n in _SIZES)
        adopt(attempt.spec.set_to(dtype=_DTYPES[0]))
        for hole in attempt.spec.holes:
            any(adopt(attempt.spec.given({hole: v})) for v in _plainer(hole, attempt.spec[hole]))
        for rank in (2, 3):
            high = {h: e for h, e in attempt.spec.arrays.items() if not 0 < len(e.axes) <= rank}
            axes = ("n",) * rank
            adopt(
                attempt.spec.given({h: dataclasses.replace(e, axes=axes) for h, e in high.items()})
            )
    # What is left out gets no gradient to check.
    for hole in attempt.spec.route.holes:
        if hole.name in _OPTIONAL_OPERANDS and hole.parameter.default is None:
            shapes = [("n",), *(each.axes for each in attempt.spec.arrays.values())]
            if hole not in attempt.spec.arrays:
                any(adopt(attempt.spec.given({hole: Array(axes)})) for axes in shapes)
    return attempt


def _plainer(hole: ArgumentSpec, value: Value) -> Iterator[Value]:
    if value in hole.choices:
        yield from hole.choices[: min(hole.choices.index(value), 4)]
    else:
        yield hole.choices[0]
    if isinstance(value, Array):
        plain = Array(value.axes, FLOATS[0] if value.is_float else INTEGERS[0], count=value.count)
        yield from (plain, dataclasses.replace(value, contents=plain.contents))
        yield dataclasses.replace(value, axes=("n",) * max(len(value.axes), 1))
        yield dataclasses.replace(value, layout=plain.layout, is_constant=False)
