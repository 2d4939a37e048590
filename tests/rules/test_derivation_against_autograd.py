"""Generated Functions: gradlint fails exactly those whose gradient autograd finds wrong."""

import random

import pytest

from gradlint.findings import Severity
from gradlint.static import check_file

torch = pytest.importorskip("torch")

# A step of forward from `{x}`, and the step of backward that takes `g` back over it.
STEPS = [
    ("{x}.sin()", "g * {x}.cos()"),
    ("{x}.tanh()", "g * (1 - {x}.tanh() ** 2)"),
    ("torch.sigmoid({x})", "g * {x}.sigmoid() * (1 - {x}.sigmoid())"),
    ("{x} * 1.5 - 2", "1.5 * g"),
    ("({x}.square() + 1).log()", "2 * g * {x} / ({x} * {x} + 1)"),
    ("torch.where({x} > 0, {x}, 0.25 * {x})", "torch.where({x} > 0, g, g / 4)"),
    ("{x}.softmax(-1)", "{x}.softmax(-1) * (g - (g * {x}.softmax(-1)).sum(-1, keepdim=True))"),
    ("{x} - {x}.mean(0, keepdim=True)", "g - g.mean(0, keepdim=True)"),
    ("{x}.cumsum(1)", "g.flip(1).cumsum(1).flip(1)"),
    ("{x}.tril() + {x}", "g + g.tril()"),
    ("{x} @ {x}.t() / 8", "(g + g.t()) @ {x} / 8"),
    ("torch.einsum('ij,jk->ik', {x}, {x}) / 8", "(g @ {x}.t() + {x}.t() @ g) / 8"),
    ("torch.from_numpy(np.sin({x}.detach().numpy()))", "g * {x}.cos()"),
]
FAULTS = ["g", "-({})", "2 * ({})", "({}) * {x}", "({}).flip(0)", "({}) + g"]
TEMPLATE = """
import numpy as np
import torch

class Generated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x0):
        {forward}
        ctx.save_for_backward({saved})
        return x{last}

    @staticmethod
    def backward(ctx, g):
        {saved}, = ctx.saved_tensors
        {backward}
        return g
"""


def generate(rng):
    steps = rng.sample(STEPS, rng.randint(1, 3))
    forward = [f"x{i + 1} = " + step.format(x=f"x{i}") for i, (step, _) in enumerate(steps)]
    backward = [step.format(x=f"x{i}") for i, (_, step) in enumerate(steps)]
    if rng.random() < 0.6:
        at = rng.randrange(len(steps))
        backward[at] = rng.choice(FAULTS).format(backward[at], x=f"x{at}")
    return TEMPLATE.format(
        forward="; ".join(forward),
        saved=", ".join(f"x{i}" for i in range(len(steps))),
        last=len(steps),
        backward="; ".join(f"g = {step}" for step in reversed(backward)),
    )


def is_right(source):
    namespace = {}
    exec(source, namespace)
    points = torch.randn(4, 3, 3, dtype=torch.double, generator=torch.Generator().manual_seed(0))
    return all(
        torch.autograd.gradcheck(
            namespace["Generated"].apply, point.requires_grad_(), raise_exception=False
        )
        for point in points
    )


@pytest.mark.parametrize("seed", range(80))
def test_verdict_agrees_with_autograd(seed, tmp_path):
    source = generate(random.Random(seed))
    (tmp_path / "generated.py").write_text(source)
    findings = check_file(str(tmp_path / "generated.py"))
    assert any(each.severity is Severity.ERROR for each in findings) != is_right(source), source
