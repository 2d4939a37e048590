"""A run whose gradients explode: when it began, where, and how the page shows it."""

import math
import random
import runpy
from pathlib import Path

import pytest

import gradlint
from gradlint.core.extent import Extent, ParameterPlace
from gradlint.core.findings import Finding, Severity
from gradlint.output import render
from gradlint.report import Report
from gradlint.results.graph import GraphSummary
from gradlint.results.growth import explosion_in

NAN = math.nan
LONG_NAME = "Net.vision_tower.encoder.stages.cross_attention.output_projection"


def noise(steps, level=1.0, seed=0):
    generator = random.Random(seed)
    return [level * generator.lognormvariate(0, 0.25) for _ in range(steps)]


def graph_of(layers):
    graph = GraphSummary()
    for line, (layer, sizes) in enumerate(layers.items()):
        graph.count((layer, "linear", "a_model_with_a_rather_long_name.py", line), "verified", 1)
        for step, size in enumerate(sizes, 1):
            graph.history_of(layer).add(step, size)
    return graph


def explosion_of(*layers):
    return explosion_in(graph_of(dict(zip("abc", layers, strict=False))).sizes)


def finding(code, severity, layer, step):
    extent = Extent(parameters=frozenset([ParameterPlace(layer, "weight")]))
    evidence = {"step": step}
    return Finding(code, "name", severity, "`w`", "w", None, evidence=evidence, extent=extent)


@pytest.mark.parametrize("calm", [1, 5, 40, 700, 20_000])
@pytest.mark.parametrize("after", [[], [NAN] * 3000, noise(3000, seed=1)], ids=len)
def test_the_step_is_exact_however_long_the_run(calm, after):
    explosion = explosion_of([*noise(calm), 30, 1e3, 1e9, 1e30, *after])
    assert explosion.first.began.when() == f"at step {calm + 1:,}"
    assert explosion.highest.peak[:2] == (calm + 4, 1e30)
    ends_in_nan = bool(after) and math.isnan(after[0])
    assert (explosion.first_bad and explosion.first_bad.step) == (calm + 5 if ends_in_nan else None)


@pytest.mark.parametrize("rate", [2, 1.2, 1.02])
def test_slow_growth_is_dated_before_it_is_twentyfold(rate):
    steps = round(math.log(1e8, rate))
    growth = [size * rate**n for n, size in enumerate(noise(steps, seed=1), 1)]
    assert 500 < explosion_of(noise(500) + growth).first.began.step <= 500 + math.log(20, rate)


def test_the_first_layer_is_the_earliest_and_then_the_steepest():
    late, mild, steep = [1, 1, 1, 1e20], [1, 1, 10, 1e6], [0.01, 0.01, 1, 1e6]
    explosion = explosion_of(late, mild, steep)
    assert [growth.layer for growth in explosion.growths] == ["c", "b", "a"]
    assert explosion.highest.layer == "a"


@pytest.mark.parametrize(
    "layers",
    [
        pytest.param([noise(5000)], id="noise"),
        pytest.param([[*noise(50), 900, *noise(50)]], id="a spike"),
        pytest.param([[*noise(50), NAN]], id="a sudden NaN"),
        pytest.param([[*noise(50), 900, *noise(50), NAN]], id="a NaN long after a spike"),
        pytest.param([[0, 1e-9, 1e-6, 1e-3, 1, NAN], noise(6)], id="a layer that starts at zero"),
        pytest.param([[0.5**n for n in range(60)]], id="convergence"),
        pytest.param([[NAN], [0], []], id="nothing finite"),
    ],
)
def test_what_is_no_explosion(layers):
    assert explosion_of(*layers) is None


def test_less_growth_is_enough_if_it_ends_in_nan():
    assert explosion_of([*noise(50), 20, 900]) is None
    assert explosion_of([*noise(50), 20, 900, NAN, 1]).first_bad.step == 53


@pytest.fixture(scope="module")
def html():
    """A page with every kind of row. The growth covers 32 decades."""
    layers = {
        LONG_NAME: [*noise(300, 1e-2), 1, 1e3, 1e12, 1e25, *[NAN] * 96],
        "Net.head": [*noise(302, 1e-2), 1e15, 1e30, *[NAN] * 96],
        "Net.dead": [1e-2, *[0] * 399],
        **{f"Net.blocks.{n}": noise(400, 1e-2, seed=n) for n in range(3)},
    }
    layers["Net.blocks.1"][6], layers["Net.blocks.2"][49] = 1e-5, 0.5
    graph = graph_of(layers)
    graph.sizes["Net.head"].tied_to = frozenset([LONG_NAME])
    for status in ("failed", "surrogate", "inconclusive", "skipped"):
        graph.count((f"Net.{status}", "mul", "net.py", 9), status, 1)
    findings = [
        finding("GL609", Severity.ERROR, "Net.head", 305),
        finding("GL604", Severity.WARNING, "Net.blocks.2", 3),
        finding("GL519", Severity.NOTE, "Net.dead", 3),
    ]
    return render(Report(findings, graphs=(graph,)), "html")


@pytest.fixture(scope="module")
def demo_html():
    """A page with source, plots and tiles."""
    with gradlint.trace() as report:
        runpy.run_path(str(Path(__file__).parents[3] / "fixtures/demo/train.py"), None, "__main__")
    return render(report, "html")


def test_the_page_opens_with_the_step_the_layer_and_the_peak(show, html):
    page = show(html)
    assert page.title() == "gradlint: The gradients exploded; 1 error, 1 warning, 1 note"
    card = page.locator("#explosion")
    assert card.bounding_box()["y"] < 250
    assert card.locator("h3").inner_text() == "The gradients began to explode at step 301"
    first, peak, then, extent, advice = card.locator("dd").all_inner_texts()
    assert first.startswith(f"{LONG_NAME}, from about 0.0") and first.endswith(" to 1")
    assert (peak, then) == ("1e+30 at step 304, in Net.head", "NaN at step 305")
    assert extent == "2 of 6 layers" and "learning rate" in advice


def test_an_explosion_without_a_finding_is_not_green(show):
    graph = graph_of({"Net": [1, 1, 1e3, 1e9, 1]})
    page = show(render(Report(graphs=(graph,)), "html"))
    assert page.inner_text("h1") == "!\nThe gradients exploded; no findings"
    assert "they fell back" in page.inner_text("#explosion")
    colours = page.eval_on_selector_all(
        ".badge.verified", "all => all.map(each => getComputedStyle(each).backgroundColor)"
    )
    channels = [[int(each) for each in colour[4:-1].split(",")] for colour in colours]
    assert channels and all(green <= blue for _, green, blue in channels)


def test_nan_is_painted_after_the_growth_and_each_decade_has_room(show, html):
    page = show(html)
    charts = page.locator(".tall svg").all()
    assert len(charts) == 3
    for chart in charts:
        line = chart.locator("path").last.evaluate("p => p.getBBox().x + p.getBBox().width")
        assert line <= float(chart.locator(".bad").first.get_attribute("x"))
        assert chart.bounding_box()["height"] > 4 * 32
    assert page.locator("#explosion span.chart small").all_inner_texts() == ["step 286", "step 307"]
    assert "from 1e-6 to 1e0, but for the tall ones" in page.inner_text("#gradients .lead")


def test_findings_and_charts_lead_to_each_other(show, html):
    page = show(html)
    late, early = (page.locator(".finding", has_text=code) for code in ("GL609", "GL604"))
    assert [each.locator("[href='#explosion']").count() for each in (late, early)] == [1, 0]
    late.locator("dt:text('charts') + dd a").click()
    assert page.inner_text(":target .label") == f"Net.head\nGL609\ntied to {LONG_NAME}"
    page.click(":target .code")
    assert "GL609" in page.inner_text(".finding:target")


def test_a_folded_row_has_the_extremes_of_all_steps_and_its_layers(show, html):
    page = show(html)
    fold = page.locator("summary.size")
    extremes = ["least 1e-05: layer 1, step 7", "most 0.5: layer 2, step 50"]
    assert fold.locator(".range small").all_inner_texts() == extremes
    assert fold.locator(".code").all_inner_texts() == ["GL604"]
    for number in range(3):
        fold.locator(".layers a").nth(number).click()
        assert page.inner_text(":target .label .mono") == f"Net.blocks.{number}"


def test_a_finding_is_not_put_on_a_layer_that_may_be_another_models(show):
    graph = graph_of({"Net.0": [1], "Net (2).0": [1], "Net.1": [1]})
    findings = [finding("GL604", Severity.WARNING, f"Net.{n}", 1) for n in range(2)]
    page = show(render(Report(findings, graphs=(graph,)), "html"))
    assert page.locator(".size:has(.code) .mono").all_inner_texts() == ["Net.1"]


CONTRASTS = """(() => {
    document.querySelectorAll("details").forEach(each => each.open = true);
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminanceAfter = colours => {
        for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(each => each / 255)
            .map(each => each <= 0.04045 ? each / 12.92 : ((each + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const around = element => element ? [...around(element.parentElement), element] : [];
    const hasText = each => [...each.childNodes].some(n => n.nodeType == 3 && n.data.trim());
    return [...document.querySelectorAll("body *")].filter(hasText).map(element => {
        const styles = around(element).map(each => getComputedStyle(each)), own = styles.at(-1);
        const back = luminanceAfter(styles.map(each => each.backgroundColor));
        canvas.globalAlpha = styles.reduce((product, each) => product * each.opacity, 1);
        const ink = luminanceAfter([element instanceof SVGElement ? own.fill : own.color]);
        canvas.globalAlpha = 1;
        return [Math.max(ink / back, back / ink), element.outerHTML.slice(0, 80)];
    });
})()"""
VISIBLE_ENDS = """[...document.querySelectorAll(".step bdi")].map(name => {
    const [text, cell] = [name, name.parentElement].map(each => each.getBoundingClientRect());
    return [name.textContent, text.left >= cell.left - 1, text.right <= cell.right + 1];
})"""


def test_all_text_has_a_contrast_of_4_5(viewer, html, demo_html):
    for page in (html, demo_html):
        viewer.open(page, 1280)
        for target in (".leaf.failed", ".step.failed", ".step.verified", ".size[id]"):
            viewer.evaluate(f"location.hash = document.querySelector('{target}').id")
            contrasts = viewer.evaluate(CONTRASTS)
            assert len(contrasts) > 100
            assert [each for each in contrasts if each[0] < 4.5] == []


def test_a_phone_shows_the_end_of_a_long_name(viewer, html):
    viewer.open(html, 390)
    assert viewer.evaluate("document.documentElement.scrollWidth <= innerWidth")
    names = viewer.evaluate(VISIBLE_ENDS)
    assert all(has_end for *_, has_end in names)
    cut = {name for name, has_start, _ in names if not has_start}
    assert cut == {LONG_NAME.removeprefix("Net."), "a_model_with_a_rather_long_name.py"}


def test_a_link_opens_the_fold_around_its_layer(viewer, html):
    viewer.open(html, 390)
    is_open = "document.querySelector('.sizes details').open"
    assert not viewer.evaluate(is_open)
    viewer.evaluate("document.querySelector('summary .layers a').click()")
    assert viewer.evaluate(f"new Promise(done => requestAnimationFrame(() => done({is_open})))")
