"""What a trace checked and left unchecked, read from its summary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def counted_once(summary: Mapping[str, Any]) -> dict[str, Any]:
    """For people. The JSON counts a failing call in every step, and any other only in its first."""
    if not (again := summary.get("failed_again")):
        return dict(summary)
    functions = {name: dict(counts) for name, counts in summary["custom_functions"].items()}
    for name, nodes in again["custom_functions"].items():
        functions[name]["failed"] -= nodes
    return {
        **summary,
        "nodes": summary["nodes"] - again["nodes"],
        "failed": summary["failed"] - again["nodes"],
        "custom_functions": functions,
        "failed_again": None,
    }


def undecided(summary: Mapping[str, Any]) -> str | None:
    """Why the trace decided nothing, if so."""
    if not summary["steps"]:
        return "the program ran no backward, so nothing was checked"
    if not summary["verified"] + summary["failed"] + summary["surrogate"]:
        return "no node could be decided"
    return None
