"""A fault of gradlint's own is never reported as the user's."""

import json

import libcst
from click.testing import CliRunner

from gradlint.cli import main
from gradlint.static import check_file
from gradlint.static.interpreter import explore

SOURCE = """
import torch

class Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shapes = [x.shape]
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        for shape in ctx.shapes:
            size = 1 if shape == () else shape.numel()
            print(size)
        return grad
"""


def test_an_empty_tuple_in_a_loop_is_ordinary_code(tmp_path):
    (tmp_path / "ops.py").write_text(SOURCE)
    assert check_file(str(tmp_path / "ops.py")) == []
    assert libcst.CSTNode.__post_init__.__module__.startswith("libcst")


def test_a_crash_gives_exit_status_2_and_no_finding(tmp_path, monkeypatch):
    monkeypatch.delenv("GRADLINT_DEBUG")
    monkeypatch.setattr(explore, "build_model", lambda *args: 1 / 0)
    (tmp_path / "ops.py").write_text(SOURCE)
    result = CliRunner().invoke(main, ["check", "--output-format", "json", str(tmp_path)])
    assert result.exit_code == 2
    assert json.loads(result.stdout)["findings"] == []
    assert "a fault in gradlint kept it from checking `Unpack`" in result.stderr
