"""What a caller might never pass, as changes to a call spec on which the gradient was wrong."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gradlint.runtime.search.invent.call_spec import CallSpec
from gradlint.runtime.search.invent.handling import CONTENTS, Handling, is_weight
from gradlint.runtime.search.invent.values import OMITTED, SQUARE, ArgumentSpec, Array, Axis, Code

_DOMAINS = {
    "symmetric": "symmetric",
    "positive definite": "positive-definite",
    "lower triangular": "lower-triangular",
    "upper triangular": "upper-triangular",
    "probabilities": "sums-to-one",
    "of unit norm": "unit-norm",
}
"""Contents that also restrict the directions in which an input can move."""
_TRIANGULAR = re.compile(r"tril|chol|^L$")
_TAKES_BATCHES = r"dim=|axis=|\.\.\.|-1\b|(sum|mean)\(\d|batch"
_OF_INTEGERS = ("distinct indices", "sorted indices", "labels", "lengths", "all true")


@dataclass(frozen=True)
class Restriction:
    spec: CallSpec
    words: str
    domain: str | None = None
    may_be_screened: bool = True
    """False where a mismatch may remain that only a trace can excuse."""


def constants_of(spec: CallSpec) -> Iterator[Restriction]:
    """For a backward that gives some input no gradient: each alone, then all after the data."""
    variables = {hole: each for hole, each in spec.arrays.items() if each.requires_grad}
    groups = [[hole] for hole in variables] + [list(variables)[1:]] * (len(variables) > 2)
    for group in groups if len(variables) > 1 else ():
        if not any(map(is_weight, group)):
            arrays = {hole: variables[hole] for hole in group}
            yield _changed(
                spec, arrays, "constant" if group[1:] else "a constant", is_constant=True
            )


def named_in(spec: CallSpec) -> Restriction | None:
    """What the parameters' own names say of their contents."""
    contents = "lower triangular"
    named = {
        hole: each
        for hole, each in spec.arrays.items()
        if _TRIANGULAR.search(hole.name) and each.is_float and _can_hold(each, contents)
    }
    restriction = _changed(spec, named, contents, contents=contents)
    return dataclasses.replace(restriction, domain=_DOMAINS[contents]) if named else None


def restrictions_of(spec: CallSpec, handling: Handling) -> Iterator[Restriction]:
    """The likeliest first."""
    floats = {hole: each for hole, each in spec.arrays.items() if each.is_float}
    groups = [{hole: each} for hole, each in floats.items()] + [floats] * (len(floats) > 1)
    for contents in CONTENTS:
        able = {
            h
            for h, e in floats.items()
            if _can_hold(e, contents) and handling.may_require(h, contents)
        }
        for group in groups:
            if group.keys() <= able:
                restriction = _changed(spec, group, contents, contents=contents)
                is_flat = contents != "log-probabilities"
                domain = _DOMAINS.get(contents)
                yield dataclasses.replace(restriction, domain=domain, may_be_screened=is_flat)
                if contents == "positive definite":  # Solvers need both to converge.
                    precise = restriction.spec.set_to(dtype="float64")
                    yield Restriction(precise, f"{restriction.words}, in float64", domain)
    for hole, each in spec.arrays.items():
        for contents in () if each.is_float else _OF_INTEGERS:
            yield _changed(spec, {hole: each}, contents, contents=contents)
        if floats and not each.is_float:  # Labels that merely broadcast may be meant to be soft.
            axes = max((other.axes for other in floats.values()), key=len)
            soft = Array(axes, "probabilities", is_constant=True)
            yield Restriction(spec.given({hole: soft}), f"`{hole.name}` is probabilities")
    yield from _ordered_pairs(spec, floats)
    yield from _other_shapes(spec, takes_batches=bool(re.search(_TAKES_BATCHES, handling.source)))
    yield from _other_values(spec)
    yield Restriction(spec.set_to(dtype="float64"), "its inputs are float64")


def _changed(
    spec: CallSpec, arrays: Mapping[ArgumentSpec, Array], what: str, **changes: object
) -> Restriction:
    changed = {hole: dataclasses.replace(each, **changes) for hole, each in arrays.items()}  # type: ignore[arg-type]
    names = " and ".join(f"`{hole.name}`" for hole in arrays)
    return Restriction(spec.given(changed), f"{names} {'are' if len(arrays) > 1 else 'is'} {what}")


def _can_hold(array: Array, contents: str) -> bool:
    if array.contents == "complex" or not array.axes:
        return contents in ("positive", "negative") and array.contents != "complex"
    return contents not in SQUARE or (len(array.axes) > 1 and array.axes[-1] == array.axes[-2])


def _ordered_pairs(spec: CallSpec, floats: Mapping[ArgumentSpec, Array]) -> Iterator[Restriction]:
    for (low, below), (high, above) in zip(floats.items(), list(floats.items())[1:], strict=False):
        if len(floats) > 2 and below.axes == above.axes:
            ordered = {
                low: dataclasses.replace(below, contents="negative"),
                high: dataclasses.replace(above, contents="positive"),
            }
            yield Restriction(spec.given(ordered), f"`{low.name}` is below `{high.name}`")


def _other_shapes(spec: CallSpec, *, takes_batches: bool) -> Iterator[Restriction]:
    """Never a smaller batch for code that knows of batches: that hides a forgotten sum."""
    arrays = spec.arrays
    top = max((len(each.axes) for each in arrays.values()), default=0)
    largest = {hole: each for hole, each in arrays.items() if len(each.axes) == top}
    shapes: list[tuple[Axis, ...]] = [("n",) * rank for rank in range(1 + takes_batches, 6)]
    for axes in (*shapes, ("n", 3), ("n", 2)):
        yield _reshaped(spec, largest, axes)
    for hole, each in arrays.items() if len(arrays) > 1 else ():
        # The data comes first, and what follows may be one number, or one for each row or channel.
        is_first = hole is next(iter(largest))
        for axes in shapes[:4] if is_first else (("n",), (), ("n", 1), *shapes[:4]):
            yield _reshaped(spec, {hole: each}, axes)


def _reshaped(
    spec: CallSpec, arrays: Mapping[ArgumentSpec, Array], axes: tuple[Axis, ...]
) -> Restriction:
    shape = list(Array(axes).shape(spec.setting.n))
    return _changed(spec, arrays, f"of a shape like {shape}", axes=axes)


def _other_values(spec: CallSpec) -> Iterator[Restriction]:
    """For the numbers that were invented, and the tensors that might have been numbers."""
    for hole in spec.holes:
        is_number = isinstance(value := spec[hole], Code) and _is_number(value)
        if value is OMITTED or is_weight(hole) or not (is_number or hole in spec.arrays):
            continue
        # 0 and 1 would hide a forgotten term or factor.
        numbers = [each for each in hole.choices if isinstance(each, Code) and _is_number(each)]
        for other in [each for each in numbers if each.template not in ("0", "1", "1.0")][:3]:
            text = other.text(spec.setting)
            yield Restriction(spec.given({hole: other}), f"`{hole.name}` is a number like {text}")


def _is_number(code: Code) -> bool:
    return bool(re.fullmatch(r"-?[\d.]+(e-?\d+)?|\{n\}", code.template))
