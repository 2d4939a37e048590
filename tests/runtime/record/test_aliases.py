"""Writes that reach a recorded call by way of a view, or of `.data`."""

import pytest
import torch
from torch import nn

import gradlint

RETURN_VIEWS = {
    "linear": lambda: nn.Linear(3, 3),
    "instance_norm": lambda: nn.InstanceNorm1d(4, affine=True),
    "einsum": lambda: lambda x: torch.einsum("bij,bkj->kib", x, x.tanh()),
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", RETURN_VIEWS)
def test_an_op_in_place_on_the_view_that_a_call_returned_is_right(name, order):
    torch.manual_seed(0)
    layer, x = RETURN_VIEWS[name](), torch.randn(2, 4, 3, requires_grad=True)
    with gradlint.trace() as report:
        out = layer(x)
        assert out._is_view()
        loss = out.relu_().square().sum()
        if order == 2:
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
    assert report.findings == []
    assert report.summary["verified"] == report.summary["nodes"] > 0


@pytest.mark.parametrize(("when", "codes"), [(0, ["GL507"]), (1, [])], ids=["before", "after"])
def test_a_weight_that_is_swapped_back_around_backward(when, codes, trace_source):
    lines = ["out.square().sum().backward()"]
    lines.insert(when, "conv.weight.data = kept")
    setup = [
        "conv = nn.Conv1d(2, 3, 3); kept = conv.weight.data; conv.weight.data = kept.abs()",
        "out = conv(torch.randn(1, 2, 6, requires_grad=True))",
    ]
    findings = trace_source("\n".join(setup + lines)).findings
    assert [(each.code, each.line) for each in findings] == [(code, 3) for code in codes]
