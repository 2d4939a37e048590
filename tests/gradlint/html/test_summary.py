"""The headline, the counts, and the table of `gradlint test`."""

import subprocess
import sys

import pytest
import torch

import gradlint
from gradlint.output import render
from gradlint.process.outcome import summary_lines
from gradlint.report import Report

RIGHT = """\
import torch

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2
"""
UNREACHABLE = """
PLANS = {}

class Planned(Scale):
    @staticmethod
    def forward(ctx, x):
        return PLANS["<b>no plan</b>"](x)
"""


class Scaled(torch.autograd.Function):
    """Right only for a factor of 2."""

    @staticmethod
    def forward(ctx, x, factor):
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


def traced(steps, **options):
    """Each step lists the factors of its calls, which are all from one line."""
    with gradlint.trace(**options) as report:
        for factors in steps:
            x = torch.linspace(1, 2, 3, requires_grad=True)
            for factor in factors:
                x = Scaled.apply(x, factor)
            x.sin().cos().tanh().sum().backward()
    return report


def top(page):
    return page.locator("h1 .badge").get_attribute("aria-label"), page.title()


def texts(scope, selector):
    return scope.locator(selector).all_text_contents()


def test_a_call_that_fails_in_every_step_is_one_failure(show):
    report = traced([[3.0]] * 3)
    summary = report.summary
    assert (summary["nodes"], summary["failed"], summary["repeated"]) == (7, 3, 8)
    (name,) = summary["custom_functions"]
    assert summary["failed_again"] == {"nodes": 2, "custom_functions": {name: 2}}
    repeats = "(same line, same shapes) 10 times, of which 2 failed again."
    *_, repeated, function, totals = summary_lines(report)
    assert repeated.endswith(repeats) and function == f"{name}: 1 failed"
    assert totals.startswith("Traced 5 nodes in 3 steps: 4 verified, 1 failed.")
    page = show(render(report, "html"))
    assert texts(page, ".tile b") == ["4", "1", "0", "0", "0"]
    assert set(texts(page, ".split .failed")) == {"1 failed"}
    assert repeats in page.inner_text(".counting")


@pytest.mark.parametrize(
    ("steps", "failed", "again"),
    [([[2.0], [3.0], [3.0]], 2, 1), ([[3.0, 3.0]] * 2, 4, 2), ([[3.0, 2.0], [3.0, 3.0]], 3, 1)],
)
def test_a_new_failure_is_no_repeat(steps, failed, again):
    summary = traced(steps).summary
    assert (summary["failed"], summary["failed_again"]["nodes"]) == (failed, again)


@pytest.mark.parametrize("options", [{"quick": True}, {"only": ["sin", "cos", "tanh", "sum"]}])
def test_a_trace_that_left_out_custom_calls_is_not_green(show, options):
    page = show(render(traced([[2.0, 2.0]], **options), "html"))
    assert top(page) == ("inconclusive", "gradlint: No findings, but not all was checked")
    assert "Scaled" in page.inner_text(".caveat")


def test_a_trace_is_green_until_calls_come_past_the_cap(show):
    report = traced([[2.0, 2.0]])
    assert top(show(render(report, "html"))) == ("verified", "gradlint: No problems found")
    report.summary["capped"] = dict.fromkeys(report.summary["custom_functions"], 5)
    page = show(render(report, "html"))
    assert top(page)[0] == "inconclusive" and "5 more past the cap" in page.inner_text(".listing")


@pytest.mark.parametrize(
    ("functions", "title"), [(2, "No findings in the source"), (0, "No Function to check")]
)
def test_a_static_page_claims_no_gradient(show, functions, title):
    page = show(render(Report([], {"files": 1, "functions": functions}), "html"))
    assert top(page) == ("inconclusive", f"gradlint: {title}")
    assert "verifies no gradient" in page.inner_text(".caveat")


def page_of_test(folder, status, **modules):
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(source)
    options = ["test", "-j1", "--output-format", "html", "-o", "report.html", "."]
    done = subprocess.run([sys.executable, "-m", "gradlint", *options], cwd=folder, timeout=200)
    assert done.returncode == status
    return (folder / "report.html").read_text()


def test_the_table_of_functions_tells_namesakes_apart(show, tmp_path):
    wrong = RIGHT.replace("grad * 2", "grad * 3")
    page = show(page_of_test(tmp_path, 1, good=RIGHT + UNREACHABLE, bad=wrong))
    assert texts(page, "h2") == ["Functions", "Findings"]
    assert texts(page, ".tile b") == ["1", "1", "0", "0", "1"]
    failed, skipped, verified = (texts(row, "th, td") for row in page.locator("tbody tr").all())
    assert failed[:3] == ["bad.Scale", "✕failed", "invented"] and "1.5 times" in failed[3]
    assert skipped[0::2] == ["good.Planned", "none"] and "<b>no plan</b>" in skipped[3]
    assert verified[:2] == ["good.Scale", "✓verified"] and verified[3].startswith("resolution")
    page.set_viewport_size({"width": 390, "height": 600})
    page.locator("tbody .code").click()
    page.locator(":target summary").click()
    assert "gradlint.verify(" in page.inner_text(":target pre")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.locator(":target").get_by_role("link", name="bad.Scale").click()
    assert page.inner_text(":target th") == "bad.Scale"


def test_a_function_that_was_not_reached_keeps_the_page_from_green(show, tmp_path):
    page = show(page_of_test(tmp_path, 0, good=RIGHT + UNREACHABLE))
    assert top(page) == ("inconclusive", "gradlint: No findings, but not all was checked")
    assert texts(page, ".caveat") == ["The custom Function good.Planned went undecided."]


def test_a_stopped_run_says_how_to_go_on_and_resolution_is_explained(show):
    report = traced([[2.0]])
    report.summary["stopped"] = True
    page = show(render(report, "html"))
    assert "stopped early; --steps all lets the program finish" in page.inner_text("#summary")
    assert "resolution" in page.inner_text(".remark") and "smallest" in page.inner_text(".key")
    assert not texts(show(render(traced([[]]), "html")), ".key")


def test_the_page_says_when_the_loop_was_not_checked(show):
    report = traced([[2.0]])
    assert "no optimiser step" in show(render(report, "html")).inner_text("#summary")
    report.summary["optimiser_steps"] = 1
    assert "no optimiser step" not in show(render(report, "html")).inner_text("#summary")
