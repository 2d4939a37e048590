"""Follows the elements of an integer input to its first floating-point activation."""

from __future__ import annotations

import functools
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
    index_select gather unfold swapdims moveaxis fliplr flipud rot90 tile tensor_split view_as
    reshape_as expand_as take_along_dim""".split()
)
_JOINING = frozenset("cat stack hstack vstack".split())


@dataclass(frozen=True, eq=False)
class InputOrigin:
    """Which element of an input each element of a tensor stands for."""

    name: str
    shape: tuple[int, ...]
    """The shape of the module's input."""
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
    elements = functools.partial(_elements, origin.name, origin_of)
    others = dict(kwargs)
    first, *rest = args or [others.pop("input", others.pop("tensors", None))]
    if first is read and name in _REARRANGING:
        moved = callee.run(elements(read), *rest, **others)
    elif name in _JOINING:
        moved = callee.run([elements(each) for each in first], *rest, **others)
    elif name == "pad":
        given = dict(zip(("pad", "mode"), rest, strict=False)) | others
        mode = given.get("mode", "constant")
        filling = -1 if mode == "constant" else None
        moved = torch.nn.functional.pad(elements(read), given["pad"], mode, filling)
    elif name == "embedding_bag" and read.dim() == 2:
        moved = elements(read)[:, 0]
    else:
        kept = replace(origin, elements=elements(read))
        return [kept if each.shape[: read.dim()] == read.shape else None for each in results]
    pieces = [moved] if isinstance(moved, Tensor) else moved
    return [replace(origin, elements=piece) for piece in pieces]


def origin_after_assignment(
    target: Tensor, index: Any, value: Tensor, origin_of: Callable[[Tensor], InputOrigin | None]
) -> InputOrigin:
    """The origin of `target` after `target[index] = value`, where `value` has an origin."""
    origin = origin_of(value)
    assert origin is not None
    elements = _elements(origin.name, origin_of, target).clone()
    elements[index] = _elements(origin.name, origin_of, value).to(target.device)
    return replace(origin, elements=elements)


def _elements(
    name: str, origin_of: Callable[[Tensor], InputOrigin | None], tensor: Tensor
) -> Tensor:
    """For each element of the tensor, its flat index in the input of this name, or -1."""
    own = origin_of(tensor)
    if own is None or own.name != name:
        return torch.full_like(tensor, -1, dtype=torch.long)
    flat = own.flat(tensor.device)
    return flat[(..., *[None] * (tensor.dim() - flat.dim()))].expand(tensor.shape).contiguous()
