import importlib
import sys
import textwrap
import uuid

import pytest

from gradlint.core.monitor import Monitor
from gradlint.core.options import TraceOptions
from gradlint.runtime.examine import discovery
from gradlint.runtime.examine.examination import examine

FUNCTION = """\
import torch


class Op(torch.autograd.Function):{comment}
    @staticmethod
    def forward(ctx, {parameters}):
        ctx.arguments = ({parameters},)
        {forward}

    @staticmethod
    def backward(ctx, grad):
        ({parameters},) = ctx.arguments
        {backward}

"""
AMPLE_SECONDS = 120
"""So that no verdict depends on the machine's load. The search also has a bound on its work."""


class Outcome:
    def __init__(self, examination):
        self.origin, self.reason = examination.origin, examination.reason
        self.findings = list(examination.results.findings.values())
        self.codes = [each.code for each in self.findings]
        self.verdicts = {status.value for status in examination.results.statuses}


class Project:
    """A module with one Function, `Op`. Its name is new each time, as sources are cached."""

    def __init__(self, root):
        self.root, self.names = root, []

    def write(self, parameters, forward, backward, rest="", comment=""):
        self.names.append(name := f"ops_{uuid.uuid4().hex}")
        parts = {"parameters": parameters, "forward": forward, "backward": backward}
        self.path = self.root / f"{name}.py"
        self.path.write_text(FUNCTION.format(**parts, comment=comment) + textwrap.dedent(rest))
        importlib.invalidate_caches()
        return self

    def declare_example(self, source, reference="examples.py:make"):
        (self.root / "examples.py").write_text(f"import torch\n{source}\n")
        table = f'[tool.gradlint.functions."{self.names[-1]}.Op"]\nexample = "{reference}"\n'
        (self.root / "pyproject.toml").write_text(table)
        return self

    def edit(self, old, new):
        self.path.write_text(self.path.read_text().replace(old, new))
        sys.modules.pop(self.names[-1], None)

    def examine(self, seed=0, seconds=AMPLE_SECONDS, **options):
        module = importlib.import_module(self.names[-1]).__name__
        subject = discovery.subject_of(module, f"{module}.Op", "Op")
        options = TraceOptions(root=str(self.root), spares_packages=False, **options)
        return Outcome(
            examine(subject, options, seed=seed, device="cpu", seconds=seconds, monitor=Monitor())
        )


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield (made := Project(tmp_path))
    for name in made.names:
        sys.modules.pop(name, None)
