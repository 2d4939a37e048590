"""Output formats: one module each, with a `render(report, color)`."""

from __future__ import annotations

import importlib

from gradlint.report import Report

FORMATS = ("full", "concise", "json", "html")
TEXT_FORMATS = ("full", "concise")
"""The formats for people; the others are documents for programs."""


def render(report: Report, format: str, *, color: bool = False) -> str:
    """The report as text that ends in a newline, or is empty."""
    if format not in FORMATS:
        raise ValueError(f"unknown output format {format!r}; choose from {', '.join(FORMATS)}")
    text: str = importlib.import_module(f"{__name__}.{format}").render(report, color)
    return text
