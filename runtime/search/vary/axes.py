"""Variants in the number of axes, and in which operands broadcast.

Much code is meant for one rank only, and does not say so. So these variants count only if they run
a branch that was written for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gradlint.core.names import listed
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.arguments import Arguments
from gradlint.runtime.search.vary.variant import OfRank

_CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "given a further leading axis": lambda tensor: torch.stack([tensor, tensor.flip(0)]),
    "stripped of the leading axis": lambda tensor: tensor[0].clone(),
    "broadcast along the leading axis": lambda tensor: tensor[:1].clone(),
}


def variants(call: Call, real: Arguments) -> Iterator[OfRank]:
    """For all the tensors that share their leading axis with the first, and for each alone."""
    tensors = {
        index: tensor
        for index, tensor in real.tensors.items()
        if tensor.layout == torch.strided and tensor.dim() and tensor.numel()
    }
    sizes = {index: len(tensor) for index, tensor in tensors.items()}
    batched = tuple(index for index, size in sizes.items() if size == sizes[min(sizes)])
    for group in filter(None, dict.fromkeys([batched, *((index,) for index in tensors)])):
        names = listed([f"`{call.input_name(index)}`" for index in group])
        for words, change in _CHANGES.items():
            changed = real.with_tensors({index: change(tensors[index]) for index in group})
            yield OfRank(changed, f"{names} {words}")
