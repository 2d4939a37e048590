"""The hooks that trace each test, from its first fixture to its last, and fail it."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from gradlint.config import ConfigError, Settings, settings_for
from gradlint.findings import Severity
from gradlint.launch.options import TORCH_MISSING, TraceOptions, UnsupportedTorch, has_torch
from gradlint.pytest_plugin import MARKER

if TYPE_CHECKING:
    from gradlint.pytest_plugin.traced_test import TracedTest


class Tracing:
    def __init__(self, config: pytest.Config) -> None:
        self._flags = flags = config.option
        ignore = tuple(",".join(flags.gradlint_ignore).replace(",", " ").split())
        if not has_torch():
            raise pytest.UsageError(f"--gradlint: {TORCH_MISSING}")
        if flags.gradlint_time_budget is not None and not flags.gradlint_time_budget > 0:
            raise pytest.UsageError("--gradlint-time-budget must be a positive number of seconds")
        try:
            Settings().overridden(None, ignore)
            settings_for(str(config.rootpath))
        except ConfigError as error:
            raise pytest.UsageError(f"--gradlint: {error}") from error
        self._options = TraceOptions(
            ignore=ignore, quick=flags.gradlint_quick, time_budget=flags.gradlint_time_budget
        )
        self._test: TracedTest | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._stop()
        options = dataclasses.replace(self._options, root=str(item.path))
        try:
            # Not before now: conftest.py may set variables that torch reads on import.
            from gradlint.pytest_plugin.traced_test import TracedTest

            fail_on = self._flags.gradlint_fail_on or settings_for(str(item.path)).fail_on
            self._test = TracedTest(
                None if item.get_closest_marker(MARKER) else options,
                Severity(fail_on),
                strict=self._flags.gradlint_strict,
            )
        except (ConfigError, UnsupportedTorch) as error:
            raise pytest.fail.Exception(f"--gradlint: {error}", pytrace=False) from None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if (test := self._test) is None:
            return (yield)
        if call.when == "teardown":
            self._stop()
        # What a fixture's set-up finds waits for the call, so that the test fails but still runs.
        may_fail = call.when != "setup" and call.excinfo is None
        failing = test.failing() if may_fail else []
        texts = [test.show(failing)]
        if self._flags.gradlint_require_verified and may_fail:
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
            vars(report)["gradlint"] = test.digest()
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
