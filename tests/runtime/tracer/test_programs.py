"""Runs each program in fixtures/runtime, and holds its findings against its inline markers."""

import builtins
import contextlib
import inspect
import re
import runpy
import warnings
from pathlib import Path

import pytest
import torch

import gradlint

PROGRAMS = {
    f"{path.stem}-{name}": program
    for path in sorted((Path(__file__).parents[3] / "fixtures/runtime").glob("*.py"))
    for name, program in runpy.run_path(str(path)).items()
    if inspect.isfunction(program) and program.__code__.co_filename == str(path)
    if name not in ("parts", "train", "leaf", "hidden")
}


def markers(program):
    lines, first = inspect.getsourcelines(program)
    found = [re.search(r"# expect: (GL\d+)( note)?", line) for line in lines]
    return {(first + n, marker[1], bool(marker[2])) for n, marker in enumerate(found) if marker}


def ending(program):
    """Only a program marked `# raises: SomeError` may raise, and it must."""
    marker = re.search(r"# raises: (\w+)", inspect.getsource(program))
    return pytest.raises(getattr(builtins, marker[1])) if marker else contextlib.nullcontext()


def trace(program):
    torch.manual_seed(0)
    with gradlint.trace() as report, ending(program), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program()
    return report


@pytest.mark.parametrize("name", PROGRAMS)
def test_findings_are_exactly_those_marked(name):
    report = trace(PROGRAMS[name])
    found = [(f.line, f.code, f.severity == "note") for f in report.findings]
    assert sorted(found) == sorted(markers(PROGRAMS[name])), [f.message for f in report.findings]
    # Past an overflow there is no real gradient to compare.
    overflowed = sum(r["nodes"] for r in report.summary["reasons"] if "NaN or Inf" in r["reason"])
    assert report.findings or report.summary["verified"] == report.summary["nodes"] - overflowed > 0


def test_a_nan_comes_with_its_values_and_its_cure():
    (finding,) = trace(PROGRAMS["non_finite-where_trap"]).findings
    assert finding.evidence["values"] == {"input": "0"}
    assert "0 times NaN or Inf" in finding.help


def test_the_optimiser_of_another_model_says_nothing_about_a_teacher():
    unrelated = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
    (finding,) = trace(PROGRAMS["missing_gradients-teacher_in_eval_mode"]).findings
    assert finding.severity == "note"
    del unrelated


def test_a_starved_parameter_is_named():
    (finding,) = trace(PROGRAMS["missing_gradients-through_data"]).findings
    assert finding.evidence["parameters"] == ["weight"]


def test_an_ignored_output_is_named():
    (finding,) = trace(PROGRAMS["surrogates-second_output_ignored"]).findings
    assert finding.message == "backward drops what output 1 adds to the gradient of `x`"
