"""Built-in calls are checked in batches: few reads of the device, and no fault lost among them."""

import functools
import gc
import runpy
from pathlib import Path

import pytest
import torch

import gradlint
from gradlint.runtime.numerics.vectors import random_direction
from gradlint.runtime.tracer import collector

TRAFFIC = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "device_traffic.py"))


@pytest.mark.parametrize(
    ("model", "layers", "is_mixed"), [("transformer", 1, True), ("perceptron", 5, False)]
)
def test_the_device_is_seldom_read(model, layers, is_mixed):
    build = functools.partial(TRAFFIC[model], layers)
    summary, first, later = TRAFFIC["measure"](build, is_mixed=is_mixed)
    assert summary["verified"] == summary["nodes"] > 0
    assert 0 < first["reads"] <= first["calls"]
    assert 0 < later["reads"] <= 2


def test_every_way_to_read_is_counted():
    x = torch.ones(3)
    with TRAFFIC["counted"]() as counts:
        _ = float(x[0]), bool(x[0]), x.tolist(), x.equal(x), x[x > 0], x.nonzero()
    assert counts["reads"] == 6


@pytest.mark.parametrize("size", [12, 1 << 17])
@pytest.mark.parametrize("spoilt", [None, 0, 2, 4])
def test_one_stale_call_is_told_from_its_healthy_batch(size, spoilt):
    with gradlint.trace() as report:
        xs = [torch.randn(size, requires_grad=True) for _ in range(5)]
        ys = [x.sin() for x in xs]
        if spoilt is not None:
            xs[spoilt].data.mul_(1.1)
        torch.autograd.backward(ys, [torch.randn(size) for _ in ys])
    failed = spoilt is not None
    assert (report.summary["verified"], report.summary["failed"]) == (5 - failed, failed)


@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
@pytest.mark.parametrize("size", [12, 1 << 17])
@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_wrong_formula_passes_no_batched_proof(size, factor):
    def sinh(x):
        right = (x.exp() - (-x).exp()) / 2
        return factor * right + (1 - factor) * right.detach()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sinh", sinh, "AutogradCPU")
        with gradlint.trace() as report:
            ys = [torch.randn(size, requires_grad=True).sinh() for _ in range(3)]
            torch.autograd.backward(ys, [torch.randn(size) for _ in ys])
    assert report.summary["verified" if factor == 1 else "failed"] == report.summary["nodes"] > 0


@pytest.mark.parametrize("mask", [-torch.inf, -1e9, torch.nan])
def test_a_direction_moves_every_element_but_a_mask(mask):
    point = torch.randn(700, 800).T
    point[3, 5] = mask
    direction = random_direction(point, seed=1, floor=0.25)
    assert direction.stride() == point.stride()
    assert (direction == 0).nonzero().tolist() == [[3, 5]]
    ratios = (direction.abs() / (point.abs() + 0.25))[direction != 0]
    assert 0.499 < ratios.min() < ratios.max() < 1.501


@pytest.mark.parametrize("is_large", [False, True])
def test_the_collector_gets_its_settings_back(is_large, monkeypatch):
    monkeypatch.setattr(collector, "_LARGE_GRAPH", 1 if is_large else 100)
    before, during = gc.get_threshold(), []

    def hook(gradient):
        during.append(gc.get_threshold())
        raise KeyError

    with gradlint.trace(), pytest.raises(KeyError):
        y = torch.randn(3, requires_grad=True).sin()
        y.register_hook(hook)
        y.sum().backward()
    assert gc.get_threshold() == before
    assert (during != [before]) == (is_large and before[2] > 0)


def test_a_vanished_gradient_needs_no_full_check():
    xs = [torch.randn(64, requires_grad=True) for _ in range(20)]
    with gradlint.trace() as report:
        ys = [x.tanh() for x in xs]
        with TRAFFIC["counted"]() as counts:
            torch.autograd.backward(ys, [1e-44 * torch.randn(64) for _ in ys])
    assert report.summary["verified"] == 20
    assert counts["reads"] < 60
