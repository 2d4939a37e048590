"""Solvers of z = tanh(z / 2 + x) that start at the solution, each with a faulty twin."""

import pytest
import torch

POINT = torch.linspace(-1, 1, 16, dtype=torch.float64)


def solve(x, z, tolerance, patience=1, steps=100):
    for _ in range(steps):
        z, old = (z / 2 + x).tanh(), z
        if not (patience := patience - bool((z - old).abs().max() < tolerance)):
            break
    return z


SOLUTION = solve(POINT, POINT, 1e-14)


def implicit(grad, z):
    return grad * (1 - z**2) / (1 - (1 - z**2) / 2)


def outcome(report):
    (counts,) = report.summary["custom_functions"].values()
    return [*counts, *(f.evidence.get("kind", f.code) for f in report.findings)]


@pytest.mark.parametrize(
    ("tolerance", "patience", "factor", "found"),
    [
        (1e-3, 1, 1, ["verified"]),
        (1e-5, 1, 1, ["verified"]),
        (2e-4, 5, 1, ["surrogate", "solver"]),
        (1e-3, 1, 1.05, ["failed", "GL501"]),
        (1e-5, 1, 1.05, ["failed", "GL501"]),
        (2e-4, 5, 1.05, ["failed", "GL501"]),
    ],
)
def test_a_warm_start_that_stops_at_once(function, trace_call, tolerance, patience, factor, found):
    def forward(x):
        return solve(x, SOLUTION, tolerance, patience)

    solver = function(forward, lambda grad, x: factor * implicit(grad, forward(x)))
    assert outcome(trace_call(solver, POINT.clone())) == found


@pytest.mark.parametrize(
    ("factor", "found"), [(1, ["surrogate", "solver"]), (1.05, ["failed", "GL501"])]
)
def test_two_steps_from_a_start_that_is_passed(function, trace_call, factor, found):
    solver = function(
        lambda x, start: ((start / 2 + x).tanh() / 2 + x).tanh(),
        lambda grad, x, start: (factor * implicit(grad, start), None),
    )
    assert outcome(trace_call(lambda x: solver(x, SOLUTION), POINT.clone())) == found


def test_a_residual_branch_is_no_start(function, trace_call):
    residual = function(lambda x, h: h + 0.01 * x.sin(), lambda g, x, h: (0.01 * g * x.cos(), None))
    assert outcome(trace_call(residual, POINT.clone(), POINT + 2))[0] == "failed"
