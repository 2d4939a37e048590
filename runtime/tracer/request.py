"""What a program asks of the autograd engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node


@dataclass(frozen=True)
class Request:
    """The arguments of the engine's `run_backward`, under the names that it gives them."""

    tensors: Sequence[Any]
    grad_tensors: Sequence[Tensor | None]
    keep_graph: bool
    create_graph: bool
    inputs: Sequence[Any] = ()
    allow_unreachable: bool = False
    accumulate_grad: bool = False

    @property
    def roots(self) -> list[Node | None]:
        return [root.grad_fn if isinstance(root, Tensor) else root.node for root in self.tensors]
