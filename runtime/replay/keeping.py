"""Puts back what a call made only to check it does to its caller's tensors and generators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record.objects import ObjectState
from gradlint.runtime.record.random_state import RandomState
from gradlint.runtime.replay.isolation import neutral_settings
from gradlint.runtime.replay.layout import may_overlap


class Keeper:
    """The tensors, buffers and generators that some roots reach, as they are now."""

    def __init__(self, roots: Iterable[object]) -> None:
        objects = ObjectState(roots)
        held = list(objects.held())
        reached = {id(t): t for each in held for t in tensors_in(each) if _is_plain(t)}
        self.tensors = list(reached.values())
        self._buffers = [
            (module, dict(module.named_buffers(recurse=False, remove_duplicate=False)))
            for module in held
            if isinstance(module, torch.nn.Module)
        ]
        with neutral_settings():
            self._values = [(t, t.clone()) for t in self.tensors if not may_overlap(t)]
        self._random = RandomState.capture(
            {tensor.device for tensor in self.tensors}, objects.generators, beyond_torch=True
        )

    def restore(self) -> None:
        with neutral_settings():
            for tensor, value in self._values:
                if tensor.shape != value.shape or tensor.dtype != value.dtype:
                    tensor.data = value.clone()
                elif not torch.equal(tensor, value):
                    tensor.data.copy_(value)
        for module, buffers in self._buffers:
            for name, buffer in buffers.items():
                if getattr(module, name, None) is not buffer:
                    setattr(module, name, buffer)
        self._random.restore()


def _is_plain(tensor: Tensor) -> bool:
    with internals.unobserved():
        return (
            not torch.nn.parameter.is_lazy(tensor)
            and internals.is_ordinary(tensor)
            and tensor.layout == torch.strided
            and not tensor.is_inference()
        )


@contextlib.contextmanager
def gradients_set_aside(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Inside, the leaves begin with no `.grad`. Afterwards each has its own again."""
    with internals.unobserved():
        kept = [(leaf, leaf.grad) for leaf in leaves if leaf.is_leaf and leaf.requires_grad]
        for leaf, _ in kept:
            leaf.grad = None
    try:
        yield
    finally:
        with internals.unobserved():
            for leaf, gradient in kept:
                leaf.grad = gradient
