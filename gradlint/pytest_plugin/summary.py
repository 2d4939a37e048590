"""The end of the run: the files, and a section on what was verified and what was never reached."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import pytest

from gradlint.config import ConfigError, settings_for
from gradlint.output.coverage import function_counts, gaps, split
from gradlint.output.text import counted, harmless
from gradlint.pytest_plugin.choices import Choices
from gradlint.pytest_plugin.files import Files
from gradlint.pytest_plugin.tally import FunctionTally, Tally
from gradlint.unmatched import unmatched_entries

_VERIFIED = "Functions verified"
_NOT_VERIFIED = "Functions not verified"
_GRADCHECK = "Functions run only through gradcheck"
_NEVER = "Functions imported but never exercised"
_REMARKS_SHOWN = 20
_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)


class Summary:
    def __init__(self, config: pytest.Config, choices: Choices) -> None:
        self._config, self._choices = config, choices
        self._tally, self._files = Tally(), Files(choices)
        self._imported: set[str] = set()
        self._is_worker = hasattr(config, "workerinput")
        self._lost: str | None = None
        """Why some tests were not traced."""
        self._delivered: list[str] = []
        self._tests: set[str] = set()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._lost = "some tests could not be collected"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._is_worker and (digest := getattr(report, "gradlint", None)):
            self._tally.add(digest)
            self._tests.add(report.fspath)
            if packed := vars(report).pop("gradlint_packed", None):
                self._files.add(digest["test"], packed)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        """xdist's controller imports no test, so each worker tells it what they import."""
        self._imported.update(getattr(node, "workeroutput", {}).get("gradlint", ()))
        if error:
            self._lost = "a worker died"

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if "torch" in sys.modules:
            from gradlint.runtime.hooks.usage import own_functions

            self._imported |= own_functions()
        getattr(self._config, "workeroutput", {})["gradlint"] = sorted(self._imported)
        if self._tally.tracer_errors and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
        if self._choices.writes_files and not (self._is_worker or self._config.option.collectonly):
            is_cut_short = session.shouldfail or session.shouldstop or exitstatus not in _FINISHED
            problem = "the run ended before every test had run" if is_cut_short else self._lost
            try:
                self._delivered += self._files.write(self._overall(problem, exitstatus))
            except ConfigError as error:
                self._delivered.append(f"Error: {error}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _overall(self, problem: str | None, exitstatus: int) -> dict[str, Any]:
        tally = self._tally
        return {
            "steps": tally.steps,
            "tests": tally.tests,
            "undecided_functions": tally.undecided,
            "capped": {name: f.capped for name, f in sorted(tally.functions.items()) if f.capped},
            "unmatched_only": tally.unmatched_only,
            "program_status": int(exitstatus),
            "incomplete": problem,
            **({"baselined": tally.baselined} if self._choices.baseline else {}),
        }

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = self._delivered
        if self._tally.tests:
            found = (*self._functions(), *self._remarks(), *self._entries())
            lines = [self._totals(), *found, *lines, *self._gaps()]
        if lines:
            terminalreporter.section("gradlint")
        for line in lines:
            terminalreporter.line(harmless(line))

    def _totals(self) -> str:
        tally = self._tally
        if not tally.steps:
            return "No traced test ran a backward, so nothing was checked."
        passes = f"{tally.steps} backward pass{'es' * (tally.steps > 1)}"
        tests = counted(tally.tests_with_backward, "test")
        return f"Traced {passes} in {tests}. Nodes: {split(tally.nodes)}."

    def _functions(self) -> Iterator[str]:
        groups: dict[str, list[str]] = {
            _VERIFIED: [],
            _NOT_VERIFIED: [],
            _GRADCHECK: [],
            _NEVER: [],
        }
        for name in sorted({*self._tally.functions, *self._imported}):
            function = self._tally.functions.get(name, FunctionTally())
            groups[_heading(function)].append(_entry(name, function))
        for heading, entries in groups.items():
            if entries:
                yield f"{heading}:"
                yield from (f"  {entry}" for entry in entries)

    def _remarks(self) -> Iterator[str]:
        remarks = sorted(self._tally.remarks)
        shown = remarks if self._config.option.verbose > 0 else remarks[:_REMARKS_SHOWN]
        if remarks:
            yield "Findings that failed no test:"
            yield from (f"  {line}" for line in shown)
        if len(shown) < len(remarks):
            yield f"  and {len(remarks) - len(shown)} more; -v lists them"
        for error in sorted(self._tally.tracer_errors):
            yield f"A fault in gradlint left some calls unchecked: {error}"

    def _entries(self) -> Iterator[str]:
        seen = {*self._tally.functions, *self._imported}
        governing = [
            settings_for(str(self._config.rootpath / path)) for path in sorted(self._tests)
        ]
        for settings in {each.root: each for each in governing}.values():
            yield from (f"warning: {each}" for each in unmatched_entries(settings, seen).values())

    def _gaps(self) -> Iterator[str]:
        """Comes last, so that a green run does not end in false calm."""
        tally = self._tally
        summary = {"undecided_functions": tally.undecided, "tracer_errors": tally.tracer_errors}
        counts = {**tally.nodes, "nodes": tally.nodes.total()}
        found = list(gaps({**counts, **summary, "unmatched_only": tally.unmatched_only}))
        if tally.silenced:
            found.append(
                f"a node failed under a silenced rule in {counted(tally.silenced, 'test')}"
            )
        if tally.baselined:
            found.append(f"the baseline hid {counted(tally.baselined, 'finding')}")
        if found:
            yield f"Not all is verified: {' and '.join(found)}."


def _heading(function: FunctionTally) -> str:
    if function.is_verified:
        return _VERIFIED
    if function.reason is None and not (function.nodes or function.capped):
        return _NEVER
    is_unseen = not function.nodes and function.reason is function.in_gradcheck
    return _GRADCHECK if is_unseen else _NOT_VERIFIED


def _entry(name: str, function: FunctionTally) -> str:
    facts = []
    if function.nodes:
        resolution = function.resolution if function.is_verified else None
        facts.append(function_counts(function.nodes, resolution))
    if function.capped:
        facts.append(f"{function.capped} more past the cap")
    entry = f"{name} ({'; '.join(facts)})" if facts else name
    return f"{entry}: {function.reason}" if function.reason and not function.is_verified else entry
