"""Follows the elements of an integer input to its first floating-point activation."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime.record.callee import Callee

_REARRANGING = frozenset(
    """__getitem__ view reshape flatten unflatten squeeze unsqueeze transpose swapaxes t T mT
    permute movedim narrow select expand repeat repeat_interleave flip roll split chunk unbind
    index_select gather unfold""".split()
)
_JOINING = frozenset("cat concat concatenate stack".split())


@dataclass(frozen=True, eq=False)
class InputOrigin:
    """Which element of an input each element of a tensor stands for."""

    name: str
    shape: tuple[int, ...]
    """Of the input."""
    is_integer: bool
    elements: Tensor | None = None
    """Flat indices, or -1 for none, over the tensor's leading axes. None for the input itself."""

    def flat(self, device: torch.device) -> Tensor:
        if self.elements is not None:
            return self.elements.to(device)
        return torch.arange(math.prod(self.shape), device=device).view(self.shape)

    def indices(self, axis: int, like: Tensor) -> Tensor:
        """Along the input's axis, or -1; they broadcast against `like`."""
        if self.elements is None:
            indices = torch.arange(self.shape[axis], device=like.device)
            return indices.view(-1, *[1] * (like.dim() - axis - 1))
        flat = self.elements.to(like.device)
        indices = flat // math.prod(self.shape[axis + 1 :]) % self.shape[axis]
        return indices.where(flat >= 0, -1)[(..., *[None] * (like.dim() - flat.dim()))]


def origins_of_results(
    callee: Callee,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    read: Tensor,
    results: Sequence[Tensor],
    origin_of: Callable[[Tensor], InputOrigin | None],
) -> Sequence[InputOrigin | None]:
    """`read` is the first of the op's arguments that has an origin."""
    origin, name = origin_of(read), callee.short_name
    assert origin is not None

    def elements(tensor: Tensor) -> Tensor:
        own = origin_of(tensor)
        if own is None or own.name != origin.name:
            return torch.full_like(tensor, -1, dtype=torch.long)
        flat = own.flat(tensor.device)
        return flat[(..., *[None] * (tensor.dim() - flat.dim()))].expand(tensor.shape).contiguous()

    if args and args[0] is read and name in _REARRANGING:
        moved = callee.run(elements(read), *args[1:], **kwargs)
    elif args and name in _JOINING:
        moved = callee.run([elements(each) for each in args[0]], *args[1:], **kwargs)
    elif args and name == "pad":
        moved = torch.nn.functional.pad(elements(read), [*args, *kwargs.values()][1], value=-1)
    elif name == "embedding_bag" and read.dim() == 2:
        moved = elements(read)[:, 0]
    else:
        kept = replace(origin, elements=elements(read))
        return [kept if each.shape[: read.dim()] == read.shape else None for each in results]
    pieces = [moved] if isinstance(moved, Tensor) else moved
    return [replace(origin, elements=piece) for piece in pieces]
