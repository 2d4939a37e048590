"""Sends a gradient back from some indices, and sees whether it reaches the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlint.core.expectations import CAUSAL
from gradlint.runtime import internals
from gradlint.runtime.leaks.axes import Alignment
from gradlint.runtime.leaks.shadow import Activation

_MOST_CUTS = 8
_NOISE = {torch.float16: 1e-3, torch.bfloat16: 4e-3}
_LEAST_NOISE = 1e-5
"""Relative to the largest gradient. A convolution by FFT, say, is causal only up to rounding."""

Seeds = Sequence[tuple[Activation, int]]


class Reading(NamedTuple):
    allowed: float
    """The largest gradient at an index that may have one."""
    leaked: float
    at: int
    input: str
    is_finite: bool


def splits(kind: str, size: int) -> Iterator[Tensor]:
    """Sets of indices that must not depend on the rest."""
    indices = torch.arange(size, device="cpu")
    if kind == CAUSAL:
        # Neighbouring cuts, since one may fall on the border between two blocks.
        some = [size // 2 - 1, size // 2, 0, 1, 2, size // 3, size - 3, size - 2]
        for cut in range(size - 1) if size - 1 <= _MOST_CUTS else dict.fromkeys(some):
            yield indices <= cut
    else:
        # Any two indices differ in some bit.
        for bit in range((size - 1).bit_length()):
            yield from ((indices >> bit) % 2 == value for value in (0, 1))


def gradients(
    outputs: Sequence[Any], incoming: Sequence[Tensor], inputs: Sequence[Any]
) -> Sequence[Tensor | None]:
    """A backward pass that keeps its graph. Outputs and inputs may be tensors or gradient edges."""
    return internals.vjp(outputs, incoming, inputs, retain_graph=True, create_graph=False)


def cotangents(seeds: Seeds, chosen: Tensor) -> list[Tensor]:
    """Random, since a constant would vanish behind a softmax or a normalisation."""
    generator, made = torch.Generator().manual_seed(0), []
    for seed, axis in seeds:
        values = torch.randn(seed.shape, generator=generator, device="cpu")
        values *= chosen.view(-1, *[1] * (len(seed.shape) - axis - 1))
        made.append(values.to(seed.device, seed.dtype))
    return made


class Prober:
    def __init__(self, alignment: Alignment, activations: Sequence[Activation]) -> None:
        self.alignment = alignment
        self.noise = max(_NOISE.get(each.dtype, _LEAST_NOISE) for each in activations)

    def leaks(self, reading: Reading) -> bool:
        return reading.leaked > self.noise * reading.allowed

    def read(self, seeds: Seeds, chosen: Tensor, seeded: Tensor | None = None) -> Reading:
        """The gradient starts at the `seeded` indices, by default all the `chosen`."""
        sources = self.alignment.sources
        found = gradients(
            [seed.edge for seed, _ in seeds],
            cotangents(seeds, chosen if seeded is None else seeded),
            [source.leaf for source, _ in sources],
        )
        allowed, worst, is_finite = 0.0, (0.0, 0, ""), True
        for (source, axis), gradient in zip(sources, found, strict=True):
            if gradient is None or not gradient.numel():
                continue
            indices = source.origin.indices(axis, gradient).expand(gradient.shape)
            is_barred = ~chosen.to(gradient.device)[indices] & (indices >= 0)
            is_finite &= bool(gradient[is_barred].isfinite().all())
            sizes = gradient.abs().nan_to_num(0.0, 0.0)
            allowed = max(allowed, float((sizes * ~is_barred).max()))
            size, at = (sizes * is_barred).flatten().max(0)
            worst = max(worst, (float(size), int(indices.flatten()[at]), source.origin.name))
        return Reading(allowed, *worst, is_finite)

    def narrow(self, chosen: Tensor, reading: Reading) -> tuple[int, Reading]:
        """One index of the output that sees what it should not, by halving."""
        suspects = chosen.nonzero().flatten()
        while len(suspects) > 1:
            rest, half = suspects.tensor_split(2)
            only = torch.zeros_like(chosen).index_fill(0, half, True)
            again = self.read(self.alignment.outputs, chosen, only)
            suspects, reading = (half, again) if self.leaks(again) else (rest, reading)
        only = torch.zeros_like(chosen).index_fill(0, suspects, True)
        again = self.read(self.alignment.outputs, chosen, only)
        return int(suspects[0]), again if self.leaks(again) else reading
