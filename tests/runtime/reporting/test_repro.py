import runpy
import subprocess
import sys
import textwrap

import pytest
import torch

import gradlint
from gradlint.runtime.repro import Reproducer, load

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


SAME = """
try:
    import torch
except ImportError:
    raise

class Same(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return {}

    @staticmethod
    def backward(ctx, grad):
        return grad

with torch.autocast("cpu"):
    Same.apply(torch.randn(3, requires_grad=True) * 2).relu_()
"""


def run_reproducer(finding):
    (test,) = (v for k, v in runpy.run_path(finding.evidence["repro"]).items() if k[:5] == "test_")
    test()


def test_the_reproducer_of_a_returned_view_changes_it(trace_source, tmp_path):
    report = trace_source(SAME.format("x"), RuntimeError, repro=tmp_path / "repro")
    (finding,) = report.failing()
    with pytest.raises(RuntimeError, match="is a view"):
        run_reproducer(finding)
    (tmp_path / "script0.py").write_text(SAME.format("x.clone()"))
    run_reproducer(finding)


def test_the_reproducer_of_a_builtin_and_of_a_newer_format(trace_call, tmp_path):
    labels = torch.tensor([[1, 2]])
    report = trace_call(
        lambda x: torch.nn.functional.ctc_loss(x, labels, [6], [2]),
        torch.randn(6, 1, 4),
        repro=tmp_path,
    )
    with pytest.raises(gradlint.GradientError, match="GL502"):
        run_reproducer(*report.failing())
    (saved,) = tmp_path.glob("*.pt")
    torch.save(torch.load(saved) | {"version": 2}, saved)
    with pytest.raises(ValueError, match="written by a newer gradlint"):
        Reproducer(saved)


def test_a_function_is_loaded_from_its_module_and_an_op_by_its_name():
    assert load("SyncBatchNorm", module="torch.nn.modules._functions").__name__ == "apply"
    assert load("aten::sin") is torch.ops.aten.sin
