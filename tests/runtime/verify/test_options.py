import pytest
import torch
from torch import nn

import gradlint


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def summary(steps=1, **options):
    model = nn.Sequential(nn.Tanh(), nn.Tanh(), nn.Sequential(nn.Sigmoid()))
    with gradlint.trace(**options) as report:
        for _ in range(steps):
            Double.apply(model(torch.randn(3, requires_grad=True))).sum().backward()
    return {key: value for key, value in report.summary.items() if value and type(value) is int}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"verified": 5}),
        ({"quick": True}, {"verified": 4, "skipped": 1}),
        ({"only": ["custom"]}, {"verified": 1, "skipped": 4}),
        ({"only": ["tanh", "Double"]}, {"verified": 3, "skipped": 2}),
        ({"only": ["2"]}, {"verified": 1, "skipped": 4}),
        ({"time_budget": 0}, {"skipped": 5}),
    ],
)
def test_what_is_not_checked_counts_as_skipped(options, expected):
    assert summary(**options) == {"nodes": 5, "steps": 1, **expected}


def test_later_steps_repeat_and_earlier_ones_can_be_passed_over():
    assert summary(4) == {"nodes": 5, "verified": 5, "repeated": 15, "steps": 4}
    assert summary(4, start_step=3) == {"nodes": 5, "verified": 5, "repeated": 5, "steps": 4}


def test_a_custom_function_is_replayed_in_every_step(function):
    absolute = function(torch.abs, lambda g, x: g)
    with gradlint.trace() as report:
        for sign in (1, -1):
            absolute((sign * torch.ones(3)).requires_grad_()).sum().backward()
    assert [finding.evidence["step"] for finding in report.failing()] == [2]


def test_a_long_recurrence_is_verified(device):
    cell, state = nn.RNNCell(2, 4, device=device), None
    with gradlint.trace(quick=True) as report:
        for x in torch.randn(2000, 1, 2, device=device):
            state = cell(x, state)
        state.sum().backward()
    assert (report.findings, report.summary["inconclusive"]) == ([], 0)
    assert report.summary["verified"] > 0
