"""`pytest --gradlint`. Every pytest run loads this file, so it only declares the options."""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING

from gradlint.pytest_plugin.constants import DEFAULT_MAX_CALLS, MARKER, RULES_MARKER

if TYPE_CHECKING:
    import pytest

_OLDEST = {"pytest": (7, 0), "pluggy": (1, 2)}
"""For `Item.path` and `hookimpl(wrapper=True)`. The `pytest` extra states the same."""


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gradlint", "checking gradients with gradlint").addoption
    add("--gradlint", action="store_true", help="Check every backward that the tests run.")
    add(
        "--gradlint-fail-on",
        choices=("error", "warning", "note"),
        help="The least severity that fails a test. Default: the configuration's, or warning.",
    )
    add(
        "--gradlint-ignore",
        action="append",
        default=[],
        metavar="RULES",
        help="Leave out these rules, as well as the configuration's.",
    )
    add(
        "--gradlint-strict",
        action="store_true",
        help="Also fail on the cut graphs and caught errors that tests often mean to have.",
    )
    add(
        "--gradlint-require-verified",
        action="store_true",
        help="Fail a test in which a custom Function ran and was neither verified nor declared.",
    )
    add(
        "--gradlint-quick",
        action="store_true",
        help="In each backward, check one call for each line and shape.",
    )
    add(
        "--gradlint-time-budget",
        type=float,
        metavar="SECONDS",
        help="Stop tracing a test once that has cost this long, and count the rest as skipped.",
    )
    add(
        "--gradlint-only",
        action="append",
        default=[],
        metavar="WHAT",
        help="Check only `custom` Functions, a module path, or an op. May be repeated.",
    )
    add(
        "--gradlint-max-calls",
        metavar="N|all",
        help="Check this many calls of each Function in a run. "
        f"Default: {DEFAULT_MAX_CALLS}, or fewer where they are costly.",
    )
    add(
        "--gradlint-explore",
        action="store_true",
        help="Also try each Function near its real call: other sizes, layouts and options.",
    )
    add("--gradlint-baseline", metavar="FILE", help="Leave out the findings that this file knows.")
    add(
        "--gradlint-write-baseline",
        metavar="FILE",
        help="Record the findings in this file, and fail no test for them.",
    )
    add("--gradlint-output-file", metavar="FILE", help="Write a report of the whole run here.")
    add(
        "--gradlint-output-format",
        metavar="FORMAT",
        help="Any format of `gradlint trace`. Default: by the file's suffix, or full.",
    )
    add(
        "--gradlint-repro",
        metavar="DIR",
        help="Write a pytest file, with its tensors, for each failing call.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}: do not trace this test under --gradlint.")
    config.addinivalue_line(
        "markers",
        f"{RULES_MARKER}(ignore=RULES, expect=RULES): under --gradlint, let these rules fail "
        "nothing, or fail the test unless they are found.",
    )
    if config.getoption("gradlint"):
        _refuse_old_versions()
        from gradlint.pytest_plugin.choices import choices_of
        from gradlint.pytest_plugin.summary import Summary
        from gradlint.pytest_plugin.tracing import Tracing

        choices = choices_of(config)
        config.pluginmanager.register(Tracing(choices), "gradlint-tracing")
        config.pluginmanager.register(Summary(config, choices), "gradlint-summary")


def _refuse_old_versions() -> None:
    import pytest

    for name, oldest in _OLDEST.items():
        version = getattr(sys.modules[name], "__version__", "")
        found = tuple(map(int, re.findall(r"\d+", version)[:2]))
        if found and found < oldest:
            needed = f"{name}>={oldest[0]}.{oldest[1]}"
            raise pytest.UsageError(
                f'--gradlint needs {needed}, not {version}: run `pip install "{needed}"`'
            )
