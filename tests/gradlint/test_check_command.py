import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from gradlint.cli import main

SHARPEN = """\
import torch


class Sharpen(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        return scores * 10000

    @staticmethod
    def backward(ctx, grad):
        é = grad; return é
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SHARPEN, encoding="utf-8")
    return tmp_path


def run(*args):
    return CliRunner().invoke(main, args)


def check(*args):
    return json.loads(run("check", "--output-format", "json", *args).stdout)


def test_verbose_says_what_was_derived_and_what_stopped_the_rest(project):
    hidden = SHARPEN.replace("Sharpen", "Fused").replace("scores * 10000", "fused.run(scores)")
    wrapped = SHARPEN.replace("Sharpen", "Wrapped").replace("@static", "@fused.wrap\n    @static")
    (project / "other.py").write_text(f"import fused\n{hidden}{wrapped}", encoding="utf-8")
    assert run("check", "--verbose").stderr.splitlines()[:4] == [
        "other.py: Fused: stopped by a call of `fused.run`",
        "other.py: Wrapped: stopped by the decorator `wrap`",
        "train.py: Sharpen: derived for `scores`",
        "Derived 1 Function in full, 0 in part, 2 not at all.",
    ]
    assert "erived" not in run("check").stderr


def test_full_output_shows_both_lines_and_the_way_out():
    result = run("check")
    assert result.exit_code == 1
    assert result.stdout.startswith(
        "error[GL101]: backward returns 0.0001 times the true gradient of `scores`: "
        "forward multiplies by 10000 on line 7\n  --> train.py:11:26 in Sharpen\n"
    )
    assert "11 |         é = grad; return é\n   |                          ^\n" in result.stdout
    assert "# gradlint: scale=1e-4" in result.stdout
    assert result.stderr.startswith("Checked 1 Function in 1 file: 1 error. 1 fixable with")


@pytest.mark.parametrize(
    "data",
    [
        SHARPEN.encode("utf-8-sig"),
        SHARPEN.replace("\n", "\r\n").encode(),
        SHARPEN.replace("import torch", "import torch  # \x0c").encode(),
        SHARPEN.replace("import torch\n\n", "# coding: latin-1\nimport torch\n").encode("latin-1"),
        (SHARPEN + "type Pair[T] = tuple[T, T]\n").encode(),
    ],
)
def test_encodings_and_newer_syntax_change_nothing(project, data):
    expected = check()
    (project / "train.py").write_bytes(data)
    assert check() == expected


@pytest.mark.parametrize("tail", [b"def broken(:\n", b"\xff\xfe", b"\0"], ids=len)
def test_a_file_that_cannot_be_parsed_is_one_finding(project, tail):
    (project / "broken.py").write_bytes(SHARPEN.encode() + tail)
    assert [each["code"] for each in check()["findings"]] == ["GL001", "GL101"]


def test_exit_status():
    assert run("check", "--ignore", "GL1").exit_code == 0
    assert run("check", "missing.py").exit_code == 1
    assert run("check", "--select", "GL999").exit_code == 2
    assert run("check", "-o", "train.py/report.txt").exit_code == 2


def test_configuration_declares_intent_by_qualified_name(project):
    (project / "gradlint.toml").write_text('[functions."train.Sharpen"]\nscale = 1e-4\n')
    assert check()["findings"] == []


def test_folders_honour_gitignore_but_named_files_do_not(project):
    (project / ".gitignore").write_text("train.py\n")
    assert check()["summary"] == {"files": 0, "functions": 0}
    assert check("train.py")["summary"] == {"files": 1, "functions": 1}


def test_control_characters_never_reach_the_terminal(project):
    (project / "train.py").write_text(SHARPEN.replace("10000", "10000  # \x1b[2J"), "utf-8")
    assert "\\x1b[2J" in run("check").stdout


def test_rule_lists_and_explains():
    assert "GL101  scale-mismatch" in run("rule").stdout
    assert "Bad:" in run("rule", "scale-mismatch").stdout
    assert run("rule", "GL999").exit_code == 2


def test_heavy_imports_wait_until_they_are_needed(project):
    (project / "plain.py").write_text("x = 1\n")

    def imports(path):
        command = [sys.executable, "-X", "importtime", "-m", "gradlint", "check", path]
        log = subprocess.run(command, capture_output=True, text=True).stderr
        return {line.rpartition("|")[2].strip() for line in log.splitlines()}

    assert not {"libcst", "torch"} & imports("plain.py")
    assert not {"libcst.matchers", "torch"} & imports("train.py")
