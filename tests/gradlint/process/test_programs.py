"""Notebooks and commands, and the inputs that a report must not replace."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from gradlint.cli import main
from gradlint.process.program import program_of

FUNCTION = """\
%%time
class Wrong(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_notebook(*sources, **rest):
    cells = [{"cell_type": "code", "source": text.splitlines(keepends=True)} for text in sources]
    title = {"cell_type": "markdown", "source": "# Title"}
    Path("x.ipynb").write_text(json.dumps({"cells": [title, *cells], **rest}))


def test_a_notebook_is_run_and_reported_by_cell(run_trace):
    write_notebook(
        "%matplotlib inline\n!touch it's \\\n  here\nimport asyncio, os, torch\nfiles = !ls",
        FUNCTION,
        FUNCTION.replace("Wrong", "Meant").replace("):", "):  # gradlint: surrogate", 1),
        "%%bash\nexit",
        "%%writefile helper.py\nSIZE = 3",
        "%env MODE=fast\nfrom helper import SIZE\nawait asyncio.sleep(0)\nodd = (SIZE\n%SIZE)",
        "x = torch.linspace(1, 2, SIZE, requires_grad=True)\n%time y = Wrong.apply(x)",
        "%timeit -n 1 (y + Meant.apply(x)).sum().backward()\ndisplay(os.environ['MODE'], odd)",
        "\n1 / 0",
        "print('unreached')",
    )
    run = run_trace("", target=("x.ipynb",))
    (finding,) = run.failing
    assert [finding[key] for key in ("path", "cell", "line", "column")] == ["x.ipynb", 3, 9, 16]
    assert (8, 2, 11) in [(at["cell"], at["line"], at["column"]) for at in finding["related"]]
    assert (run.stdout, run.summary["program_status"]) == ("fast\n0\n", 1)
    assert 'x.ipynb", cell 10, line 2' in run.stderr and "kernel.py" not in run.stderr
    assert "did not run '%%bash'" in run.stderr


def test_a_notebook_runs_a_script_as_ipython_does():
    Path("work/tools").mkdir(parents=True)
    Path("work/tools/neighbour.py").write_text("BASE = 40")
    Path("work/tools/script.py").write_text(
        "import sys\nfrom neighbour import BASE\nsize = BASE + int(sys.argv[1])\n"
        "if __name__ == '__main__':\n    sys.exit(size - 42)"
    )
    write_notebook(
        "%cd work\n%run tools/script.py 2",
        "import sys\nprint(size, sys.argv, any('tools' in each for each in sys.path))",
        "%run tools/script.py 5\nprint('unreached')",
    )
    done = subprocess.run(program_of(["x.ipynb"]).command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "42 ['x.ipynb'] False\n"), done.stderr


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda: Path("x.ipynb").write_text("{"), "not a Jupyter notebook"),
        (lambda: Path("x.ipynb").write_text('{"cells": [1]}'), "not a Jupyter notebook"),
        (lambda: write_notebook("a = 1", "!ls\nb = = 2"), "cell 3, line 2: invalid syntax"),
        (lambda: write_notebook("1", metadata={"kernelspec": {"language": "R"}}), "language is R"),
        (lambda: write_notebook("x" + " + x" * 30_000), "cell 2 is not Python"),
    ],
)
def test_a_bad_notebook_is_named(write, words):
    write()
    result = CliRunner().invoke(main, ["trace", "x.ipynb"])
    assert result.exit_code == 2 and words in result.stderr


def test_a_console_script_is_traced(run_trace):
    Path("pytest").mkdir()  # A folder of the same name is no program.
    source = "import torch\ndef test(): torch.ones(3, requires_grad=True).exp().sum().backward()"
    run = run_trace(source, target=("pytest", "-q", "train.py"))
    assert (run.status, run.summary["verified"]) == (0, 2) and "1 passed" in run.stdout


def test_commands_are_read_as_they_are_typed():
    Path("train.py").touch()
    Path("run").write_text("#!/bin/sh\n")
    Path("run").chmod(0o755)
    program = program_of(["python", "-uX", "dev", "train.py", "-m", "x"])
    assert program.command == (sys.executable, "-uX", "dev", "train.py", "-m", "x")
    assert (program.script, program.module) == ("train.py", None)
    assert program_of(["python3", "-um", "a.b"]).module == "a.b"
    assert program_of(["./run", "1"]).command == ("./run", "1")
    assert program_of(["python", "-c", "train.py"]).script is None
    Path("run").write_text("import torch\n")
    assert program_of(["./run"]).command == (sys.executable, "./run")
    Path("run").write_bytes(b"\x7fELF")
    assert program_of(["./run"]).command == ("./run",)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("folder", "folder is a folder without a __main__.py"),
        ("python -u", "name a script, or a module with -m"),
        ("python absent.py", "no such script: absent.py"),
        ("./run", "cannot run ./run: No such file"),
    ],
)
def test_a_program_that_cannot_start_is_named(words, cause):
    Path("folder").mkdir()
    Path("run").write_text("#!absent\n")
    Path("run").chmod(0o755)
    result = CliRunner().invoke(main, ["trace", *words.split()])
    assert result.exit_code == 2 and cause in result.stderr


@pytest.mark.parametrize("flag", ["-o", "--write-baseline"])
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("words", "victim"),
    [
        ("trace train.py", "train.py"),
        ("trace -m package.train", "package/train.py"),
        ("trace python -m package", "package/__main__.py"),
        ("trace train.py --data=data.csv", "data.csv"),
        ("trace pytest data.csv", "data.csv"),
        ("check .", "package/train.py"),
        ("check train.py", "pyproject.toml"),
    ],
)
def test_no_input_is_overwritten(words, victim, link, flag):
    Path("package").mkdir()
    for name in ("train.py", victim):
        Path(name).touch()
    if link:
        link(victim, "report")
    command, *rest = words.split()
    result = CliRunner().invoke(main, [command, flag, "report" if link else victim, *rest])
    assert result.exit_code == 2 and "would overwrite the input" in result.stderr
    assert Path(victim).read_text() == ""
