"""Backwards that are right only where training starts, or in the branch that happened to run."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradlint


def trace(call, **options):
    with gradlint.trace(**options) as report:
        call().square().sum().backward()
    return report


def evidence(report, check):
    (entry,) = report.summary["evidence"].values()
    return next(each for each in entry["checks"] if each["check"] == check)


def leaf(*shape, scale=1.0):
    return (scale * torch.randn(*shape)).requires_grad_()


# Forward, the right backward, a wrong one, and the inputs at which both are right.
STARTS = {
    "identity": (
        torch.mm,
        lambda g, x, w: (g @ w.T, x.T @ g),
        lambda g, x, w: (g @ w, x.T @ g),
        lambda: (leaf(5, 4), nn.Parameter(torch.eye(4))),
    ),
    "layer scale": (
        lambda x, s: x + s * x.sin(),
        lambda g, x, s: (g * (1 + s * x.cos()), g * x.sin()),
        lambda g, x, s: (g * (1 - s * x.cos()), g * x.sin()),
        lambda: (leaf(6), nn.Parameter(torch.full((6,), 1e-7))),
    ),
    "tiny angle": (
        torch.sin,
        lambda g, x: g * x.cos(),
        lambda g, x: g * (1 + 0 * x),
        lambda: (F.linear(torch.randn(5, 4), leaf(3, 4, scale=1e-4)),),
    ),
}


@pytest.mark.parametrize(("forward", "right", "wrong", "inputs"), STARTS.values(), ids=STARTS)
def test_a_special_start_hides_nothing(function, forward, right, wrong, inputs):
    assert trace(lambda: function(forward, right)(*inputs())).findings == []
    (finding,) = trace(lambda: function(forward, wrong)(*inputs())).failing()
    assert "moved from where training starts" in finding.message


@pytest.mark.parametrize(
    "inputs",
    [
        pytest.param(lambda: (leaf(8) - 9).sigmoid(), id="bounded by its caller"),
        pytest.param(lambda: (torch.rand(8) / 9).requires_grad_(), id="short of a clamp"),
    ],
)
def test_values_stay_within_what_the_caller_can_produce(function, inputs):
    apply = function(lambda p: p.clamp(max=0.5).square(), lambda g, p: 2 * g * p)
    assert trace(lambda: apply(inputs())).findings == []


def test_an_input_is_not_moved_away_from_one_that_was_computed_from_it(function):
    apply = function(lambda x, y: x.exp() + y, lambda g, x, y: (g * y, g))
    x = leaf(6, scale=0.01)
    assert trace(lambda: apply(x, x.exp())).findings == []
    apply = function(lambda x, y: x.exp(), lambda g, x, y: (g * y, None))
    assert trace(lambda: apply(x, x.detach().exp())).findings == []


def test_a_solver_is_not_blamed_where_it_has_not_converged(function):
    def solve(a, b):
        x = b
        for _ in range(60):
            x = a @ x + b
        return x

    def backward(g, a, b):
        u = torch.linalg.solve(torch.eye(4, dtype=a.dtype) - a.T, g)
        return torch.outer(u, solve(a, b)), u

    report = trace(lambda: function(solve, backward)(leaf(4, 4, scale=0.1), leaf(4)), explore=True)
    assert report.failing() == []


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, small, is_guard):
        ctx.save_for_backward(x)
        return (x * x + small).sqrt() if is_guard else x.abs() + small * x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sign(), None, None


@pytest.mark.parametrize(("is_guard", "failures"), [(False, 1), (True, 0)])
def test_a_small_term_that_is_left_out_fails_and_an_epsilon_does_not(is_guard, failures):
    x = (1 + torch.rand(30)).requires_grad_()
    assert len(trace(lambda: Loss.apply(x, 5e-5, is_guard)).failing()) == failures


BRANCHES = {
    "above 20": (
        lambda x: torch.where(x > 20, x, x.clamp(max=20).exp().log1p()),
        lambda g, x: g * x.sigmoid(),
        lambda g, x: g * x.sigmoid() * (x < 20),
    ),
    "around 0.0003": (
        lambda x: torch.where(x.abs() < 1e-3, 1 - x * x / 2, x.cos()),
        lambda g, x: g * torch.where(x.abs() < 1e-3, -x, -x.sin()),
        lambda g, x: g * torch.where(x.abs() < 1e-3, x, -x.sin()),
    ),
    "complex inputs": (
        lambda x: x * x,
        lambda g, x: 2 * g * (x.conj() if x.is_complex() else x),
        lambda g, x: 2 * g * (-x if x.is_complex() else x),
    ),
}


@pytest.mark.parametrize("words", BRANCHES)
def test_inputs_are_steered_into_each_branch(function, words):
    forward, right, wrong = BRANCHES[words]
    assert trace(lambda: function(forward, right)(leaf(8)), explore=True).findings == []
    (finding,) = trace(lambda: function(forward, wrong)(leaf(8)), explore=True).failing()
    assert words in finding.evidence["varied"]


def test_complex_inputs_are_not_forced_on_real_code(function):
    apply = function(lambda x: x * x, lambda g, x: 2 * g * x)
    assert trace(lambda: apply(leaf(8)), explore=True).findings == []


def test_a_branch_of_backward_that_never_ran_is_named(function):
    def backward(g, x):
        if x.dim() == 7:
            return -g
        if x.dim() == 9:
            raise ValueError
        return g * x.cos()

    entry = evidence(trace(lambda: function(torch.sin, backward)(leaf(8))), "coverage")
    line = backward.__code__.co_firstlineno + 2
    assert entry["reason"] == f"a branch of backward never ran, at test_values.py:{line}"
    plain = function(torch.sin, lambda g, x: g * x.cos())
    assert evidence(trace(lambda: plain(leaf(8))), "coverage")["answer"] == "held"


POWERS = {"square": 2, "cube": 3}


class Power(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kind, negates, scale=1.0):
        ctx.given = x, POWERS[kind], negates, scale
        return scale * (-x if negates else x) ** POWERS[kind]

    @staticmethod
    def backward(ctx, grad):
        x, power, _, scale = ctx.given
        return scale * power * grad * x ** (power - 1), None, None, None


def test_options_are_varied_in_pairs_with_the_keys_of_a_table():
    (finding,) = trace(lambda: Power.apply(leaf(5), "square", False, 1.0), explore=True).failing()
    assert finding.evidence["varied"] == "`kind='cube'` and `negates=True`"


def test_a_function_that_had_not_run_at_the_stop_is_listed(run_trace):
    run = run_trace("""
        import torch

        class Later(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.sin())
            backward = staticmethod(lambda ctx, grad: grad)

        weight = torch.ones(3, requires_grad=True)
        for step in range(50):
            (Later.apply(weight) if step > 9 else weight.exp()).sum().backward()
    """)
    assert run.summary["unreached_functions"] == ["train.Later"]
    assert "`train.Later` had not run yet" in run.stderr
