"""From a finding to its layers and back, in a real browser."""

import pytest
import torch
from torch import nn

import gradlint
from gradlint.core.extent import Extent, ParameterPlace
from gradlint.core.findings import Finding, Location, Severity
from gradlint.output import render
from gradlint.report import Report
from gradlint.results.graph import GraphSummary

WIDTHS = (390, 683, 1280)
IS_ON_TOP = """element => {
    const box = element.getBoundingClientRect();
    return element.contains(document.elementFromPoint(box.left + box.width / 2, box.top + 4));
}"""


class Doubled(torch.autograd.Function):
    """Right only for a factor of 2."""

    @staticmethod
    def forward(ctx, x, factor):
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.gain = nn.Linear(3, 3), nn.Parameter(torch.ones(3))
        self.factor, self.is_cut = 2.0, False

    def forward(self, x):
        gain = self.gain.detach() if self.is_cut else self.gain
        return x + Doubled.apply(self.mix(x) * gain, self.factor).tanh()


@pytest.fixture(scope="module")
def report():
    """Layers 2 and 10 have a wrong gradient, 7 a cut parameter, and 4 one that is not updated."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(12)))
    model[2].factor = model[10].factor = 3.0
    model[7].is_cut = True
    with gradlint.trace() as report:
        held = [each for each in model.parameters() if each is not model[4].mix.bias]
        optimiser = torch.optim.SGD(held, lr=0.01)
        for _ in range(3):
            optimiser.zero_grad()
            model(torch.randn(2, 3)).square().mean().backward()
            optimiser.step()
    return report


def follow(page, link):
    """The target, which must be marked and in plain view, as must the navigation."""
    link.click()
    target = page.locator(":target")
    assert target.evaluate(IS_ON_TOP) and page.locator("nav").evaluate(IS_ON_TOP)
    assert target.evaluate("each => getComputedStyle(each).outlineStyle") == "solid"
    return target


def texts(scope, selector):
    return scope.locator(selector).all_text_contents()


@pytest.mark.parametrize("width", WIDTHS)
def test_findings_tree_and_graph_lead_to_each_other(show, report, width):
    page = show(render(report, "html"))
    page.set_viewport_size({"width": width, "height": 600})
    finding = page.locator(".finding", has_text="GL501")
    assert texts(finding, ".occurrence .mono") == ["Sequential.2", "Sequential.10"]
    leaf = follow(page, finding.get_by_role("link", name="Sequential.10"))
    assert texts(leaf, ".op, .code") == ["Doubled", "GL501"]
    step = follow(page, leaf.get_by_role("link", name="graph"))
    assert texts(step, ".name, .code") == ["Doubled", "GL501"]
    assert texts(step, ".module") == ["in Sequential.10 and 1 more"]
    leaf = follow(page, step.locator(".module"))
    assert "1 failed" in leaf.inner_text()
    assert "GL501" in follow(page, leaf.locator(".code")).inner_text()
    step = follow(page, finding.get_by_role("link", name="in the graph").first)
    assert "2 failed" in step.inner_text()
    assert "incorrect-gradient" in follow(page, step.locator(".code")).inner_text()


def test_a_link_opens_the_modules_around_its_target(show):
    deep = "Net.a.b.c.d.e.f"
    graph = GraphSummary()
    graph.count((deep, "mul", "net.py", 1), "verified", 1)
    page = show(render(Report(graphs=(graph,)), "html"))
    assert not page.locator(".leaf").is_visible()
    assert texts(follow(page, page.locator(".step .module")), ".op") == ["mul"]


def test_a_parameter_at_fault_has_a_row_and_its_layer_stands_alone(show, report):
    page = show(render(report, "html"))
    layers = page.locator(".tree > details > .inside > details > summary")
    names, marks = texts(layers, "b"), texts(layers, ".badge")
    assert dict(zip(names, marks, strict=True)) == {
        "[0-1, 3, 5-6, 8-9, 11]": "✓",
        "2": "✕",
        "4": "!",
        "7": "!",
        "10": "✕",
    }
    for code, path in (("GL518", "Sequential.7.gain"), ("GL604", "Sequential.4.mix.bias")):
        finding = page.locator(".finding", has_text=code)
        row = follow(page, finding.get_by_role("link", name=path))
        assert texts(row, ".parameter, .code") == [path.rpartition(".")[2], code]
        assert code in follow(page, row.locator(".code")).inner_text()


def test_the_layers_of_a_finding_are_in_the_json_and_the_terminal(report):
    (finding,) = [each for each in report.to_dict()["findings"] if each["code"] == "GL501"]
    assert finding["evidence"]["modules"] == ["Sequential.2", "Sequential.10"]
    assert finding["evidence"]["module"] in finding["evidence"]["modules"]
    assert "where: modules Sequential.2, Sequential.10; step 1" in render(report, "full")


def test_parameters_of_one_name_are_told_apart_by_their_models(show):
    class Critic(nn.Sequential):
        pass

    actor, critic = nn.Sequential(nn.Linear(2, 2)), Critic(nn.Linear(2, 2))
    with gradlint.trace() as report:
        x = torch.ones(2)
        (actor(x) * critic(x).detach()).sum().backward()
    page = show(render(report, "html"))
    assert texts(page, ".occurrence") == ["Critic.0.bias", "Critic.0.weight"]


def test_more_parameters_than_the_json_names_all_have_rows(show):
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(60)))
    with gradlint.trace() as report:
        (model(torch.ones(1)).detach() * torch.ones(1, requires_grad=True)).sum().backward()
    page = show(render(report, "html"))
    assert len(report.findings[0].evidence["parameters"]) == 100
    assert texts(page, ".occurrence a") == ["Sequential.[0-59].bias", "Sequential.[0-59].weight"]


def test_a_parameter_known_by_name_alone_finds_its_layer(show):
    graph = GraphSummary()
    graph.count(("Wrapper.module.head", "linear", "net.py", 1), "verified", 1)
    names = frozenset(ParameterPlace("", name) for name in ("head.bias", "other.scale"))
    extent = Extent(parameters=names)
    finding = Finding("GL610", "drift", Severity.WARNING, "", "", None, extent=extent)
    page = show(render(Report([finding], graphs=(graph,)), "html"))
    assert texts(page, ".occurrence") == ["Wrapper.module.head.bias", "other.scale"]


def test_a_failure_without_a_finding_says_why(show):
    with gradlint.trace(ignore=["GL501"]) as report:
        Doubled.apply(torch.ones(2, requires_grad=True), 3.0).sum().backward()
    page = show(render(report, "html"))
    assert texts(page, ".leaf.failed .code, .step.failed .code") == ["silenced"] * 2


def test_a_failed_second_derivative_has_its_code(show):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.exp()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * (x.exp() + x - x.detach())

    x = torch.linspace(-1, 1, 3, requires_grad=True)
    with gradlint.trace() as report:
        (slope,) = torch.autograd.grad(Exp.apply(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    page = show(render(report, "html"))
    (finding,) = report.findings
    assert texts(page.locator(".step.failed", has_text="second"), ".code") == [finding.code]


@pytest.mark.parametrize("width", WIDTHS)
def test_long_names_deep_trees_and_long_lines_fit(show, tmp_path, width):
    file = tmp_path / "modeling_of_a_mixture_of_experts_with_rotary_embeddings.py"
    file.write_text("\n" * 9998 + f"value = {' + '.join(['a_long_name'] * 30)}\nrest = 1\n")
    path = ".".join(["VisionLanguageModelForConditionalGeneration", *["cross_attention"] * 45])
    place = (path, "torch.nn.functional.scaled_dot_product_attention", str(file), 9999)
    graph = GraphSummary()
    for status in ("failed", "inconclusive", "skipped", "verified"):
        graph.count(place, status, 12_345)
    extent = Extent(frozenset([place]), frozenset([ParameterPlace(path, "relative_position_bias")]))
    location = Location(str(file), 9999, 300, 9999, 320)
    finding = Finding("GL501", "name", Severity.ERROR, path, path, location, extent=extent)
    page = show(render(Report([finding], graphs=(graph,)), "html"))
    page.set_viewport_size({"width": width, "height": 700})

    def boxes(selector):
        return [each.bounding_box() for each in page.locator(selector).all()]

    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert min(box["width"] for box in boxes(".tree .grow")) > 100
    assert texts(page, ".number")[-2:] == ["9999", "10000"]
    assert all(box["height"] < 25 for box in boxes(".line:not(.at) .number"))
    (where,), (number,) = boxes(".where"), boxes(".where i")
    assert number["x"] + number["width"] <= where["x"] + where["width"] + 0.5 <= width
    assert all(box["x"] + box["width"] <= width for box in boxes("mark, .code, .number"))
    assert boxes(".graph svg")[0]["height"] == boxes(".steps")[0]["height"]


def test_a_phone_shows_the_worst_count_of_a_graph_row_whole(show, report):
    page = show(render(report, "html"))
    page.set_viewport_size({"width": 390, "height": 700})
    counts = page.locator(".step.failed .split")
    assert counts.inner_text().strip() == "2 failed"
    assert counts.evaluate("each => each.scrollWidth <= each.clientWidth")
