"""The private tables of the gradient hooks of tensors and modules."""

from __future__ import annotations

from torch import Tensor
from torch.nn import Module


def count_hooks(owner: Tensor | Module) -> int:
    if isinstance(owner, Module):
        return len(owner._backward_hooks) + len(owner._backward_pre_hooks)
    return len(owner._backward_hooks or ()) + len(owner._post_accumulate_grad_hooks or ())
