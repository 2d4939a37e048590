"""The JSON document."""

from __future__ import annotations

import json
import math
from typing import Any

from gradlint.results.report_data import ReportData


def render(report: ReportData, color: bool) -> str:
    return json.dumps(_strict(report.to_dict()), indent=2) + "\n"


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
