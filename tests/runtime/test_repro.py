import subprocess
import sys
import textwrap

import pytest

SCRIPT = """
import torch
from torch import nn

GAIN = 3

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shift):
        {keep}
        return GAIN * x.sin() + shift

    @staticmethod
    def backward(ctx, grad):
        return {gradient}, None

open("ran.txt", "a").write("x")
hidden = nn.Linear(4, 4)(torch.randn(3, 4))
loss = (Scaled.apply(hidden.t(), 0.5) + Scaled.apply(hidden.t() * 2, 0.5)).sum()
{after}
loss.backward()
"""
RIGHT = {"keep": "ctx.save_for_backward(x)", "gradient": "GAIN * grad * ctx.saved_tensors[0].cos()"}
FAULTS = {
    "formula": {"gradient": "grad * ctx.saved_tensors[0].cos()"},
    "raises": {"keep": "pass"},
    "shared state": {"keep": "Scaled.x = x", "gradient": "GAIN * grad * Scaled.x.cos()"},
    "changed input": {
        "keep": "ctx.x = x",
        "gradient": "GAIN * grad * ctx.x.cos()",
        "after": "hidden.data.zero_()",
    },
}


def run_pytest(folder):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "repro"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_reproducer_fails_until_the_fault_is_fixed(fault, run_trace, tmp_path):
    run = run_trace(SCRIPT.format(**{"after": "", **RIGHT, **FAULTS[fault]}), "--repro", "repro")
    (finding,) = run.failing
    assert finding["evidence"]["repro"].endswith(".py")
    assert "1 failed" in run_pytest(tmp_path).stdout
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT.format(after="", **RIGHT)))
    assert "1 passed" in (fixed := run_pytest(tmp_path).stdout), fixed
    assert (tmp_path / "ran.txt").read_text() == "x", "the training script must not run again"
