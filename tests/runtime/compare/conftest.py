"""Compares programs inside the test's process, since a real run spends seconds on imports."""

import contextlib
import runpy
import textwrap
import warnings
from pathlib import Path

import pytest

from gradlint.compare.procedure import Procedure
from gradlint.compare.report import report_of
from gradlint.compare.runs import Runner
from gradlint.process.program import Program
from gradlint.process.supervisor import Ending, TraceOutcome
from gradlint.results.exit_status import exit_status
from gradlint.results.undone import Undone
from gradlint.runtime.compare.hooks import install
from gradlint.runtime.compare.observer import Observer

FIXTURES = Path(__file__).parents[3] / "fixtures" / "compare"


class Stopped(BaseException):
    pass


class InProcess(Runner):
    def _launch(self, plan, folder):
        observer = Observer(plan, folder, self)
        with install(observer), contextlib.suppress(Stopped), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            runpy.run_path(self.program.script, run_name="__main__")
        observer.finish()
        return TraceOutcome(Ending.EXITED, 0, [], [], [], Undone())

    def training_began(self):
        pass

    def stop(self):
        raise Stopped


def edited(source, edits):
    """Each edit replaces text that occurs once. Its further lines take the first one's indent."""
    for old, new in edits.items():
        assert source.count(old) == 1, old
        line = source[: source.index(old)].rpartition("\n")[2]
        indent = line[: len(line) - len(line.lstrip())]
        source = source.replace(old, textwrap.dedent(new).strip("\n").replace("\n", "\n" + indent))
    return source


@pytest.fixture
def compare(tmp_path):
    """Compares a fixture, after the `shared` edits, with the same after the further `edits`."""

    def run(fixture, edits, shared=None, *, reference=None, steps=3):
        base = edited((FIXTURES / f"{fixture}.py").read_text(), shared or {})
        sources = {"reference": edited(base, reference or {}), "candidate": edited(base, edits)}
        runners = []
        for role, source in sources.items():
            script = tmp_path / f"{role}.py"
            script.write_text(source)
            runners.append(InProcess(role, Program((), str(script)), tmp_path, Undone()))
        report = report_of(Procedure(*runners, steps, lambda line: None).run(), *runners)
        report.status = exit_status(report.summary, fails=bool(report.findings))
        return report

    return run
