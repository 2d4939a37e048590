import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest

from gradlint import config

FUNCTION = """
class {name}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        {first}
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        return grad * {factor}
"""


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    findings: list
    summary: dict

    @property
    def verdicts(self):
        return {name: entry["verdict"] for name, entry in self.summary["tested"].items()}

    def reason(self, name):
        return self.summary["tested"][name]["reason"]


class Project:
    def __init__(self, folder):
        self.folder = folder

    @staticmethod
    def function(name, factor=3, first="pass"):
        return "import torch\n" + FUNCTION.format(name=name, factor=factor, first=first)

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(textwrap.dedent(text))
        config.refresh()

    def start(self, *words, env=None, program=("-m", "gradlint"), **options):
        (self.folder / "out.json").unlink(missing_ok=True)
        return subprocess.Popen(
            [sys.executable, *program, "test", "--output-format", "json", "-o", "out.json", *words],
            cwd=self.folder,
            text=True,
            env={**os.environ, **(env or {})},
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        )

    def finish(self, process, typed=None):
        stdout, stderr = process.communicate(typed, timeout=400)
        report = self.folder / "out.json"
        document = json.loads(report.read_text()) if report.exists() else {}
        found = document.get("findings"), document.get("summary")
        return Run(process.returncode, stdout, stderr, *found)

    def test(self, *words, **options):
        return self.finish(self.start(*words, **options))


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """For one run that several tests look at, as each run imports torch."""
    return Project(tmp_path_factory.mktemp("project"))
