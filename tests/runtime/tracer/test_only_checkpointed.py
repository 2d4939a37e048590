import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.out = nn.Tanh(), nn.Sigmoid()

    def body(self, x):
        return self.out(self.gate(x)).sin()

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        x = self.blocks[0](x)
        return checkpoint(self.blocks[1], x, use_reentrant=True).sum()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("pattern", "verified"),
    [("blocks.0.gate", 1), ("blocks.1.gate", 1), ("blocks.*.out", 2), ("blocks.0", 4)],
)
def test_only_finds_a_module_under_a_reentrant_checkpoint(pattern, verified):
    model = Model()
    with gradlint.trace(only=[pattern]) as report:
        model(torch.randn(5, requires_grad=True)).backward()
    assert report.summary["verified"] == verified
