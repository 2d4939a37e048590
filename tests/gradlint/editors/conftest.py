import pytest

SOURCE = """\
import torch

class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        _ = "🙂"; return grad
"""


@pytest.fixture
def source(tmp_path):
    """A file whose line 10 lacks a factor. Editors count the emoji before it in different ways."""
    file = tmp_path / "project" / "ops.py"
    file.parent.mkdir()
    file.write_text(SOURCE, encoding="utf-8")
    return file


@pytest.fixture
def home(tmp_path):
    """The variables that keep an editor away from the user's own settings."""
    names = ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME")
    return dict.fromkeys(names, str(tmp_path))
