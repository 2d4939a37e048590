"""`pytest --gradlint`. Every pytest run loads this file, so it only declares the options."""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

MARKER = "no_gradlint"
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
        help="Fail a test in which a custom Function ran and was not decided.",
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
        help="Stop replaying in a test after this long, and count the rest as skipped.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}: do not trace this test under --gradlint.")
    if config.getoption("gradlint"):
        _refuse_old_versions()
        from gradlint.pytest_plugin.summary import Summary
        from gradlint.pytest_plugin.tracing import Tracing

        config.pluginmanager.register(Tracing(config), "gradlint-tracing")
        config.pluginmanager.register(Summary(config), "gradlint-summary")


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
