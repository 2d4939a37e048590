"""Refuses the values that an accelerator's kernel would answer with a device-side assert.

On the CPU a bad index or probability raises, and the replay is dropped. On CUDA the same value
breaks the device for the rest of the process, which is the user's training run. The conditions
are those of the kernels in torch's `aten/src/ATen/native/cuda`. A few kernels assert nothing and
read out of bounds instead, which is no better, so they are here too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime import internals

_Condition = Callable[[Any], object]
"""Takes the operator's arguments as attributes. True if the kernel accepts them."""


def require_accepted(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises, as the CPU's kernel would, unless the device's kernel accepts these values."""
    schema = internals.schema_of(operator)
    name = schema.name.removeprefix("aten::").rstrip("_") if schema else ""
    if name not in _CONDITIONS:
        return
    names = [argument.name for argument in schema.arguments]
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    given = defaults | dict(zip(names, args, strict=False)) | dict(kwargs)
    if any(isinstance(each, Tensor) and each.is_meta for each in given.values()):
        return
    if not _CONDITIONS[name](SimpleNamespace(**given)):
        raise ValueError(f"`{name}` was given an index or a value that is out of its range")


def _within(values: Tensor, low: float, high: float) -> bool:
    """Both ends included. NaN is never within."""
    return bool(((values >= low) & (values <= high)).all())


def _below(indices: Tensor, size: int, *, wraps: bool = False, ignored: int | None = None) -> bool:
    if ignored is not None:
        indices = indices[indices != ignored]
    return _within(indices.long(), -size if wraps else 0, size - 1)


def _size(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.dim() else 1


def _is_ascending(offsets: Tensor, end: int) -> bool:
    return _within(offsets, 0, end) and _within(offsets.diff(), 0, math.inf)


def _along_dim(a: Any) -> bool:
    return _below(a.index, _size(a.self, a.dim))


def _advanced_index(a: Any) -> bool:
    dim = 0
    for index in a.indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and not _below(index, a.self.shape[dim], wraps=True):
            return False
        dim += index.dim() if is_mask else 1
    return True


def _classes(a: Any) -> bool:
    classes = _size(a.self, min(1, a.self.dim() - 1))
    return _below(a.target, classes, ignored=getattr(a, "ignore_index", None))


def _bernoulli(a: Any) -> bool:
    probability = getattr(a, "p", None)
    return _within(torch.as_tensor(a.self if probability is None else probability), 0, 1)


def _multinomial(a: Any) -> bool:
    weights = a.self
    return _within(weights, 0, torch.finfo(weights.dtype).max) and bool((weights.sum(-1) > 0).all())


def _bags(a: Any) -> bool:
    return _below(a.indices, len(a.weight)) and _is_ascending(a.offsets, a.indices.numel())


def _repeats(a: Any) -> bool:
    return _within(a.repeats, 0, math.inf) and a.output_size in (None, int(a.repeats.sum()))


def _segments(a: Any) -> bool:
    size = a.data.shape[a.axis]
    if a.offsets is not None:
        return _is_ascending(a.offsets, size)
    return a.lengths is None or (
        _within(a.lengths, 0, size) and _within(a.lengths.sum(-1), 0, size)
    )


def _groups(a: Any) -> bool:
    """The offsets divide the jagged dimension, which a matrix has and a batch of them has not."""
    if a.offs is None:
        return True
    if a.self.dim() == 2:
        return _is_ascending(a.offs, a.self.shape[1 if a.mat2.dim() == 2 else 0])
    return _is_ascending(a.offs, a.mat2.shape[1])


def _labels(a: Any) -> bool:
    """A row of `targets` may be padded with anything."""
    targets, lengths = a.targets, torch.as_tensor(a.target_lengths, device=a.targets.device)
    if targets.dim() == 2:
        targets = targets[torch.arange(targets.shape[1], device=targets.device) < lengths[:, None]]
    return _below(targets, a.log_probs.shape[-1])


_BY_NAMES: dict[str, _Condition] = {
    "binary_cross_entropy": lambda a: _within(a.self, 0, 1) and _within(a.target, 0, 1),
    "bernoulli": _bernoulli,
    "poisson": lambda a: _within(a.self, 0, math.inf),
    "multinomial": _multinomial,
    "gather scatter scatter_add scatter_reduce": _along_dim,
    "index_select index_add index_copy index_reduce": _along_dim,
    "index_fill": lambda a: _below(a.index, _size(a.self, a.dim), wraps=True),
    "index index_put _index_put_impl _unsafe_index _unsafe_index_put": _advanced_index,
    "take put": lambda a: _below(a.index, a.self.numel(), wraps=True),
    "masked_scatter": lambda a: (
        torch.broadcast_tensors(a.mask, a.self)[0].sum() <= a.source.numel()
    ),
    "embedding": lambda a: _below(a.indices, len(a.weight)),
    "embedding_renorm": lambda a: _below(a.indices, len(a.self), wraps=True),
    "embedding_dense_backward": lambda a: _below(a.indices, a.num_weights, ignored=a.padding_idx),
    "_embedding_bag _embedding_bag_forward_only": _bags,
    "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward": _classes,
    "multi_margin_loss multi_margin_loss_backward": _classes,
    "multilabel_margin_loss_forward": lambda a: _within(a.target, -1, _size(a.self, -1) - 1),
    "_ctc_loss": _labels,
    "max_unpool2d max_unpool3d": lambda a: _below(a.indices, math.prod(a.output_size)),
    "fractional_max_pool2d fractional_max_pool3d": lambda a: _within(a.random_samples, 0, 1),
    "fractional_max_pool2d_backward": lambda a: _below(a.indices, math.prod(a.self.shape[-2:])),
    "fractional_max_pool3d_backward": lambda a: _below(a.indices, math.prod(a.self.shape[-3:])),
    "repeat_interleave": _repeats,
    "segment_reduce": _segments,
    "_grouped_mm _scaled_grouped_mm": _groups,
    "_assert_async": lambda a: a.self.all(),
}
_CONDITIONS = {name: condition for names, condition in _BY_NAMES.items() for name in names.split()}
