import subprocess
import sys

import pytest

from gradlint.config import settings_for
from gradlint.unmatched import unmatched_entries

HALVED = """
import torch

class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad

def make():
    class Local(Halved): ...
"""


@pytest.fixture
def configure(tmp_path):
    package = tmp_path / "src" / "shop"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from shop.ops import Halved")
    (package / "ops.py").write_text(HALVED)
    (package / "native.so").touch()

    def write(**entries):
        tables = [f'[functions."{name}"]\n{text}\n' for name, text in entries.items()]
        (tmp_path / "gradlint.toml").write_text("".join(tables))
        return settings_for(str(tmp_path))

    return write


def test_an_exact_name_wins_and_then_the_longest_pattern(configure):
    settings = configure(
        **{"shop.ops.*": "rtol = 0.2", "shop.*": "surrogate = true", "shop.ops.A": "rtol = 0.1"}
    )
    assert settings.intent_for("shop.other.A").surrogate
    assert settings.intent_for("shop.ops.B").rtol == 0.2
    exact = settings.intent_for("shop.ops.A")
    assert (exact.rtol, exact.surrogate) == (0.1, False)
    assert not settings.intent_for("shopping.A").surrogate


@pytest.mark.parametrize(
    "entry",
    "shop.ops.Halved shop.ops.make.Local shop.* *.Hal?ed shop.native.Kernel mine::op "
    "made.AtRunTime json.decoder.JSONDecodeError".split(),
)
def test_an_entry_for_what_the_run_did_not_reach_is_not_reported(configure, entry):
    assert not unmatched_entries(configure(**{entry: ""}), ["made.AtRunTime"])


@pytest.mark.parametrize(
    ("entry", "is_certain"),
    [
        *((entry, True) for entry in "shop.ops.Halvd shop.op.Halved shop.Halved Halved".split()),
        ("shop.ops.*Norm", True),
        ("absent.ops.Halved", False),
        ("*.Norm", False),
    ],
)
def test_an_entry_that_matches_nothing_is_reported(configure, entry, is_certain):
    settings = configure(**{entry: ""})
    assert list(unmatched_entries(settings)) == [entry]
    assert bool(unmatched_entries(settings, has_environment=False)) == is_certain


def test_the_commands_use_patterns_and_warn(configure, tmp_path, run_trace):
    configure(**{"shop.*": "surrogate = true", "shop.ops.Halvd": ""})
    warning = 'warning: `functions."shop.ops.Halvd"` matches no Function; did you mean `shop.ops.Ha'
    command = [sys.executable, "-m", "gradlint", "check", "src/shop/ops.py"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (checked.returncode, checked.stderr.count("warning:")) == (0, 1)
    assert warning in checked.stderr
    script = (
        "import shop, torch\nshop.Halved.apply(torch.rand(3).requires_grad_()).sum().backward()"
    )
    traced = run_trace(script, env={"PYTHONPATH": "src"})
    assert (traced.status, traced.summary["surrogate"]) == (0, 1)
    assert warning in traced.stderr


def test_an_entry_for_a_module_that_cannot_be_read_is_not_reported(configure, tmp_path):
    (tmp_path / "src/shop/broken.py").write_text("class Kernel(:")
    assert not unmatched_entries(configure(**{"shop.broken.Kernel": ""}))
