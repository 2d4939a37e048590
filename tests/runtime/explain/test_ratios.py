"""The sampled elements of a wrong gradient, and the pattern that their ratios show."""

import itertools
import random
from unittest import mock

import pytest
import torch

import gradlint
from gradlint.runtime.explain import elements, wording
from gradlint.runtime.explain.elements import Element
from gradlint.runtime.explain.ratios import ratios_of

SHAPE = (8, 16, 4, 4)


def weights(*shape):
    return 0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(1))


def spike(shape, at, value):
    return torch.ones(shape).flatten().index_fill(0, torch.tensor(at), value).view(shape)


@pytest.fixture
def failure(function, trace_call):
    """Of a sine whose gradient is multiplied by `ratio`, a value or a function of the input."""

    def trace(ratio, shape=SHAPE, forward=torch.sin):
        def backward(grad, x):
            return grad * x.cos() * (ratio(x) if callable(ratio) else ratio)

        torch.manual_seed(0)
        (finding,) = trace_call(function(forward, backward), torch.randn(shape)).failing()
        return finding

    return trace


@pytest.mark.parametrize(
    ("ratio", "whole", "pattern", "factor", "axes"),
    [
        (1e-4, "factor", "constant", 1e-4, []),
        (1.0001, "factor", "constant", 1.0001, []),
        (-1, "sign", "constant", -1, []),
        (0, "zero", "dropped", None, []),
        (weights(16, 1, 1), "formula", "axes", None, [1]),
        (2 + weights(16, 1, 1) / 50, "formula", "axes", None, [1]),
        (spike((16, 1, 1), 9, 0), "formula", "axes", None, [1]),
        (weights(8, 16, 4, 1), "formula", "axes", None, [0, 1, 2]),
        (spike(SHAPE, 777, 3), "formula", "some", 3, []),
        (lambda x: x > 0, "formula", "some", 0, []),
        (lambda x: x > 1.3, "formula", "some", 0, []),
        (weights(*SHAPE), "formula", "none", None, []),
        (torch.sigmoid, "formula", "none", None, []),
    ],
)
def test_the_pattern_is_named(failure, ratio, whole, pattern, factor, axes):
    finding = failure(ratio)
    ratios = finding.evidence["ratios"]
    assert (finding.evidence["pattern"], ratios["pattern"]) == (whole, pattern)
    assert (ratios["factor"], ratios["axes"]) == (factor and pytest.approx(factor, rel=1e-5), axes)
    assert len(finding.evidence["samples"]) == len(ratios["values"]) >= 60
    assert ("times the true" in finding.message) == (whole == "factor")
    assert ("% in norm" in finding.message) == (whole == "formula")
    assert ("changes only along ax" in finding.help) == bool(axes)


@pytest.mark.parametrize(
    "forward",
    [torch.sin, lambda x: x.sin().sum(), lambda x: x.float().sin().to(x.dtype)],
    ids=["plain", "loss", "float32 only"],
)
def test_an_axis_with_more_indices_than_samples_is_found(failure, forward):
    weight = weights(900)
    ratios = failure(weight, (6, 900), forward).evidence["ratios"]
    assert ratios["axes"] == [1]
    pairs = [pair for pair in zip(ratios["indices"], ratios["values"], strict=True) if pair[1]]
    assert len(pairs) > 50
    assert all(value == pytest.approx(weight[index].item(), rel=0.02) for index, value in pairs)


def test_a_gradient_that_is_mostly_zero_is_sampled_where_it_is_not(function, trace_call):
    rows = function(
        lambda x: x[:2].clone(), lambda g, x: torch.cat([2 * g, torch.zeros_like(x[2:])])
    )
    (finding,) = trace_call(rows, torch.randn(500, 30)).failing()
    assert len(finding.evidence["samples"]) >= 20


def test_random_masks_are_not_taken_for_an_axis():
    generator = random.Random(0)
    for shape, share in itertools.product([(2, 3), (3, 4), (2, 2, 5)], [0.1, 0.5, 0.9]):
        for _ in range(40):
            indices = itertools.product(*map(range, shape))
            found = [Element(i, float(generator.random() < share), 1.0, 1e-6) for i in indices]
            assert ratios_of(found, shape).pattern != "axes"


@pytest.mark.parametrize(("count", "noise"), [(1, 1e-6), (2, 1e-6), (50, 0.3)])
def test_few_or_noisy_elements_show_no_pattern(count, noise):
    found = [Element((n,), 2.0, 1.0, noise) for n in range(count)]
    assert ratios_of(found, (count,)).pattern == "unclear"


def test_samples_are_repeatable_and_draw_nothing_from_the_programs_generators(failure):
    state = random.getstate()
    first, after = failure(torch.sigmoid), torch.rand(1)
    assert random.getstate() == state
    assert failure(torch.sigmoid).evidence["samples"] == first.evidence["samples"]
    torch.manual_seed(0)
    torch.randn_like(torch.randn(SHAPE))
    assert torch.rand(1) == after


def test_a_slow_function_gets_few_samples(failure, monkeypatch):
    monkeypatch.setattr(elements, "_SECONDS", 0.0)
    evidence = failure(weights(16, 1, 1)).evidence
    assert len(evidence["samples"]) == 9
    assert evidence["ratios"]["pattern"] == "none"


def test_a_failure_that_repeats_is_sampled_once(function):
    sine = function(torch.sin, lambda g, x: g * x.sin())
    x = torch.randn(SHAPE, requires_grad=True)
    spy = mock.patch.object(wording, "elements_of", wraps=elements.elements_of)
    with spy as sampling, gradlint.trace() as report:
        for _ in range(2):
            sine(x).sum().backward()
    assert [call.kwargs["many"] for call in sampling.call_args_list] == [True, False]
    assert len(report.failing()[0].evidence["samples"]) > 80
