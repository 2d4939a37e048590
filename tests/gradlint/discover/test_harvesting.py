"""`gradlint test --calls-from`."""

import json
import subprocess
import sys

OPS = """
import torch

class Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, key):
        assert key == sum(map(ord, "secret"))
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos(), None
"""
TEST = """
import torch
from ops import Decode

def test_runs():
    open("output.txt", "w").close()
    Decode.apply(torch.randn(3, 5, requires_grad=True), 646)
"""


def test_real_calls_are_kept_and_serve_later_runs(tmp_path):
    def run(*options):
        command = ["test", "--output-format", "json", "-o", "out.json", *options, "ops.py"]
        subprocess.run([sys.executable, "-m", "gradlint", *command], cwd=tmp_path)
        entry = json.loads((tmp_path / "out.json").read_text())["summary"]["tested"]["ops.Decode"]
        return entry["verdict"], entry["origin"]

    (tmp_path / "ops.py").write_text(OPS)
    (tmp_path / "test_ops.py").write_text(TEST)
    assert run("--calls-from", "test_ops.py") == ("verified", "1 real call")
    assert not (tmp_path / "output.txt").exists()
    (tmp_path / "ops.py").write_text(OPS.replace(".cos()", ".cosh()"))
    assert run() == ("failed", "1 real call")
