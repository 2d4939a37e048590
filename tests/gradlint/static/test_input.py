import json
import subprocess
import sys

import pytest

from gradlint.config import Settings
from gradlint.static import check_file, checker
from gradlint.static.batch import CHECKED_PER_WORKER
from gradlint.static.limits import MAX_SOURCE_BYTES

WRONG = """\
import torch
class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x
    @staticmethod
    def backward(ctx, grad):
        return grad
"""


def check(folder, *arguments):
    command = [sys.executable, "-m", "gradlint", "check", "--output-format", "json", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)["findings"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def notebook(*cells):
    return json.dumps({"cells": [{"cell_type": kind, "source": text} for kind, text in cells]})


def test_a_notebook_is_reported_by_cell(tmp_path):
    imports, definition = WRONG.split("\n", 1)
    cells = [
        ("markdown", "# def backward"),
        ("code", f"!pip list\nfiles = !ls\n{imports}\ntorch.exp?"),
        ("code", "%%bash\nfor f in *; do echo $f; done"),
        ("code", f"%%time\n{definition}"),
    ]
    write(tmp_path, {"model.ipynb": notebook(*cells)})
    (finding,) = check(tmp_path)
    assert (finding["code"], finding["cell"], finding["line"]) == ("GL101", 4, 8)
    assert finding["message"].endswith("on line 5")


UNREADABLE = {
    "syntax.py": WRONG + "def (",
    "truncated.ipynb": notebook(("code", WRONG))[:-5],
    "large.py": WRONG + "#" * MAX_SOURCE_BYTES,
    "sum.py": WRONG.replace("3 * x", " + ".join(["x"] * 30_000)),
    "shorter_sum.py": WRONG.replace("3 * x", " + ".join(["x"] * 900)),
    "chain.py": WRONG.replace("3 * x", "x" + ".t()" * 6_000),
    "brackets.py": WRONG.replace("3 * x", "(" * 5_000 + "x" + ")" * 5_000),
    "null.py": WRONG + "\0",
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_that_cannot_be_checked_is_one_finding_and_the_run_goes_on(name, tmp_path):
    write(tmp_path, {name: UNREADABLE[name], "zz.py": WRONG})
    assert [(f["path"], f["code"]) for f in check(tmp_path)] == [
        (name, "GL001"),
        ("zz.py", "GL101"),
    ]


def test_gitignore_and_excludes(tmp_path):
    names = ["src/kept.py", "src/made.gen.py", "src/out/a.py", "src/vendor/a.py", "src/old.py"]
    write(
        tmp_path, dict.fromkeys(names, WRONG) | {".git/HEAD": "", ".gitignore": "*.gen.py\nout/\n"}
    )
    write(tmp_path, {"gradlint.toml": 'exclude = ["vendor"]'})
    assert [f["path"] for f in check(tmp_path, "src", "--exclude", "old.py")] == ["src/kept.py"]
    assert len(check(tmp_path, "src/out", "src/vendor/a.py")) == 2
    assert check(tmp_path, "--force-exclude", "src/vendor/a.py") == []
    assert len(check(tmp_path, "--no-respect-gitignore")) == 4


def test_a_large_tree_gives_every_file_its_finding_in_order(tmp_path):
    names = [f"model_{number:04}.py" for number in range(8 * CHECKED_PER_WORKER)]
    write(tmp_path, dict.fromkeys(names, WRONG))
    assert [finding["path"] for finding in check(tmp_path)] == names


@pytest.mark.parametrize(
    ("comment", "arguments", "codes"),
    [
        ("gradlint: ignore[GL101]", [], []),
        ("gradlint: ignore[GL1]", [], []),
        ("gradlint: ignore[GL101, GL501]", [], []),
        ("gradlint: ignore[GL101, GL204]", [], ["GL003"]),
        ("noqa: GL204", [], ["GL101", "GL003"]),
        ("gradlint: ignore[GL204]", ["--ignore", "GL2"], ["GL101"]),
    ],
)
def test_an_unused_ignore_is_reported(comment, arguments, codes, tmp_path):
    write(tmp_path, {"op.py": WRONG.replace("return grad", f"return grad  # {comment}")})
    assert [finding["code"] for finding in check(tmp_path, *arguments)] == codes


def test_source_on_stdin_is_checked_under_its_given_name(tmp_path):
    command = [sys.executable, "-m", "gradlint", "check", "--output-format", "concise"]
    command += ["--stdin-filename", "op.py", "-"]
    done = subprocess.run(command, cwd=tmp_path, input=WRONG, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stdout.startswith("op.py:8:16: error[GL101]")


def test_a_declaration_away_from_the_class_is_reported(tmp_path):
    write(tmp_path, {"op.py": WRONG.replace("return grad", "return grad  # gradlint: surrogate")})
    assert {finding["code"] for finding in check(tmp_path)} == {"GL002", "GL101"}


def test_a_base_with_a_fallback_for_missing_torch_is_found(tmp_path):
    guarded = "try:\n    from torch.autograd import Function\nexcept ImportError:\n"
    source = WRONG.replace("torch.autograd.Function", "Function")
    write(tmp_path, {"op.py": f"{guarded}    Function = object\n{source}"})
    assert [finding["code"] for finding in check(tmp_path)] == ["GL101"]


IMPORTED_BASES = [
    ("pkg/op.py", "from torch.autograd import *", "Function"),
    ("pkg/op.py", "from .base import *", "Base"),
    ("pkg/op.py", "from . import *", "Base"),
    ("pkg/inner/op.py", "from ..base import Base", "Base"),
    ("pkg/op.py", "try:\n    from .base import Base\nexcept ImportError:\n    Base = None", "Base"),
    ("torch/nn/op.py", "from ..autograd import Function", "Function"),
]


@pytest.mark.parametrize(("name", "imports", "base"), IMPORTED_BASES)
def test_a_base_is_found_however_it_is_imported(name, imports, base, tmp_path):
    packages = ("pkg/inner", "torch", "torch/nn") if "nn" in name else ("pkg/inner",)
    write(tmp_path, {f"{package}/__init__.py": "" for package in packages})
    write(tmp_path, {"pkg/__init__.py": "from .base import Base"})
    write(tmp_path, {"pkg/base.py": "import torch\nclass Base(torch.autograd.Function): pass"})
    source = WRONG.replace("import torch", imports).replace("torch.autograd.Function", base)
    write(tmp_path, {name: source})
    assert [finding.code for finding in check_file(str(tmp_path / name))] == ["GL101"]


@pytest.mark.parametrize(
    ("error", "codes", "faults"),
    [(KeyError("k"), ["GL101"], 1), (RecursionError(), ["GL001", "GL101"], 0)],
)
def test_a_fault_in_gradlint_costs_only_one_function(error, codes, faults, tmp_path, monkeypatch):
    def findings(definition, *rest, real=checker._apply_rules):
        if definition.name == "First":
            raise error
        return real(definition, *rest)

    monkeypatch.delenv("GRADLINT_DEBUG")
    monkeypatch.setattr(checker, "_apply_rules", findings)
    write(tmp_path, {"op.py": WRONG.replace("Triple", "First") + WRONG})
    result = checker.Checker().check(str(tmp_path / "op.py"), Settings())
    assert [finding.code for finding in result.findings] == codes
    assert len(result.internal_errors) == faults
