"""The visual report, in a real browser."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import gradlint
from gradlint.output import render

HOSTILE = "</div></style><img src=x onerror=alert(1)>\"'&amp;<script>document=1</script>"
PROGRAM = f"""\
import torch

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x  # {HOSTILE} \u202e 名

class Layer(torch.nn.Linear):
    def forward(self, x):
        return Square.apply(super().forward(x))

model = torch.nn.Sequential()
model.add_module({HOSTILE!r}, Layer(4, 4))
model(torch.randn(3, 4)).sum().backward()
raise SystemExit(5)
"""
SCRIPT = "<img src=x>&'.py"


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.exp()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def page_from_command(folder, command):
    (folder / SCRIPT).write_text(PROGRAM, encoding="utf-8")
    options = [command, "--output-format", "html", "-o", "report.html", SCRIPT]
    done = subprocess.run([sys.executable, "-m", "gradlint", *options], cwd=folder, timeout=200)
    assert done.returncode == 1
    return (folder / "report.html").read_text(encoding="ascii")


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def style(element, name):
    return element.evaluate(f"element => getComputedStyle(element).{name}")


def test_a_trace_shows_the_fault_and_users_text_stays_text(show, tmp_path):
    page = show(page_from_command(tmp_path, "trace"))
    assert page.title() == "gradlint: 1 error"
    assert texts(page, ".caveat") == ["The program exited with status 5."]
    assert page.locator("img, script").count() == 0
    assert texts(page, ".finding mark") == ["grad * x", "Square.apply(super().forward(x))"]
    assert texts(page, ".at")[0].endswith(f"# {HOSTILE} \\u202e 名")
    assert texts(page, ".caption .mono")[0] == f"{SCRIPT}:12:16"
    assert texts(page, "#modules summary b")[:2] == ["Sequential", HOSTILE]
    assert texts(page, ".step.failed > *") == [
        "✕",
        "SquareGL501",
        HOSTILE,
        f"{SCRIPT}:16",
        "1 failed ",
    ]
    assert texts(page, ".step .name") == ["sum", "Square", "linear"]
    assert texts(page, ".size .label .mono") == [f"Sequential.{HOSTILE}"]

    # The claimed gradient is half of the measured one, so the slope is half the diagonal's.
    points = page.eval_on_selector_all(
        ".sample", "all => all.map(c => [c.cx.baseVal.value, c.cy.baseVal.value])"
    )
    (left, low), (right, high) = min(points), max(points)
    assert len(points) == 12
    assert (low - high) / (right - left) == pytest.approx(0.5 * 170 / 220, abs=0.01)

    assert style(page.locator("body"), "backgroundColor") == "rgb(246, 247, 249)"
    page.emulate_media(color_scheme="dark")
    assert style(page.locator("body"), "backgroundColor") == "rgb(15, 19, 24)"
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_a_static_report_has_findings_only(show, tmp_path):
    page = show(page_from_command(tmp_path, "check"))
    assert texts(page, "h2") == ["Findings"]
    assert "Checked 1 custom Function in 1 file" in page.inner_text("#summary")
    assert texts(page, ".finding mark")[0] == "grad * x"
    assert page.locator("img, script, .plot, .no-plot").count() == 0


def test_a_notebook_and_the_report_keep_their_own_styles(show):
    x = torch.zeros(3, requires_grad=True)
    with gradlint.trace() as report:
        x.sqrt().sum().backward()
    page = show(f"<style>h1 {{display: none}}</style><h2>Cell</h2>{report._repr_html_()}")
    frame = page.frame_locator("iframe")
    assert frame.locator("h1").is_visible()
    assert style(page.locator("h2"), "fontSize") == "24px"
    assert "has no sampled elements" in frame.locator(".no-plot").inner_text()
    frame.get_by_role("link", name="Gradient size by layer").click()
    assert frame.locator("#gradients .range b").inner_text() == "✕ Inf at step 1"
    assert page.frames[1].url == "about:srcdoc#gradients"


def test_gpt2_is_folded_and_names_the_layer_that_failed(show):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=12, n_embd=8, n_head=2, vocab_size=20, n_positions=4)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(20, (1, 4))
    model.transformer.h[7].mlp.act.forward = Halved.apply
    with gradlint.trace() as report:
        model(tokens, labels=tokens).loss.backward()
    html = render(report, "html")
    page = show(html)
    assert len(html) < 125_000
    assert texts(page, ".step.title") == ["transformer.h.[0-6, 8-11]\xd711"]
    assert texts(page, ".step.failed .module") == ["transformer.h.7.mlp.act"]
    assert page.locator(".step").count() < 70
    assert page.locator("#modules .leaf", has_text="Halved").is_visible()
    assert page.locator("#gradients .size:not(.axis):visible").count() == 10
    # The edges are drawn apart from the rows, and must line up with them.
    assert page.locator(".graph svg").bounding_box()["height"] == 26 * page.locator(".step").count()
    assert {style(row, "height") for row in page.locator(".step").all()[:8]} == {"26px"}


def test_a_long_recurrence_is_a_loop(show):
    cell, state = nn.Linear(2, 2), torch.ones(2)
    with gradlint.trace(quick=True) as report:
        for _ in range(2000):
            state = cell(state).tanh()
        state.sum().backward()
    html = render(report, "html")
    page = show(html)
    assert len(html) < 25_000
    assert texts(page, ".step .name") == ["sum", "tanh", "linear"]
    assert texts(page, ".step .split")[1] == "1,999 skipped 1 verified "
    assert page.locator(".edge.back").count() == 1
    assert "--quick checked another call" in page.inner_text("#summary")
