"""Invented arguments. Each is Python text, so that a call can be shown as it was run."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gradlint.runtime.domains import move_into
from gradlint.runtime.search.invent.stand_in import StandIn

Axis = int | str
"""A length, or a formula in `n`, the size that a call spec's axes share."""

_FLOATS = {
    "real": "torch.randn({shape}{floats})",
    "positive": "torch.rand({shape}{floats}).add(0.5)",
    "between 0 and 1": "torch.rand({shape}{floats}).mul(0.8).add(0.1)",
    "negative": "torch.rand({shape}{floats}).sub(1.2)",
    "small": "torch.randn({shape}{floats}).div(10)",
    "sorted": "torch.randn({shape}{floats}).sort().values",
    "zero or one": "torch.rand({shape}{floats}).round()",
    "probabilities": "torch.randn({shape}{floats}).softmax(-1)",
    "log-probabilities": "torch.randn({shape}{floats}).log_softmax(-1)",
    "of unit norm": "torch.nn.functional.normalize(torch.randn({shape}{floats}), dim=-1)",
    "symmetric": "(m := torch.randn({shape}{floats})).add(m.mT)",
    "positive definite": "((m := torch.randn({shape}{floats})) @ m.mT + {eye})",
    "lower triangular": "torch.randn({shape}{floats}).tril().add(4 * {eye})",
    "upper triangular": "torch.randn({shape}{floats}).triu().add(4 * {eye})",
    "orthogonal": "torch.linalg.qr(torch.randn({shape}{floats})).Q.contiguous()",
    "complex": "torch.randn({shape}, dtype=torch.complex64{device})",
}
_INTEGERS = {
    "indices": "torch.randint({n}, {shape}{integers})",
    "distinct indices": "torch.rand({shape}{device}).argsort(){cast}",
    "sorted indices": "torch.randint({n}, {shape}{integers}).sort().values",
    "labels": "torch.randint(1, {n}, {shape}{integers})",
    "lengths": "torch.full({shape}, {n}{integers})",
    "ones": "torch.full({shape}, 1{integers})",
    "offsets": "torch.arange({last}{integers})",
    "bounds": "torch.tensor([0, {n}]{integers})",
    "a mask": "torch.rand({shape}{device}).lt(0.7)",
    "all true": "torch.full({shape}, True{device})",
}
FLOATS, INTEGERS = tuple(_FLOATS), tuple(_INTEGERS)
SQUARE = ("symmetric", "positive definite", "lower triangular", "upper triangular", "orthogonal")
"""The contents that only square matrices can have."""
LAYOUTS = {"dense": "", "coo": ".to_sparse()", "csr": ".to_sparse_csr()"}


@dataclass(frozen=True)
class Setting:
    """What all the arguments of a call have in common."""

    n: int = 4
    dtype: str = "float32"
    device: str = "cpu"


@dataclass(frozen=True)
class Array:
    axes: tuple[Axis, ...] = ("n", "n")
    contents: str = "real"
    layout: str = "dense"
    is_int32: bool = False
    is_constant: bool = False
    count: int | None = None
    """How many there are, in a list."""
    factor: float = 1
    domains: tuple[str, ...] = ()
    """The domains that are declared for this argument."""

    @property
    def mentions(self) -> Imported | None:
        return Imported("gradlint.runtime.repro", "move_into", move_into) if self.domains else None

    @property
    def is_float(self) -> bool:
        return self.contents in _FLOATS

    def shape(self, n: int) -> tuple[int, ...]:
        lengths = {"n": n, "n/2": max(n // 2, 1), "2n": 2 * n, "3n": 3 * n, "n+1": n + 1}
        return tuple(lengths[axis] if isinstance(axis, str) else axis for axis in self.axes)

    def text(self, setting: Setting) -> str:
        shape = self.shape(setting.n)
        last = shape[-1] if shape else 1
        device = f", device={setting.device!r}" * (setting.device != "cpu")
        floats = f", dtype=torch.{setting.dtype}" * (setting.dtype != "float32") + device
        text = (_FLOATS | _INTEGERS)[self.contents].format(
            shape=list(shape),
            last=last,
            n=setting.n,
            device=device,
            floats=floats,
            integers=", dtype=torch.int32" * self.is_int32 + device,
            cast=".int()" * self.is_int32,
            eye=f"torch.eye({last}{floats})",
        )
        text += f".mul({self.factor})" * (self.factor != 1)
        text = f"move_into({list(self.domains)}, {text})" if self.domains else text
        text += LAYOUTS[self.layout] + ".requires_grad_()" * self.requires_grad
        return text if self.count is None else f"[{text} for _ in range({self.count})]"

    @property
    def requires_grad(self) -> bool:
        return self.is_float and not self.is_constant


@dataclass(frozen=True)
class Imported:
    """A name that a module defines."""

    module: str
    name: str
    value: Any = field(compare=False)


STAND_IN = Imported(StandIn.__module__, StandIn.__name__, StandIn)


@dataclass(frozen=True)
class Code:
    """An expression. `{n}` stands for the shared size, and `{to}` moves a module."""

    template: str
    mentions: Imported | None = None
    is_opaque: bool = False
    """The value stands in for a callable, of which the code may expect a certain result."""

    def text(self, setting: Setting) -> str:
        moves = [repr(setting.device)] * (setting.device != "cpu")
        moves += [f"torch.{setting.dtype}"] * (setting.dtype != "float32")
        return (
            self.template.replace("{n}", str(setting.n))
            .replace("{half}", str(max(setting.n // 2, 1)))
            .replace("{to}", f".to({', '.join(moves)})" * bool(moves))
            .replace("{dtype}", f"torch.{setting.dtype}")
            .replace("{device}", repr(setting.device))
        )


OMITTED = Code("")


@dataclass(frozen=True)
class Instance:
    """An object of one of the package's own classes."""

    mentions: Imported
    holes: tuple[ArgumentSpec, ...]


Value = Array | Code | Instance


@dataclass(frozen=True, eq=False)
class ArgumentSpec:
    """A parameter that needs a value."""

    parameter: inspect.Parameter
    choices: tuple[Value, ...]
    """The likeliest first. Any shape or contents may be tried for an array."""
    aliases: frozenset[str] = field(default_factory=frozenset)
    """The names that the code knows it by."""

    @property
    def name(self) -> str:
        return self.parameter.name

    @property
    def is_starred(self) -> bool:
        return self.parameter.kind is self.parameter.VAR_POSITIONAL


def holes_in_use(
    holes: tuple[ArgumentSpec, ...], values: Mapping[ArgumentSpec, Value]
) -> Iterator[ArgumentSpec]:
    for hole in holes:
        yield hole
        if isinstance(value := values.get(hole, hole.choices[0]), Instance):
            yield from holes_in_use(value.holes, values)
