"""A Function that recomputes a module must get its weights and its dropout right."""

import pytest

RECOMPUTE = """
import torch

class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, module: torch.nn.Module):
        ctx.save_for_backward(x)
        ctx.module, ctx.state = module, {state}
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        weights = list(ctx.module.parameters())
        with torch.enable_grad(), {context}:
            {restore}
            dx, *dw = torch.autograd.grad(ctx.module(x), [x, *weights], grad)
        for weight, each in zip(weights, dw):
            weight.grad = {factor} * each
        return dx, None
"""
RESTORING = {
    "state": "torch.get_rng_state()",
    "context": "torch.random.fork_rng([])",
    "restore": "torch.set_rng_state(ctx.state)",
    "factor": 1,
}


@pytest.mark.parametrize(
    ("changes", "verdict", "words"),
    [
        ({}, "verified", None),
        ({"factor": 2}, "failed", "weights of its module"),
        ({"restore": "pass"}, "failed", "with dropout"),
        ({"restore": "pass", "state": 0, "context": "torch.enable_grad()"}, "verified", "dropout"),
    ],
)
def test_weights_and_dropout(project, changes, verdict, words):
    project.write("x", "", "").path.write_text(RECOMPUTE.format(**RESTORING | changes))
    outcome = project.examine()
    assert verdict in outcome.verdicts
    assert [words in each.message for each in outcome.findings] == [True] * bool(words)
