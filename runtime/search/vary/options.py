"""Variants in an option: each value that its type or the code speaks of, and numbers near it."""

from __future__ import annotations

import contextlib
import enum
import inspect
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.replay.arguments import Key, name_of
from gradlint.runtime.search.vary.spies import compared_with
from gradlint.runtime.search.vary.trials import Trials, have_same_outputs
from gradlint.runtime.search.vary.variant import OfOption
from gradlint.runtime.source.wrappers import forward_of, own_source, tests_for_none

_REDUCTIONS = ("mean", "sum")
_TORCH_MODES = (
    ("constant", "reflect", "replicate", "circular"),
    ("none", "tanh"),
    ("backward", "forward", "ortho"),
    ("sum", "mean", "prod", "amax", "amin"),
    ("valid", "same"),
)
"""Words that torch interprets in C++, where no comparison with them can be seen."""
_COEFFICIENT = 0.05
"""What a tiny weight of a term is raised to, so that a backward without the term shows."""


def options_of(trials: Trials) -> dict[Key, Any]:
    """With the defaults that could be passed."""
    call, given = trials.call, dict(trials.real.values)
    parameters = _parameters(call)
    if call.callee.definition is None or call.callee.definition is call.callee.run:
        names = {name_of(call, key) for key in given}
        defaults = {name: each.default for name, each in parameters.items() if name not in names}
        return given | {n: v for n, v in defaults.items() if v is not inspect.Parameter.empty}
    # `apply` takes no keywords, so a later default can be passed only after the earlier ones.
    while not call.kwargs and (following := parameters.get(name_of(call, len(given)))):
        if following.default is following.empty:
            break
        given[len(given)] = following.default
    return given


def series(trials: Trials, *, only_flags: bool) -> Iterator[Iterator[OfOption]]:
    for key, value in options_of(trials).items():
        if not only_flags or type(value) is bool:
            yield _of_option(trials, key, value)


def amplified(trials: Trials) -> Iterator[OfOption]:
    """Tiny options that weigh a term, as a z-loss's does, at a size at which the term matters."""
    for key, value in options_of(trials).items():
        if _is_tiny(value) and _is_coefficient(trials, key):
            yield variant_of(trials, key, _COEFFICIENT)


def variant_of(trials: Trials, key: Key, value: object, *, is_guess: bool = False) -> OfOption:
    keys = list(given := options_of(trials))
    earlier: dict[Key, Any] = {
        each: given[each] for each in keys[: keys.index(key)] if isinstance(each, int)
    }
    shown = value if isinstance(value, enum.Enum) else repr(value)
    change = f"`{name_of(trials.call, key)}={shown}`"
    return OfOption(trials.real.with_values(earlier | {key: value}), change, key, is_guess)


def numbers_near(value: float) -> list[float]:
    """Never across zero or one, which often bound what is allowed."""
    if type(value) is int:
        return [value + 1] if value >= 0 else []
    if value in (0, 1):
        return [0.25, 0.1] if value == 0 else [0.6, 1.5]
    bound = 1 if value > 0.5 else 0
    return [float(f"{bound + (value - bound) * factor:.3g}") for factor in (0.7, 1.3)]


def is_axis(trials: Trials, key: Key, value: object) -> bool:
    """Whether counting from the other end makes no difference, and another axis does."""
    rank = _rank(trials)
    if type(value) is not int or not -rank <= value < rank:
        return False
    mirrored = value + rank if value < 0 else value - rank
    other = trials.forward(variant_of(trials, key, mirrored).arguments)
    return other is not None and have_same_outputs(trials.call, other)


def _rank(trials: Trials) -> int:
    return max((tensor.dim() for tensor in trials.real.tensors.values()), default=0)


def _of_option(trials: Trials, key: Key, value: object) -> Iterator[OfOption]:
    seen = [value]
    for other, is_guess in _others(trials, key, value):
        if other not in seen:
            seen.append(other)
            yield variant_of(trials, key, other, is_guess=is_guess)


def is_optional(trials: Trials, key: Key) -> bool:
    """Whether the signature allows None for the argument, or the code tests it for None."""
    call = trials.call
    return any(each is None for each in _stated(parameter_of(call, key))) or any(
        tests_for_none(name_of(call, key), tree) for tree in own_source(call.callee)
    )


def parameter_of(call: Call, key: Key) -> inspect.Parameter | None:
    return _parameters(call).get(name_of(call, key))


def _stated(parameter: inspect.Parameter | None) -> list[Any]:
    return [*_annotated(parameter.annotation), parameter.default] if parameter else []


def _parameters(call: Call) -> dict[str, inspect.Parameter]:
    for evaluates in (True, False):
        with contextlib.suppress(Exception):  # An annotation may name what was never imported.
            return dict(inspect.signature(forward_of(call.callee), eval_str=evaluates).parameters)
    return {}


def _others(trials: Trials, key: Key, value: object) -> Iterator[tuple[object, bool]]:
    """Each with whether it is only a guess."""
    stated = _stated(parameter_of(trials.call, key))
    if isinstance(value, Slot):
        yield from [(None, False)] * is_optional(trials, key)
    # Without its bound, a solver might never stop.
    elif value is not None and is_optional(trials, key) and not trials.coverage.iterates:
        yield None, True
    if isinstance(value, (bool, enum.Enum)):
        others = [not value] if isinstance(value, bool) else list(type(value))
        yield from ((each, False) for each in others)
    elif is_axis(trials, key, value):
        rank = _rank(trials)
        yield from ((axis, False) for axis in (*range(rank), *range(-rank, 0)))
    elif isinstance(value, str) or value is None:
        stated += compared_with(trials, lambda each: variant_of(trials, key, each).arguments, value)
        stated += _REDUCTIONS * (value in _REDUCTIONS)
        modes = [each for family in _TORCH_MODES if value in family for each in family]
        # Only a forward that refuses an unknown word is sure to mean those that it takes.
        if modes and not trials.accepts(variant_of(trials, key, "?").arguments):
            stated += modes
        yield from ((each, False) for each in stated if isinstance(each, (str, enum.Enum)))
    elif isinstance(value, (int, float)):
        yield from _numbers(trials, key, value, stated)
    elif isinstance(value, (tuple, list)) and {type(each) for each in value} == {int}:
        yield from ((each, True) for each in _sequences_near(value))


def _sequences_near(numbers: Sequence[int]) -> Iterator[Sequence[int]]:
    """Equal paddings, a permutation that is its own inverse and a single axis all hide mistakes."""
    first, *rest = numbers
    others = [[first + 1, *rest], [*range(1, len(numbers)), 0], [0 if first else -1, *numbers]]
    is_permutation = sorted(numbers) == sorted(others[1])
    for each in others if is_permutation else others[::2]:
        yield tuple(each) if isinstance(numbers, tuple) else each


def _numbers(
    trials: Trials, key: Key, value: float, stated: list[Any]
) -> Iterator[tuple[float, bool]]:
    if _is_tiny(value):  # Unless it weighs a term, it is a tolerance or a guard.
        yield from [(_COEFFICIENT, False)] * _is_coefficient(trials, key)
        return
    stated += compared_with(trials, lambda each: variant_of(trials, key, each).arguments, value)
    kinds = (int, float) if isinstance(value, float) else (int,)
    named = [type(value)(each) for each in stated if type(each) in kinds]
    # A solver that is given fewer iterations is not expected to be right.
    yield from ((each, False) for each in named if each > value or not trials.coverage.loops)
    sizes = {size for each in trials.real.tensors.values() for size in (*each.shape, each.numel())}
    if isinstance(value, float) or value not in sizes - {1}:
        yield from ((each, True) for each in numbers_near(value)[:1])


def _is_tiny(value: object) -> bool:
    return type(value) is float and 0 < value <= tolerances.LARGEST_GUARD


def _is_coefficient(trials: Trials, key: Key) -> bool:
    """Whether the output is linear in the option, far beyond its real value."""
    calls = [trials.forward(variant_of(trials, key, each).arguments) for each in (0.05, 0.5, 0.95)]
    if not all(calls):
        return False
    low, middle, high = (
        torch.cat([each.value().to_dense().flatten() for each in call.outputs]).to(torch.complex128)
        for call in filter(None, calls)
    )
    is_alike = low.shape == middle.shape == high.shape
    return is_alike and bool((low + high - 2 * middle).norm() < 1e-2 * (high - low).norm())


def _annotated(annotation: Any) -> Iterator[object]:
    if typing.get_origin(annotation) is typing.Literal:
        yield from typing.get_args(annotation)
    elif annotation is type(None):
        yield None
    elif type(None) in typing.get_args(annotation):
        for each in typing.get_args(annotation):
            yield from _annotated(each)
