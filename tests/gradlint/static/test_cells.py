import json
import textwrap

import pytest
from click.testing import CliRunner

from gradlint.cli import main
from gradlint.static import check_file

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


def prompted(first, rest):
    return "".join((rest if line[0] == " " else first) + line for line in WRONG.splitlines(True))


BEFORE = [
    "!pip install a \\\n    b \\\n    c",
    "%env A=1 \\\n  B=(",
    "a.b = !ls",
    "a['k='], (b, c) = %sx echo it's",
    "a = !ls \\\n  -l",
    "!ls\nsame = (1\n!= 2)",
    "!ls\nrest = (7\n%len('ab'))",
    "!ls\nsame = 1 \\\n!= 2",
    "%time 1\ntext = '''\n!not a command'''",
    "for n in (1, 2):\n    !echo {n} # it's",
    "torch.*exp*?\n??torch\n,print a b\n/print 1",
    "!ls\n# a = !b (\nf(a='= !')",
    "\n%%capture out\n%%time",
]
CELLS = [f"{before}\n{WRONG}" for before in BEFORE] + [
    textwrap.indent(WRONG, "  "),
    "# note\n" + textwrap.indent(f"!ls\n{WRONG}", "\t"),
    "%%time\n" + textwrap.indent(WRONG, "    "),
    prompted(">>> ", "... "),
    prompted("  >>> ", "  ... "),
    prompted("In [1]: ", "   ...: "),
]


def saved(folder, source):
    cells = [{"cell_type": "code", "source": text} for text in ("%matplotlib inline", source)]
    (folder / "Model.IPYNB").write_text(json.dumps({"cells": cells}))
    return folder / "Model.IPYNB"


@pytest.mark.parametrize("source", CELLS)
def test_what_ipython_runs_is_checked_and_fixed_in_place(source, tmp_path):
    path = saved(tmp_path, source)
    (finding,) = check_file(str(path))
    where, lines = finding.location, source.splitlines()
    assert (finding.code, where.cell, where.line) == ("GL101", 2, len(lines))
    assert lines[-1][where.column - 1 : where.end_column - 1] == "grad"
    assert CliRunner().invoke(main, ["check", "--fix", "--unsafe-fixes", str(path)]).exit_code == 0
    assert json.loads(path.read_text())["cells"][1]["source"] == source[:-1] + " * 3\n"


@pytest.mark.parametrize(
    "magic", ["markdown", "html", "bash", "writefile a.txt", "unheard_of\nA b"]
)
def test_a_cell_in_another_language_is_passed_over(magic, tmp_path):
    assert not check_file(str(saved(tmp_path, f"%%{magic}\n{WRONG}")))


def test_a_broken_function_is_still_reported(tmp_path):
    (finding,) = check_file(str(saved(tmp_path, f"%%time\n!ls\n{WRONG}def (")))
    assert (finding.code, finding.location.cell) == ("GL001", 2)
