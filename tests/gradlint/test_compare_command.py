"""`gradlint compare` as users run it. `tests/runtime/compare` has the kinds of change."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from gradlint.cli import main

PROGRAM = (Path(__file__).parents[2] / "fixtures/compare/classifier.py").read_text()
ON_RANKS = (
    PROGRAM.replace("model = Net()", "model = nn.parallel.DistributedDataParallel(Net())")
    .replace("torch.manual_seed(0)", "torch.distributed.init_process_group(); torch.manual_seed(0)")
    .replace("model(x), y)", "model(x[(r := torch.distributed.get_rank()) :: 2]), y[r::2])")
)


def compare(folder, *arguments):
    command = [sys.executable, "-m", "gradlint", "compare", *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_since_finds_the_edit_and_changes_no_file(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    saving = PROGRAM + "    torch.save(model.state_dict(), 'best.pt')\n"
    (project / "train.py").write_text(saving)
    git(project, "init")
    git(project, "add", ".")
    git(project, "commit", "-m", "Train")
    (project / "train.py").write_text(saving.replace("loss.backward", "(2 * loss).backward"))
    (project / "best.pt").write_text("a finished run")
    before, page = contents(project), tmp_path / "page.html"

    run = compare(project, "--since", "HEAD", "--output-format", "html", "-o", page, "train.py")

    assert run.returncode == 1, run.stderr
    assert contents(project) == before
    assert "8 different" in run.stderr
    assert all(text in page.read_text() for text in ("2 times the reference", "GL701", "Layers"))


def test_two_ranks_equal_one(tmp_path):
    (tmp_path / "one.py").write_text(PROGRAM)
    (tmp_path / "two.py").write_text(ON_RANKS)
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    flags = ["--output-format", "json", "-o", "report.json"]
    run = compare(tmp_path, *flags, "one.py", f"{launch} two.py")
    summary = json.loads((tmp_path / "report.json").read_text())["summary"]
    assert run.returncode == 0, run.stderr
    assert (summary["steps"], summary["parameters"], summary["equal"]) == (3, 8, 8)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train.py"], "REFERENCE"),
        (["train.py", "absent.py"], "absent.py"),
        (["train.py", "train.py 'open"], "quot"),
        (["--since", "nowhere", "train.py"], "nowhere"),
    ],
)
def test_bad_usage_names_its_cause(arguments, cause, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(PROGRAM)
    git(tmp_path, "init")
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["compare", *arguments])
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
