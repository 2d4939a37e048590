"""The end of `gradlint test`: a row for each Function, and how to reach those that were not."""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gradlint.core.findings import Severity
from gradlint.output.coverage import hidden
from gradlint.output.text import SEVERITY_STYLES, counted, harmless, paint, tally, width
from gradlint.results.report_data import ReportData
from gradlint.results.status import Status

_STYLES = {"verified": "32", "failed": SEVERITY_STYLES[Severity.ERROR], "surrogate": "36"}
_UNDECIDED_STYLE = SEVERITY_STYLES[Severity.WARNING]
_SNIPPETS_SHOWN = 3
_VERDICT_WIDTH = max(len(status.value) for status in Status)

_Tested = Mapping[str, Mapping[str, Any]]


def table(tested: _Tested, color: bool) -> Iterator[str]:
    room = max(map(width, ["Function", *tested]))
    yield f"{'Function':<{room}}  {'Verdict':<{_VERDICT_WIDTH}}  Inputs"
    for name, entry in tested.items():
        verdict = entry["verdict"]
        cell = paint(f"{verdict:<{_VERDICT_WIDTH}}", _STYLES.get(verdict, _UNDECIDED_STYLE), color)
        origin = harmless(entry["origin"] or "none")
        yield f"{harmless(name)}{' ' * (room - width(name))}  {cell}  {origin}"
        remark = entry["reason"] or entry.get("uncovered") or ""
        yield from (f"    {harmless(line)}" for line in remark.splitlines())


def advice(tested: _Tested, config_file: str) -> Iterator[str]:
    """Two snippets to paste: the entries of the configuration, and the functions that they name."""
    wanted = {e["name"]: e["parameters"] for e in tested.values() if e["needs_example"]}
    if not wanted:
        return
    makers = _maker_names(list(wanted)[:_SNIPPETS_SHOWN])
    table_name = "tool.gradlint.functions" if config_file == "pyproject.toml" else "functions"
    yield f"To reach a Function, declare an example. In {config_file}:"
    yield ""
    for name, maker in makers.items():
        yield harmless(f"[{table_name}.{json.dumps(name, ensure_ascii=False)}]")
        yield harmless(f'example = "gradlint_examples.py:{maker}"')
    yield ""
    yield "And in gradlint_examples.py beside it, with the arguments of a valid call:"
    yield ""
    yield "import torch"
    for name, maker in makers.items():
        parameters = wanted[name] or ["x"]
        yield ""
        yield harmless(f"def {maker}():")
        for position, parameter in enumerate(parameters):
            hint = "  # Such as torch.randn(4, 3, requires_grad=True)" * (position == 0)
            yield harmless(f"    {parameter} = ...{hint}")
        yield harmless(f"    return ({', '.join(parameters)}{',' * (len(parameters) == 1)})")
    if rest := len(wanted) - len(makers):
        yield ""
        yield f"Likewise for {rest} more; `gradlint test module:Name` prints the snippet for one."


def _maker_names(names: list[str]) -> dict[str, str]:
    def spelt(text: str) -> str:
        words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", text))
        return "_".join(["make", *words]).lower()

    short = {name: spelt(re.split(r"[.:]", name)[-1]) for name in names}
    uses = collections.Counter(short.values())
    return {name: each if uses[each] == 1 else spelt(name) for name, each in short.items()}


def totals(report: ReportData) -> str:
    """ "Found no problems" is kept for a run that decided every Function."""
    summary = report.summary
    verdicts = collections.Counter(entry["verdict"] for entry in summary["tested"].values())
    split = ", ".join(f"{verdicts[s.value]} {s.value}" for s in Status if verdicts[s.value])
    place = f" on {summary['device']}" if summary["device"] else ""
    counts = f"Tested {counted(verdicts.total(), 'Function')}{place}{': ' * bool(split)}{split}."
    reservations = list(hidden(report))
    if left := len(summary["undecided_functions"]):
        reservations.append(f"{left} of {counted(verdicts.total(), 'Function')} went unchecked")
    if errors := sum(summary["tracer_errors"].values()):
        reservations.append(f"the tracer failed {counted(errors, 'time')}")
    but = " and ".join(reservations)
    if report.findings:
        return f"{counts} Found {tally(report.findings)}{f'; {but}' if but else ''}."
    if but or summary["incomplete"]:
        return f"{counts} No findings to show, but {but or 'the run is incomplete'}."
    return f"{counts} Found no problems."
