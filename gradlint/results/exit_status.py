"""Whether a run passed: the one policy of `check`, `trace` and `test`."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

from gradlint.core.names import listed


class ExitStatus(enum.IntEnum):
    PASSED = 0
    FAILED = 1
    """A finding fails."""
    ERROR = 2
    """Bad usage or configuration, or a fault of gradlint's own."""
    INCOMPLETE = 3
    """Nothing fails, but something was not checked."""


def exit_status(summary: Mapping[str, Any], *, fails: bool) -> ExitStatus:
    if summary.get("tracer_errors") or summary.get("internal_errors"):
        return ExitStatus.ERROR
    if fails:
        return ExitStatus.FAILED
    return ExitStatus.INCOMPLETE if summary.get("incomplete") else ExitStatus.PASSED


def unverified(summary: Mapping[str, Any]) -> dict[str, str]:
    """The Functions that `--require-verified` rejects, each with the reason."""
    undeclared = {
        name: f"an undeclared surrogate ({kind}); if it is meant, write `# gradlint: surrogate`"
        for name, kind in summary.get("undeclared_surrogates", {}).items()
    }
    return undeclared | dict(summary.get("undecided_functions", {}))


def unmet_requirement(summary: Mapping[str, Any]) -> str | None:
    """Why `--require-verified` is not met, if it is not."""
    undecided = list(summary["undecided_functions"])
    undeclared = [name for name in unverified(summary) if name not in undecided]
    parts = [f"{listed(undecided)} went undecided"] if undecided else []
    if undeclared:
        parts.append(f"no `# gradlint: surrogate` declares {listed(undeclared)}")
    return f"`--require-verified` is not met: {', and '.join(parts)}" if parts else None
