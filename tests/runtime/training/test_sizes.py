"""Each layer's gradient size over the steps."""

import math
from unittest import mock

import pytest
import torch
from torch import nn

import gradlint
from gradlint.results.graph import MAX_LAYERS, GraphSummary, combined
from gradlint.results.growth import explosion_in
from gradlint.results.sizes import MAX_SPANS, SizeHistory, SizeMark
from gradlint.runtime.training.norms import Norms


def sizes(report, layer):
    return {span.last: span.high for span in report.graphs[0].sizes[layer].spans}


def rms(module):
    return torch.cat([p.grad.flatten() for p in module.parameters()]).square().mean().sqrt().item()


def unit(model, factor=1.0):
    """A loss that gives each parameter of a linear layer the gradient `factor`."""
    return model(torch.ones(model.in_features)).sum() * factor


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float32, 1e-30),
        (torch.float32, 3e38),
        (torch.float32, 0),
        (torch.float16, 6e4),
        (torch.bfloat16, 2e25),
        (torch.float64, 1e200),
        (torch.float64, 1e-200),
        (torch.float64, math.inf),
        (torch.complex64, 2e25),
    ],
)
def test_sizes_neither_underflow_nor_overflow(device, dtype, size):
    leaf = torch.ones(4, dtype=dtype, device=device, requires_grad=True)
    with gradlint.trace() as report:
        leaf.clone().backward(torch.full_like(leaf, size))
    (history,) = report.graphs[0].sizes.values()
    assert history.end.size == pytest.approx(size, 4e-3, 0)


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("has_optimiser", [False, True])
def test_growth_shows_though_it_is_clipped(watch, has_optimiser):
    model, factors = nn.Linear(2, 2), [0.1, 1, 1e4, 1e10, 1e20, 2e25]
    with gradlint.trace(watch=watch) as report:
        optimiser = torch.optim.SGD(model.parameters(), 0.1) if has_optimiser else None
        for factor in factors:
            model.zero_grad()
            unit(model, factor).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if optimiser:
                optimiser.step()
    assert sizes(report, "Linear") == pytest.approx(dict(enumerate(factors, 1)))


@pytest.mark.parametrize("watch", [False, True])
def test_accumulation_adds_up_and_a_loss_scale_is_taken_out(watch):
    model, scaler = nn.Linear(2, 2), torch.amp.GradScaler("cpu", growth_interval=2)
    with gradlint.trace(watch=watch) as report:
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for update in range(6):
            for _ in range(2):
                scaler.scale(unit(model, 1e37 if update == 4 else 1)).backward()
            scaler.step(optimiser)
            scaler.update()
            optimiser.zero_grad()
    history = report.graphs[0].sizes["Linear"]
    assert [span.high for span in history.spans] == pytest.approx([1, 2] * 4 + [0, 0, 1, 2])
    assert (history.spans[8].marks, history.first_bad) == (SizeMark.OVERFLOW, None)


@pytest.mark.parametrize("watch", [False, True])
def test_models_that_are_trained_in_turn_show_their_own_steps(watch):
    models = nn.Linear(2, 2), nn.Linear(2, 2)
    with gradlint.trace(watch=watch) as report:
        for turn in range(6):
            for model in models:
                model.zero_grad(set_to_none=False)
            unit(models[turn % 2], 1 + turn % 2).backward()
    assert sizes(report, "Linear") == pytest.approx({1: 1, 3: 1, 5: 1})
    assert sizes(report, "Linear (2)") == pytest.approx({2: 2, 4: 2, 6: 2})


@pytest.mark.parametrize("watch", [False, True])
def test_an_optimiser_that_steps_inside_backward(watch):
    model = nn.Linear(2, 2)
    with gradlint.trace(watch=watch) as report:
        for parameter in model.parameters():
            own = torch.optim.SGD([parameter], 0.1)
            parameter.register_post_accumulate_grad_hook(lambda _, o=own: o.step() or o.zero_grad())
        for step in range(1, 7):
            unit(model, step).backward()
    assert sizes(report, "Linear") == pytest.approx({step: step for step in range(1, 7)})


def test_a_sparse_gradient_and_an_absent_one():
    first, second = (nn.Embedding(5, 2, sparse=True) for _ in range(2))
    with gradlint.trace() as report:
        second(torch.tensor([2]))
        first(torch.tensor([1, 1])).sum().backward()
    assert sizes(report, "Embedding") == {}
    assert sizes(report, "Embedding (2)") == {1: pytest.approx(0.8**0.5)}


def test_a_watched_run_has_the_step_of_a_nan_between_samples_and_reads_once_a_step():
    model, reads = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), []
    tolist = torch.Tensor.tolist
    counting = mock.patch.object(torch.Tensor, "tolist", lambda t: reads.append(1) or tolist(t))
    never = mock.patch("gradlint.runtime.training.watching._SECONDS_BETWEEN_SAVES", math.inf)
    with counting, never, gradlint.trace(watch=True) as report:
        optimiser = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(1, 151):
            if step in (50, 150):
                assert step == 50 or len(reads) == 100
                reads.clear()
            optimiser.zero_grad()
            loss = model(torch.ones(2)).sum()
            (loss + model[0].bias.sum() * (math.nan if step == 150 else 0)).backward()
            optimiser.step()
    ill, well = report.graphs[0].sizes.values()
    assert (ill.first_bad.step, well.first_bad) == (150, None)
    assert well.end.size == pytest.approx(rms(model[1]))


def test_a_long_history_is_bounded_and_keeps_every_extreme():
    history = SizeHistory()
    for step in range(1, 10_001):
        history.add(step, {1234: 1e9, 4321: 0.0, 7777: math.nan, 8888: 1e-9}.get(step, 1.0))
        assert len(history.spans) <= MAX_SPANS
    assert (history.peak.step, history.first_bad.step, history.end.step) == (1234, 7777, 10_000)
    assert (max(s.high for s in history.spans), min(s.low for s in history.spans)) == (1e9, 1e-9)
    marked = [span for span in history.spans if span.marks]
    assert [span.marks for span in marked] == [SizeMark.ZERO, SizeMark.NOT_FINITE]
    assert marked[1].first <= 7777 <= marked[1].last


def test_a_tied_weight_counts_in_both_layers():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2), nn.Linear(2, 3))
    model[2].weight = model[0].weight
    with gradlint.trace() as report:
        model(torch.tensor([1])).square().sum().backward()
    histories = report.graphs[0].sizes
    for number, tied_to in enumerate([{"Sequential.2"}, set(), {"Sequential.0"}]):
        history = histories[f"Sequential.{number}"]
        assert (history.end.size, history.tied_to) == (pytest.approx(rms(model[number])), tied_to)


def watched(factors, clips=False):
    """Of two layers, only the second gets the gradient sizes that are given."""
    model = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
    model.forward = lambda factor: unit(model[0], 0.01) + unit(model[1], factor)
    with gradlint.trace(watch=True) as report:
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for factor in factors:
            optimiser.zero_grad()
            model(factor).backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 50.0)
            optimiser.step()
    return report


@pytest.mark.parametrize("clips", [False, True])
def test_a_watch_sees_an_explosion_between_two_regular_samples(clips):
    report = watched([1.0] * 132 + [10, 1e5, 1e15, math.inf, math.nan], clips)
    explosion = explosion_in(report.graphs[0].sizes)
    assert (explosion.first.began.step, explosion.first_bad.step) == (133, 136)
    assert explosion.highest.peak[:2] == (135, pytest.approx(1e15))
    (finding,) = report.findings
    assert finding.help.startswith(
        "the gradients began to grow by step 133, first in `ModuleList.1`"
    )
    assert "learning rate" in finding.help and "clip_grad_norm_" in finding.help


def test_a_steady_watch_samples_seldom_and_a_sudden_nan_is_not_called_growth():
    report = watched([1.0, 1.5] * 100 + [math.nan])
    assert report.graphs[0].sizes["ModuleList.1"].samples == 103 + 8 + 1
    (finding,) = report.findings
    assert finding.help.startswith("with the same seed, `gradlint trace --start-step 201")


def test_an_ill_layer_is_kept_beyond_the_limit_and_on_any_rank():
    first, second = GraphSummary(), GraphSummary()
    for number in range(MAX_LAYERS):
        first.history_of(str(number)).add(1, 1.0)
    assert first.history_of("well") is None
    first.history_of("ill", is_ill=True).add(1, math.nan)
    second.history_of("0").add(1, 2.0)
    second.history_of("1").add(1, math.inf)
    total = combined([first, second]).sizes
    assert (total["0"].end.size, total["1"].end.size, "ill" in total) == (1.0, math.inf, True)


@pytest.mark.parametrize("as_on_a_device", [False, True])
def test_a_large_gradient_is_widened_a_piece_at_a_time(as_on_a_device, monkeypatch):
    if as_on_a_device:
        monkeypatch.setattr("gradlint.runtime.training.norms._SMALL", math.inf)
    gradient = torch.full((3, 2**20 - 7), 2e25)
    with torch.profiler.profile(profile_memory=True) as profile:
        (norm,) = Norms([gradient], is_wide=True).read()
    assert norm == pytest.approx(2e25 * gradient.numel() ** 0.5)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < gradient.nbytes


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_gradients_on_the_cpu_are_measured_without_a_copy_of_each(dtype, is_wide):
    gradients = [torch.full((600, 500), 2.0**power, dtype=dtype).T for power in range(20)]
    with torch.profiler.profile(profile_memory=True) as profile:
        norms = Norms(gradients, is_wide=is_wide).read()
    assert norms == pytest.approx([2.0**power * 300_000**0.5 for power in range(20)], rel=1e-3)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated < sum(each.nbytes for each in gradients) / 4


@pytest.mark.parametrize("elements", [4, 640_000])
@pytest.mark.parametrize("value", [0.0, -1e-200, 1e200, -math.inf, math.nan])
def test_a_float64_gradient_keeps_its_size_at_the_extremes(value, elements):
    (norm,) = Norms([torch.full((elements,), value, dtype=torch.float64)], is_wide=True).read()
    assert norm == pytest.approx(abs(value) * elements**0.5, abs=0, rel=1e-9, nan_ok=True)
