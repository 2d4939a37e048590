"""The static pass: files -> filter -> one model per Function -> rules -> suppressions."""

from __future__ import annotations

from gradlint.core.findings import Finding


def check_file(path: str) -> list[Finding]:
    """The findings in one file, under the settings that govern it."""
    from gradlint.config import settings_for
    from gradlint.static.checker import Checker

    result = Checker().check(path, settings_for(path))
    if result.internal_errors:
        raise RuntimeError(f"a fault in gradlint kept it from checking {result.internal_errors[0]}")
    return result.findings
