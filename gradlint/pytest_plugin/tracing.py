"""The hooks that trace each test, from its first fixture to its last, and fail it."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from gradlint.config import ConfigError, settings_for
from gradlint.core.options import UnsupportedTorch
from gradlint.pytest_plugin import files
from gradlint.pytest_plugin.choices import Choices
from gradlint.pytest_plugin.constants import MARKER
from gradlint.pytest_plugin.markers import marks_of

if TYPE_CHECKING:
    from gradlint.pytest_plugin.traced_test import TracedTest
    from gradlint.runtime.tracer.gradchecks import Gradchecks
    from gradlint.runtime.verify.cap import CallCap


class Tracing:
    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._caps: tuple[CallCap, Gradchecks] | None = None
        self._test: TracedTest | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._stop()
        try:
            self._test = self._start(item)
        except (ConfigError, UnsupportedTorch) as error:
            raise pytest.fail.Exception(f"--gradlint: {error}", pytrace=False) from None

    def _start(self, item: pytest.Item) -> TracedTest:
        # Not before now: conftest.py may set variables that torch reads on import.
        from gradlint.pytest_plugin.traced_test import TracedTest
        from gradlint.runtime.tracer.gradchecks import Gradchecks
        from gradlint.runtime.verify.cap import CallCap

        options = dataclasses.replace(self._choices.options, root=str(item.path))
        marks = marks_of(item, settings_for(str(item.path)).overridden(None, options.ignore))
        if self._caps is None:
            self._caps = CallCap(self._choices.max_calls, self._choices.most_work), Gradchecks()
        caps = self._caps
        if marks.expect:
            # No saving may hide what the test expects, and no reproducer is wanted of it.
            options = dataclasses.replace(options, only=(), time_budget=None, repro=None)
            caps = (CallCap(), Gradchecks())
        choices = dataclasses.replace(self._choices, options=options)
        return TracedTest(choices, None if item.get_closest_marker(MARKER) else marks, *caps)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if (test := self._test) is None:
            return (yield)
        if call.when == "teardown":
            self._stop()
        test.catch_up()
        # What a fixture's set-up finds waits for the call, so that the test fails but still runs.
        may_fail = call.when != "setup" and call.excinfo is None
        failing = test.failing() if may_fail else []
        texts = [test.show(failing)]
        if call.when == "call" and may_fail:
            texts.append(test.show_unmet())
        if self._choices.require_verified and may_fail:
            texts.append(test.show_undecided())
        failure = _failure("\n\n".join(filter(None, texts))) if any(texts) else None
        call.excinfo = call.excinfo or failure
        report = yield
        if report.failed and call.excinfo is not failure:
            # `unittest` puts its own failure in place of ours only now.
            if findings := failing + test.unshown():
                _attach(report, test.show(findings))
        elif report.skipped:
            test.excuse()
        if call.when == "call" or report.outcome != "passed":
            test.settle_undecided()
        if call.when == "teardown":
            vars(report)["gradlint"] = test.digest(item.nodeid)
            if self._choices.writes_files:
                vars(report)["gradlint_packed"] = files.pack(test.counts(), test.counting())
            test.settle_caps()
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._stop()

    def _stop(self) -> None:
        test, self._test = self._test, None
        if test is not None:
            test.stop()


def _failure(text: str) -> pytest.ExceptionInfo[BaseException]:
    try:
        pytest.fail(text, pytrace=False)
    except pytest.fail.Exception:
        return pytest.ExceptionInfo.from_current()


def _attach(report: pytest.TestReport, text: str) -> None:
    if add_section := getattr(report.longrepr, "addsection", None):
        add_section("gradlint", text)
    else:
        report.sections.append(("gradlint", text))
