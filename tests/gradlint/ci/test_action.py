"""The GitHub Action: linted, and its steps run as a runner would. This needs a package index."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[3]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
INPUT = re.compile(r"\$\{\{ inputs\.([\w-]+) \}\}")
RIGHT = """
class Right(Triple):
    @staticmethod
    def backward(ctx, grad):
        return grad * 3
"""


@pytest.fixture
def run_action(checkout, project, tmp_path_factory):
    """Returns the exit status, the log and the job summary."""
    summary = tmp_path_factory.mktemp("runner") / "summary.md"
    summary.touch()
    runner = {"GITHUB_ACTION_PATH": str(checkout), "GITHUB_STEP_SUMMARY": str(summary)}

    def run(**given):
        inputs = {name: given.get(name, each["default"]) for name, each in ACTION["inputs"].items()}

        def expanded(text):
            return INPUT.sub(lambda match: str(inputs[match[1]]), text)

        (step,) = ACTION["runs"]["steps"]
        done = subprocess.run(
            [
                step["shell"],
                "--noprofile",
                "--norc",
                "-eo",
                "pipefail",
                "-c",
                expanded(step["run"]),
            ],
            cwd=project / expanded(step["working-directory"]),
            env=os.environ | runner | {key: expanded(text) for key, text in step["env"].items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, done.stdout, summary.read_text()

    (project / ".git").mkdir()
    return run


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_actionlint_accepts_the_action_in_the_manuals_workflow(project):
    blocks = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/ci.md").read_text())
    workflow = "".join(each for each in blocks if "OWNER/gradlint" in each)
    (project / ".git").mkdir()
    (project / ".github/workflows").mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", project)

    def problems(text):
        local = text.replace("OWNER/gradlint@REVISION", "./")
        (project / ".github/workflows/gradlint.yml").write_text(local)
        return subprocess.run(["actionlint"], capture_output=True, text=True).stdout

    assert problems(workflow) == ""
    assert 'input "arguments" is not defined' in problems(workflow.replace("args:", "arguments:"))


def test_check_annotates_sums_up_and_runs_none_of_the_project(run_action, project, wrong):
    folder = project / "lib"
    (folder / "my $(ops)").mkdir(parents=True)
    (folder / "my $(ops)/ops.py").write_text(wrong())
    for name in ("click", "pip"):
        (folder / f"{name}.py").write_text("raise SystemExit('this was imported')")
    status, log, summary = run_action(args='"my $(ops)"', **{"working-directory": "lib"})
    assert status == 1, log
    assert log.count("::error") == 1 and "::error file=lib/my $(ops)/ops.py,line=11,col=16," in log
    assert "Read 1 Function in 1 file: 1 error." in summary and "| error | GL101" in summary


def test_test_runs_in_the_projects_environment(run_action, project, wrong, tmp_path_factory):
    """The environment borrows torch from this one, and gets a gradlint of its own."""
    environment = tmp_path_factory.mktemp("environment")
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    shared = [each for each in sys.path if each.endswith("-packages")]
    (packages / "shared.pth").write_text("\n".join(shared))
    (project / "ops.py").write_text(wrong() + RIGHT)
    status, log, summary = run_action(command="test", args="ops", python=environment / "bin/python")
    assert status == 1, log
    assert (packages / "gradlint/runtime").is_dir()
    assert log.count("::error") == 1 and "::error file=ops.py,line=11," in log
    assert "<code>ops.Triple</code> | failed" in summary
    assert "<code>ops.Right</code> | verified" in summary


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [({"command": "lint\n::x"}, "`command` must be one of"), ({"args": "'src"}, "No closing quot")],
)
def test_a_bad_input_is_named(run_action, inputs, cause):
    status, log, _ = run_action(**inputs)
    assert status == 2
    assert log.startswith("::error title=gradlint::") and cause in log and log.count("\n") == 1
