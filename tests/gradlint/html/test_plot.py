"""The plot of a wrong gradient, in a real browser."""

import pytest
import torch

import gradlint
from gradlint.output import render
from gradlint.output.html.scales import Linear, SignedLog

CHANNELS = torch.linspace(0.5, 2, 16).view(16, 1)
ALL_BUT_ONE = torch.full((640,), 2.0).index_fill(0, torch.tensor(5), 1.5).view(8, 16, 5)


def page_for(ratio):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * x.cos() * (ratio(x) if callable(ratio) else ratio)

    torch.manual_seed(0)
    with gradlint.trace() as report:
        Sine.apply(torch.randn(8, 16, 5, requires_grad=True)).sum().backward()
    return render(report, "html")


def heights(page, selector):
    return page.eval_on_selector_all(selector, "all => all.map(c => c.cy.baseVal.value)")


@pytest.mark.parametrize(
    ("ratio", "caption"),
    [
        (1e-4, "Constant factor: the ratio is 0.0001 throughout."),
        (-1, "Wrong sign: the ratio is -1 throughout."),
        (0, "Dropped: backward claims exactly zero"),
        (CHANNELS, "One factor for each index along axis 1 of [8, 16, 5], from 0.5 to 2."),
        (ALL_BUT_ONE, "The ratio is 2 in these elements, but no one factor fits"),
        (lambda x: x > 0, "Some elements only"),
        (torch.sigmoid, "No pattern found"),
    ],
)
def test_the_caption_names_the_pattern(show, ratio, caption):
    page = show(page_for(ratio))
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.inner_text(".plot .pattern").startswith(caption)
    assert page.locator(".plot .sample").count() > 60 < page.locator(".plot .ratio").count()
    is_explained = "norm of the error" in page.inner_text(".plot figcaption")
    assert is_explained == ("off by" in page.inner_text(".finding h3"))
    box = page.locator(".plot").bounding_box()
    assert box["x"] + box["width"] <= 390


def test_a_tiny_factor_does_not_look_like_a_dropped_gradient(show):
    for ratio, is_dropped in ((1e-4, False), (0, True)):
        page = show(page_for(ratio))
        claims, ratios = heights(page, ".sample"), heights(page, ".ratio")
        assert max(claims) == min(claims) if is_dropped else max(claims) - min(claims) > 100
        labels = page.locator(".plot svg").nth(1).locator("text[text-anchor=end]")
        zero = float(labels.get_by_text("0", exact=True).get_attribute("y")) - 4
        assert abs(ratios[0] - zero) < 1 if is_dropped else zero - max(ratios) > 20


def test_a_factor_for_each_channel_is_drawn_by_channel(show):
    page = show(page_for(CHANNELS))
    points = page.eval_on_selector_all(
        ".ratio", "all => all.map(c => [c.cx.baseVal.value, Math.round(c.cy.baseVal.value)])"
    )
    assert len(dict(points)) == 16
    assert [y for _, y in sorted(dict(points).items())] == sorted(dict(points).values())[::-1]
    assert "index along axis 1" in page.locator(".plot svg").nth(1).text_content()


@pytest.mark.parametrize("scale", [Linear, SignedLog])
@pytest.mark.parametrize("values", [[1, 1], [1, 1.0001], [1, 5e-324], [1, -1.7e308, 1.7e308]])
def test_a_scale_holds_any_values_and_names_few(scale, values):
    axis = scale(values)
    assert all(0 < axis.share(value) < 1 for value in values)
    assert 0 < len(set(axis.ticks().values())) == len(axis.ticks()) <= 8
