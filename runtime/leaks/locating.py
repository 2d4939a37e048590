"""Finds the first op through which a known leak passes."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence

from torch import Tensor

from gradlint.runtime.leaks.probing import Prober, Seeds, cotangents, gradients
from gradlint.runtime.leaks.shadow import Activation


def first_leaking_op(
    prober: Prober, activations: Sequence[Activation], chosen: Tensor
) -> Activation:
    """Going back from the output would find the last, so go back from the earliest tainted one."""
    outputs = prober.alignment.outputs
    reached = _reached(outputs, activations, chosen)
    source, axis = prober.alignment.sources[0]
    size, leading = len(chosen), source.origin.shape[: axis + 1]
    # Attention scores have the axis twice, and rightly hold the future until they are masked.
    plain = [
        each
        for each in reached
        if each.shape[: axis + 1] == leading and each.shape.count(size) == 1
    ]
    at = bisect.bisect(plain, False, key=lambda a: prober.leaks(prober.read([(a, axis)], chosen)))
    seeds = [(plain[at], axis)] if at < len(plain) else outputs
    return _crossing(_reached(seeds, activations, chosen), chosen, prober.noise) or seeds[0][0]


def _reached(
    seeds: Seeds, activations: Sequence[Activation], chosen: Tensor
) -> dict[Activation, Tensor]:
    edges = [seed.edge for seed, _ in seeds]
    found = gradients(edges, cotangents(seeds, chosen), [each.edge for each in activations])
    pairs = zip(activations, found, strict=True)
    return {each: gradient for each, gradient in pairs if gradient is not None and gradient.any()}


def _crossing(reached: dict[Activation, Tensor], chosen: Tensor, noise: float) -> Activation | None:
    """The op that gets a gradient at the chosen indices alone, and sends one to others."""
    strayed = (each for each in reversed(reached) if _strays(reached[each], chosen, noise))
    if (last := next(strayed, None)) is None:
        return None
    makers, reduced = {each.edge: each for each in reached}, None
    # A statistic without the axis is blamed on the op that reduced the axis away.
    earlier: Activation | None = last
    while earlier is not None and earlier.site and not _has_axis(reached[earlier], len(chosen)):
        reduced, earlier = earlier, next((makers[e] for e in earlier.reads if e in makers), None)
    if reduced is not None:
        return reduced
    for user, incoming in reached.items():
        if last.edge in user.reads:
            (sent,) = gradients([user.edge], [incoming], [last.edge])
            if sent is not None and _strays(sent, chosen, noise):
                return user
    return None


def _has_axis(gradient: Tensor, size: int) -> bool:
    return any(length % size == 0 for length in gradient.shape)


def _strays(gradient: Tensor, chosen: Tensor, noise: float) -> bool:
    """Whether it reaches other indices, wherever the axis may now be."""
    sizes = gradient.abs().nan_to_num(0.0, 0.0)
    return all(
        bool(profile.cpu()[~chosen].max() > noise * sizes.max())
        for profile in _profiles(sizes, len(chosen))
    )


def _profiles(sizes: Tensor, size: int) -> Iterator[Tensor]:
    for axis, length in enumerate(sizes.shape):
        if length % size == 0:
            along = sizes.movedim(axis, 0).reshape(length, -1).amax(1)
            # It may be merged with a neighbour, as the batch is with the heads.
            yield from (along.view(size, -1).amax(1), along.view(-1, size).amax(0))
