"""Which of a module's inputs and outputs have the axis, and where."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlint.core.conventions import CONTEXT_INPUTS, DECODED_INPUTS, SHARED_INPUTS
from gradlint.core.expectations import CAUSAL, Expectation
from gradlint.runtime import internals
from gradlint.runtime.leaks.origins import InputOrigin
from gradlint.runtime.leaks.shadow import Activation, ShadowInput

_DEEPEST = 4


class Alignment(NamedTuple):
    """Each with its own number for the axis."""

    sources: list[tuple[ShadowInput, int]]
    outputs: list[tuple[Activation, int]]
    size: int


def tensors_of(tree: object, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        if tree.layout == torch.strided and internals.is_ordinary(tree):
            yield tree
        return
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif isinstance(tree, torch.distributions.Distribution):
        tree = list(vars(tree).values())
    elif dataclasses.is_dataclass(tree):
        tree = [getattr(tree, field.name, None) for field in dataclasses.fields(tree)]
    if isinstance(tree, (list, tuple)) and depth < _DEEPEST:
        for item in tree:
            yield from tensors_of(item, depth + 1)


def inputs_of(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """A mask or a table of positions is shared, even when one of its sizes is that of the batch."""
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names += [f"argument {position}" for position in range(len(names), len(args))]
    for name, value in [*zip(names, args, strict=False), *kwargs.items()]:
        for key, part in value.items() if isinstance(value, Mapping) else [(name, value)]:
            for tensor in () if key in SHARED_INPUTS else tensors_of(part):
                if tensor.dim() and tensor.dtype is not torch.bool:
                    yield str(key), tensor


def align(
    expectation: Expectation, sources: Sequence[ShadowInput], outputs: Sequence[Activation]
) -> Alignment | None:
    """The first input that shares the axis with an output sets its size."""
    if expectation.kind == CAUSAL:
        # A decoder may see all of what it is conditioned on.
        decoded = [each for each in sources if each.origin.name in DECODED_INPUTS]
        own = [each for each in sources if each.origin.name not in CONTEXT_INPUTS]
        sources = decoded or own or sources
    pairs = [
        (source, output, *axes)
        for source in sources
        for output in outputs
        if (axes := _shared_axis(expectation.axis, source.origin, output.shape))
    ]
    # Where sizes agree by chance, as for a recurrent state, the axes before them seldom do.
    pairs = [
        (source, output, i, o)
        for source, output, i, o in pairs
        if source.origin.shape[:i] == output.shape[:o]
    ] or pairs
    if not pairs:
        return None
    size = pairs[0][1].shape[pairs[0][3]]
    pairs = [pair for pair in pairs if pair[1].shape[pair[3]] == size]
    # A further output with that size on two axes may have the other one in its place.
    pairs = [pair for pair in pairs if pair[1] is pairs[0][1] or pair[1].shape.count(size) == 1]
    return Alignment(
        list({id(source): (source, i) for source, _, i, _ in pairs}.values()),
        list({output: o for _, output, _, o in pairs}.items()),
        size,
    )


def _shared_axis(axis: int, origin: InputOrigin, shape: torch.Size) -> tuple[int, int] | None:
    inner, outer = (axis + rank * (axis < 0) for rank in (len(origin.shape), len(shape)))
    # Token ids lack the features' axis, so a negative one may count from either end.
    ways = [(outer, outer), (inner, outer), (inner, inner)] if origin.is_integer else []
    for i, o in ways or [(inner, outer)]:
        if 0 <= i < len(origin.shape) and 0 <= o < len(shape) and origin.shape[i] == shape[o] > 1:
            return i, o
    return None
