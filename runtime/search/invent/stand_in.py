"""What is given to code that asks for a module or a callable. A witness quotes its source."""

from __future__ import annotations

import torch


class StandIn(torch.nn.Module):
    """Takes any arguments, and returns a smooth function of the largest tensors among them."""

    def __init__(self, outputs: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(0.7))
        self.outputs, self.dropout = outputs, dropout

    def forward(self, *args: object, **kwargs: object) -> object:
        tensors = [x for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()]
        shape = max(tensors, key=torch.numel).shape
        y = torch.tanh(self.gain * torch.stack([x for x in tensors if x.shape == shape]).mean(0))
        y = torch.nn.functional.dropout(y, self.dropout)
        return y if self.outputs == 1 else (y.exp(), y)
