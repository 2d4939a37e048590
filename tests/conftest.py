import importlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass

import pytest

# A fault in the tracer's own bookkeeping is kept from users' programs, but must fail a test.
os.environ["GRADLINT_DEBUG"] = "1"
# The backups of the tests' runs stay out of the home folder.
_STATE = tempfile.TemporaryDirectory(prefix="gradlint-state-")
os.environ["XDG_STATE_HOME"] = _STATE.name
# The tests' planted faults stay out of the summary of a GitHub job that runs them.
os.environ.pop("GITHUB_STEP_SUMMARY", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tools that the tests run, such as ninja, are installed beside this Python.
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]


def pytest_addoption(parser):
    meaning = "Run only the tests that take a device, on the one in fixtures/simdevice."
    parser.addoption("--simdevice", action="store_true", help=meaning)


def pytest_configure(config):
    if config.getoption("simdevice"):
        sys.path.append(str(config.rootpath / "fixtures" / "simdevice"))
        importlib.import_module("simdevice")


def pytest_collection_modifyitems(config, items):
    if config.getoption("simdevice"):
        items[:] = [item for item in items if "device" in item.fixturenames]


@dataclass
class Traced:
    status: int
    stdout: str
    stderr: str
    findings: list
    summary: dict

    @property
    def failing(self):
        return [finding for finding in self.findings if finding["severity"] != "note"]


@pytest.fixture
def run_trace(tmp_path):
    """Runs `gradlint trace` on a script, as a user would."""

    def run(source, *options, target=("train.py",), env=None):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        report = tmp_path / "report.json"
        command = ["trace", "--output-format", "json", "-o", report.name, *options, *target]
        done = subprocess.run(
            [sys.executable, "-m", "gradlint", *command],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=400,
            env={**os.environ, **(env or {})},
        )
        document = json.loads(report.read_text()) if report.exists() else {}
        findings, summary = document.get("findings", []), document.get("summary", {})
        return Traced(done.returncode, done.stdout, done.stderr, findings, summary)

    return run
