import json
import subprocess
import sys

TRAIN = """
import sys, torch, ops
print("50%", end="", file=sys.stderr)
ops.Triple.apply(torch.ones(3, requires_grad=True)).sum().backward()
"""


def trace(*args):
    command = [sys.executable, "-m", "gradlint", "trace", *args, "train.py"]
    return subprocess.run(command, capture_output=True, text=True)


def test_annotations_and_a_baseline_shared_with_check(cli, project, wrong):
    (project / "train.py").write_text(TRAIN)
    cli("check", "--write-baseline", "known.json")
    done = trace("--output-format", "github", "--write-baseline", "known.json")
    assert (done.returncode, done.stdout) == (0, "")
    assert "50%\n::error file=ops.py,line=11," in done.stderr
    cli("check", "--write-baseline", "known.json")
    entries = json.loads((project / "known.json").read_text())["findings"]
    assert [entry["code"] for entry in entries] == ["GL101", "GL501"]

    (project / "ops.py").write_text("\n" + wrong())
    done = trace("--baseline", "known.json")
    assert done.returncode == 0
    assert "Left out 1 finding known to known.json." in done.stderr
    assert done.stderr.endswith("No findings to show, but the baseline hid 1 finding.\n")


def test_per_file_ignores(run_trace):
    done = run_trace(TRAIN, "--per-file-ignores", "ops.py:GL501")
    assert (done.status, done.findings, done.summary["failed"]) == (0, [], 1)
    assert done.stderr.endswith("but 1 node failed under a rule that is silenced.\n")


def test_a_failed_program_writes_no_baseline_and_outlasts_exit_zero(run_trace, project):
    done = run_trace("raise SystemExit(5)", "--exit-zero", "--write-baseline", "known.json")
    assert (done.status, done.summary["incomplete"]) == (3, "the program exited with status 5")
    assert not (project / "known.json").exists()
