"""The size of each layer's gradient over the steps, in a real browser."""

import math

import pytest
import torch
from torch import nn

import gradlint
from gradlint.output import render
from gradlint.output.html.symptoms import remarks, symptom_of
from gradlint.results.sizes import SizeHistory


def trained(factors_by_step):
    """A page where each layer's gradient has, in each step, the size that is given."""
    model = nn.ModuleList(nn.Linear(1, 1) for _ in factors_by_step[0])
    model.forward = lambda: [layer(torch.ones(1)).sum() for layer in model]
    with gradlint.trace() as report:
        for factors in factors_by_step:
            model.zero_grad()
            torch.autograd.backward(model(), [torch.tensor(float(each)) for each in factors])
    return render(report, "html")


def row(page, name):
    return page.locator("#gradients .size", has=page.get_by_text(name, exact=True))


def heights(row):
    numbers = row.locator("path").get_attribute("d").strip("MZ").split()
    return [-int(each) for each in numbers[1 : len(numbers) // 2 : 2]]


@pytest.mark.parametrize("width", [390, 1280])
def test_growth_and_nan_stand_out_of_their_siblings(show, width):
    steps = [(1, size, 1, 1, math.nan if size > 1e9 else 1) for size in (0.1, 1e3, 1e12, 2e25)]
    page = show(trained(steps))
    page.set_viewport_size({"width": width, "height": 800})
    labels = page.locator("#gradients .label > .mono:visible")
    assert labels.all_inner_texts() == ["ModuleList.4", "ModuleList.1", "ModuleList.*"]
    grown, bad = row(page, "ModuleList.1"), row(page, "ModuleList.4")
    assert "grew to 2e+25 at step 4\n0.1 → 2e+25" in grown.inner_text()
    assert sorted(set(heights(grown))) == heights(grown) and len(heights(grown)) == 4
    assert "NaN at step 3" in bad.inner_text()
    assert bad.locator("rect.bad").is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_bars_of_one_step_have_names(show):
    page = show(trained([(1e-3, 1, 1e3)]))
    assert "least 0.001: layer 0, step 1" in row(page, "ModuleList.*").inner_text()
    page.locator("#gradients summary .mono").first.click()
    bars = [row(page, f"ModuleList.{n}").locator("i").bounding_box()["width"] for n in range(3)]
    assert bars[1] - bars[0] == pytest.approx(bars[2] - bars[1], abs=4)
    assert bars[2] > 4 * bars[0]


def test_many_ill_layers_fold_under_their_symptom(show):
    page = show(trained([[1] * 20, [0] * 20]))
    assert page.locator("#gradients div.ill:visible").count() == 8
    assert page.locator("#gradients summary").inner_text() == "12 more: zero"


@pytest.mark.parametrize(
    ("sizes", "is_scaled", "text", "passed"),
    [
        ([1, 900, 1e-5], False, None, []),
        ([0, 1], False, None, ["zero at times"]),
        ([1, math.inf, 1], True, None, ["the loss scale overflowed at times"]),
        ([1, math.inf, 1], False, "✕ Inf at step 2", ["largest 1, at step 1"]),
        ([1, math.inf, math.nan], True, "! NaN or Inf under the loss scaler from step 2", []),
        ([1, 1, 0, 0], False, "! zero from step 3", []),
        ([0, 0], False, "! always zero", []),
        ([1, 1e5, 1], False, "! grew to 1e+05 at step 2", []),
        ([1, 1e-7], False, "! shrank by step 2", []),
        ([], False, "no .grad", []),
    ],
)
def test_symptoms(sizes, is_scaled, text, passed):
    history = SizeHistory()
    for step, size in enumerate(sizes, 1):
        history.add(step, size, is_scaled=is_scaled)
    symptom = symptom_of(history)
    assert (symptom and symptom.text, list(remarks(history))) == (text, passed)
