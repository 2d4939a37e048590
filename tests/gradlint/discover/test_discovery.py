"""What a run lists, under which keys."""

import textwrap

import pytest

OPS = """
import torch
from .helper import register

@torch.library.custom_op("demo::decorated", mutates_args=())
def decorated(x: torch.Tensor) -> torch.Tensor:
    return x * 3

decorated.register_autograd(lambda ctx, grad: grad * 2)

@torch.library.custom_op("demo::inference", mutates_args=())
def inference(x: torch.Tensor) -> torch.Tensor:
    return x * 3

library = torch.library.Library("demo", "FRAGMENT")
for name in ("defined", "helped", "kernel"):
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, lambda x: x * 3, "CPU")
torch.library.register_autograd("demo::defined", lambda ctx, grad: grad * 3)
register("helped")

class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3

library.impl("kernel", Kernel.apply, "Autograd")
"""
EXPORTS = "from .plain import Right as Renamed\nright = Renamed.apply\nsize = 3"
HELPER = """
import torch

def register(name):
    torch.library.register_autograd(f"demo::{name}", lambda ctx, grad: grad * 3)
"""
BASES = """
import torch

class Base(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        raise NotImplementedError

class Child(Base):
    @staticmethod
    def backward(ctx, grad):
        return grad * 3

class Inference(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x
"""


@pytest.fixture(scope="module")
def library(shared_project):
    function = shared_project.function

    def under(header, name):
        return f"{header}\n{textwrap.indent(function(name), '    ')}"

    shared_project.write(
        {
            "src/lib/__init__.py": EXPORTS,
            "src/lib/plain.py": function("Right") + function("Wrong", factor=2),
            "src/lib/moved.py": function("Moved") + "Moved.__module__ = 'lib'",
            "src/lib/ops.py": OPS,
            "src/lib/helper.py": HELPER,
            "src/lib/bases.py": BASES,
            "src/lib/hidden.py": under("if False:", "Branch") + under("def later():", "Local"),
            "src/lib/factory.py": under("def make():", "Made") + "    return Made",
            "src/lib/user.py": "from .factory import make\nFirst = make()\nsecond = make().apply",
            "src/lib/broken.py": "import not_installed\n" + function("Lost"),
            "src/lib/unrelated.py": "open('imported', 'w')",
            "gradlint.toml": '[functions."lib.plain.Rigth"]\nsurrogate = true',
        }
    )
    return shared_project


@pytest.fixture(scope="module")
def whole(library):
    return library.test("lib", "--timeout", "60")


def test_every_function_and_op_is_listed(whole):
    assert whole.verdicts == {
        "demo::decorated": "failed",
        "demo::defined": "verified",
        "demo::helped": "verified",
        "demo::kernel": "verified",
        "lib.bases.Child": "verified",
        "lib.broken.Lost": "skipped",
        "lib.hidden.Branch": "skipped",
        "lib.hidden.later.Local": "skipped",
        "lib.moved.Moved": "verified",
        "lib.ops.Kernel": "verified",
        "lib.plain.Right": "verified",
        "lib.plain.Wrong": "failed",
        "lib.user.First": "verified",
        "lib.user.second": "verified",
    }
    assert whole.status == 1
    assert list(whole.summary["custom_functions"]) == list(whole.verdicts)


def test_what_could_not_run_is_skipped_with_its_reason(whole):
    reasons = whole.summary["undecided_functions"]
    assert "No module named 'not_installed'" in reasons["lib.broken.Lost"]
    assert "branch that was not taken" in reasons["lib.hidden.Branch"]
    assert "inside `later()`" in reasons["lib.hidden.later.Local"]
    assert all(whole.summary["custom_functions"][name] == {"skipped": 1} for name in reasons)
    assert all(reason in whole.stderr for reason in reasons.values())
    assert whole.stderr.endswith("3 of 14 Functions went unchecked.\n")


def test_an_unrelated_module_is_not_imported(library, whole):
    assert not (library.folder / "imported").exists()


def test_an_entry_that_matches_nothing_is_reported(whole):
    assert '`functions."lib.plain.Rigth"` matches no Function' in whole.stderr


def test_a_named_function_keeps_the_name_that_it_was_asked_by(library):
    names = ["lib:Renamed", "lib:right", "lib.bases:Base", "lib.hidden:Branch", "lib.broken:Any"]
    run = library.test(*names, "--require-verified", "--timeout", "60")
    assert run.verdicts == {
        "lib.Renamed": "verified",
        "lib.right": "verified",
        "lib.bases.Base": "skipped",
        "lib.hidden.Branch": "skipped",
        "lib.broken.Any": "skipped",
    }
    assert (run.status, run.reason("lib.bases.Base")) == (3, "it has no backward")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lib.plain:Rihgt"], "`lib.plain` has no `Rihgt`; did you mean `Right`?"),
        (["lib:Child"], "`lib` has no `Child`; write `lib.bases:Child`"),
        (["lib:size"], "it is neither a `torch.autograd.Function` nor"),
        (["lib:right", "--device", "abacus"], "`--device abacus` is no device"),
    ],
)
def test_a_mistake_that_only_an_import_shows_is_bad_usage(library, words, message):
    run = library.test(*words)
    assert (run.status, message in run.stderr) == (2, True), run.stderr


def test_a_fault_of_an_installed_package_is_placed_in_its_definition(project):
    project.write({"site-packages/vendor.py": project.function("Wrong", factor=2)})
    run = project.test("vendor", "--timeout", "60", env={"PYTHONPATH": "site-packages"})
    assert [(f["path"], f["line"]) for f in run.findings] == [("site-packages/vendor.py", 11)]


def test_a_broken_example_is_bad_configuration(project):
    entry = '[functions."ops.F"]\nexample = "examples.py:absent"'
    project.write({"ops.py": project.function("F"), "examples.py": "", "gradlint.toml": entry})
    run = project.test("ops.py", "--timeout", "60")
    assert (run.status, "absent" in run.stderr, "Traceback" in run.stderr) == (2, True, False)
