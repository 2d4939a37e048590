"""Reports at the limits of what the page can draw."""

import math
import re

import pytest

from gradlint.core.findings import Finding, Severity
from gradlint.merging import merge
from gradlint.output import render
from gradlint.output.html.folding import folded_tree
from gradlint.output.html.steps import MAX_STEPS, steps_of
from gradlint.report import Report
from gradlint.results.graph import ELSEWHERE, MAX_PLACES, GraphSummary, combined
from gradlint.results.process import Results
from gradlint.results.status import NodeGroup, Status


def chain(places, failing=()):
    graph = GraphSummary()
    for number, place in enumerate(places):
        graph.count(place, "failed" if number in failing else "verified", 1)
        graph.connect(graph.number(places[max(number - 1, 0)]), graph.number(place))
    return graph


def test_a_layer_that_fails_stands_alone_in_the_tree_and_is_named_in_the_graph():
    graph = chain([(f"Net.layer{n}", "mul", "net.py", 3) for n in reversed(range(6))], failing={3})
    layers = folded_tree(graph, {}).children["Net"].children.values()
    assert [(each.name, each.copies) for each in layers] == [("layer[0-1, 3-5]", 5), ("layer2", 1)]
    (step,) = steps_of(graph, {})
    assert step.verdicts == {"verified": 5, "failed": 1}
    assert ">in layer2</bdi></a>" in render(Report(graphs=(graph,)), "html")


@pytest.mark.parametrize("failing", [{2500}, range(0, 3000, 2)])
def test_a_graph_that_does_not_fold_is_shortened_and_loses_no_node(failing):
    steps = steps_of(chain([("", "mul", "net.py", line) for line in range(3000)], failing), {})
    assert len(steps) <= MAX_STEPS + 2
    assert sum(step.verdicts.total() for step in steps) == 3000
    assert sum(step.verdicts["failed"] for step in steps) == len(failing)


def test_in_a_long_graph_each_module_is_a_row_but_a_failure_keeps_its_own():
    places = [(f"Net.{name}", "mul", "net.py", line) for name in "abc" for line in range(300)]
    steps = steps_of(chain(places, failing={450}), {})
    assert [(step.module[-1], step.op) for step in steps] == [
        ("a", "300 ops"),
        ("b", "150 ops"),
        ("b", "mul"),
        ("b", "149 ops"),
        ("c", "300 ops"),
    ]


def test_the_graph_is_bounded_and_its_counts_add_up_over_processes():
    graph = chain([("", "mul", "net.py", line) for line in range(MAX_PLACES + 50)])
    total = combined([graph, graph])
    assert len(total.places) == MAX_PLACES + 1
    assert total.verdicts[total.places[ELSEWHERE], "verified"] == 100
    assert sum(total.verdicts.values()) == 2 * (MAX_PLACES + 50)


def test_modules_nested_very_deeply():
    graph = chain([(".".join(["inner"] * 2000), "mul", "net.py", 1)])
    assert "Backward graph" in render(Report(graphs=(graph,)), "html")


@pytest.mark.parametrize(
    "samples",
    [[[0, 0]], [[1.7e308, -1.7e308]], [[5e-324, 0]], [[1, math.nan], [1, 2]], [[math.inf, 1]]],
)
def test_any_samples_are_plotted_inside_the_frame(samples):
    evidence = {"samples": samples, "step": 1}
    finding = Finding("GL501", "name", Severity.ERROR, "lone \ud800", "F", None, evidence=evidence)
    html = render(Report([finding]), "html")
    points = re.findall(r'cx="(.*?)" cy="(.*?)"', html)
    assert len(points) == sum(all(map(math.isfinite, pair)) for pair in samples)
    assert all(62 < float(x) < 282 and 8 < float(y) < 178 for x, y in points)
    assert ("No plot" in html) == (not points)


@pytest.mark.parametrize(
    ("status", "title"),
    [
        (Status.VERIFIED, "No problems found"),
        (Status.SKIPPED, "The trace is incomplete"),
        (Status.FAILED, "No findings to show"),
    ],
)
def test_the_headline_is_an_all_clear_only_if_that_is_so(status, title):
    results = Results(steps=1)
    results.count(("", "mul", "net.py", 1), NodeGroup(status), 1)
    assert f"<title>gradlint: {title}</title>" in render(merge([results]), "html")
