"""What a caller might never pass, as changes to a call spec on which the gradient was wrong."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gradlint.runtime.search.invent.call_spec import CallSpec
from gradlint.runtime.search.invent.values import OMITTED, SQUARE, ArgumentSpec, Array, Axis, Code


class RestrictionKind(enum.Enum):
    MATRIX = enum.auto()
    RANGE = enum.auto()
    NORMALISED = enum.auto()
    DISTINCT = enum.auto()
    NUMBER_FOR_TENSOR = enum.auto()
    OTHER = enum.auto()


_KINDS = {
    **dict.fromkeys(SQUARE[:-1], RestrictionKind.MATRIX),
    **dict.fromkeys(("positive", "between 0 and 1", "negative", "labels"), RestrictionKind.RANGE),
    **dict.fromkeys(
        ("of unit norm", "probabilities", "log-probabilities", "sorted"), RestrictionKind.NORMALISED
    ),
    "orthogonal": RestrictionKind.MATRIX,
    "zero or one": RestrictionKind.OTHER,
    "distinct indices": RestrictionKind.DISTINCT,
    "sorted indices": RestrictionKind.OTHER,
}
"""By the contents of an array, in the order in which they are tried."""
_OF_INTEGERS = ("labels", "distinct indices", "sorted indices")
_DOMAINS = {
    "symmetric": "symmetric",
    "positive definite": "positive-definite",
    "lower triangular": "lower-triangular",
    "upper triangular": "upper-triangular",
    "probabilities": "sums-to-one",
    "of unit norm": "unit-norm",
}
"""Contents that also restrict the directions in which an input can move."""
_ASSERTIONS = {
    "positive": "({0} > 0).all()",
    "between 0 and 1": "(({0} >= 0) & ({0} <= 1)).all()",
    "negative": "({0} < 0).all()",
}


@dataclass(frozen=True)
class Restriction:
    spec: CallSpec
    words: str
    kind: RestrictionKind = RestrictionKind.OTHER
    changed: tuple[ArgumentSpec, ...] = ()
    domain: str | None = None
    assertion: str | None = None
    """What forward could assert, where no domain can be declared."""
    may_be_screened: bool = True
    """False where a mismatch may remain that only a trace can excuse."""

    def with_fewer_indices(self) -> CallSpec:
        arrays = {hole: self.spec.arrays[hole] for hole in self.changed}
        return self.spec.given(
            {h: dataclasses.replace(e, axes=(*e.axes[:-1], "n/2")) for h, e in arrays.items()}
        )


def constants_of(spec: CallSpec, kept_on_ctx: set[str]) -> Iterator[Restriction]:
    """For a backward that gives some input no gradient: each alone, then all after the data."""
    variables = {hole: each for hole, each in spec.arrays.items() if each.requires_grad}
    if len(variables) < 2:
        return
    for hole in variables:
        yield from _numbers_for(spec, hole, 1) if hole.name in kept_on_ctx else ()
    for group in [[hole] for hole in variables] + [list(variables)[1:]] * (len(variables) > 2):
        arrays = {hole: variables[hole] for hole in group}
        what = "constant" if group[1:] else "a constant"
        assertion = _assertion("not {0}.requires_grad", arrays)
        yield dataclasses.replace(
            _changed(spec, arrays, what, is_constant=True), assertion=assertion
        )


def restrictions_of(spec: CallSpec, *, takes_batches: bool) -> Iterator[Restriction]:
    floats = {hole: each for hole, each in spec.arrays.items() if each.is_float}
    groups = [{hole: each} for hole, each in spec.arrays.items()] + [floats] * (len(floats) > 1)
    for contents in _KINDS:
        for group in groups:
            if all(_can_hold(each, contents) for each in group.values()):
                yield (restriction := with_contents(spec, group, contents))
                if contents == "positive definite":  # Solvers need both to converge.
                    precise, words = restriction.spec.set_to(dtype="float64"), restriction.words
                    yield dataclasses.replace(
                        restriction, spec=precise, words=f"{words}, in float64"
                    )
    for hole, each in spec.arrays.items():
        if floats and not each.is_float:  # Labels that merely broadcast may be meant to be soft.
            axes = max((other.axes for other in floats.values()), key=len)
            soft = Array(axes, "probabilities", is_constant=True)
            yield Restriction(spec.given({hole: soft}), f"`{hole.name}` is probabilities")
    yield from _ordered_pairs(spec, floats)
    yield from _other_shapes(spec, takes_batches=takes_batches)
    for hole in spec.holes:
        yield from _numbers_for(spec, hole, 3)
    yield Restriction(spec.set_to(dtype="float64"), "its inputs are float64")


def with_contents(
    spec: CallSpec, arrays: Mapping[ArgumentSpec, Array], contents: str
) -> Restriction:
    return dataclasses.replace(
        _changed(spec, arrays, contents, contents=contents),
        kind=_KINDS[contents],
        domain=_DOMAINS.get(contents),
        assertion=_assertion(_ASSERTIONS.get(contents), arrays),
        may_be_screened=contents != "log-probabilities",
    )


def _changed(
    spec: CallSpec, arrays: Mapping[ArgumentSpec, Array], what: str, **changes: object
) -> Restriction:
    changed = {hole: dataclasses.replace(each, **changes) for hole, each in arrays.items()}  # type: ignore[arg-type]
    names = " and ".join(f"`{hole.name}`" for hole in arrays)
    words = f"{names} {'are' if len(arrays) > 1 else 'is'} {what}"
    return Restriction(spec.given(changed), words, changed=tuple(arrays))


def _assertion(condition: str | None, arrays: Mapping[ArgumentSpec, Array]) -> str | None:
    return condition and "assert " + " and ".join(condition.format(hole.name) for hole in arrays)


def _can_hold(array: Array, contents: str) -> bool:
    if not array.is_float or contents in _OF_INTEGERS:
        return not array.is_float and contents in _OF_INTEGERS
    if array.contents == "complex" or not array.axes:
        return contents in ("positive", "negative") and array.contents != "complex"
    if contents == "zero or one":  # There `x * x` is `x`, so a variable could hide any mistake.
        return array.is_constant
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


def _numbers_for(spec: CallSpec, hole: ArgumentSpec, most: int) -> Iterator[Restriction]:
    """In place of a number that was invented, or of a tensor that might have been one."""
    value, is_array = spec[hole], hole in spec.arrays
    if value is OMITTED or not (is_array or (isinstance(value, Code) and _is_number(value))):
        return
    kind = RestrictionKind.NUMBER_FOR_TENSOR if is_array else RestrictionKind.OTHER
    numbers = [each for each in hole.choices if isinstance(each, Code) and _is_number(each)]
    # 0 and 1 would hide a forgotten term or factor.
    for other in [each for each in numbers if each.template not in ("0", "1", "1.0")][:most]:
        words = f"`{hole.name}` is a number like {other.text(spec.setting)}"
        yield Restriction(spec.given({hole: other}), words, kind, (hole,))


def _is_number(code: Code) -> bool:
    return bool(re.fullmatch(r"-?[\d.]+(e-?\d+)?|\{n\}", code.template))
