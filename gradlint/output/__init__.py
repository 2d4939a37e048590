"""Output formats: one module each, with a `render(report, color)`."""

from __future__ import annotations

import importlib
from collections.abc import Callable

from gradlint.core.findings import Finding
from gradlint.results.report_data import ReportData

FORMATS = ("full", "concise", "json", "github", "sarif", "gitlab", "junit", "html")
TEXT_FORMATS = ("full", "concise")
"""The formats for people at a terminal."""
CONSOLE_FORMATS = (*TEXT_FORMATS, "github")
"""The formats that may share a stream with other output; the rest are documents."""


def render(
    report: ReportData,
    format: str,
    *,
    color: bool = False,
    fails: Callable[[Finding], bool] | None = None,
) -> str:
    """The report as text that ends in a newline, or is empty.

    `fails` says which findings fail the run, for JUnit; by default errors and warnings do.
    """
    if format not in FORMATS:
        raise ValueError(f"unknown output format {format!r}; choose from {', '.join(FORMATS)}")
    options = {"fails": fails} if fails and format == "junit" else {}
    text: str = importlib.import_module(f"{__name__}.{format}").render(report, color, **options)
    return text
