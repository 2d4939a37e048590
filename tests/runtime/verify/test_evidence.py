"""A status rests on evidence, and says so where a question went unanswered."""

import runpy
import textwrap

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlint
from gradlint.runtime.replay.replay import Replay


def answers(report):
    (evidence,) = report.summary["evidence"].values()
    return {(each["check"], each["input"]): each["answer"] for each in evidence["checks"]}


def test_each_input_has_its_own_answer(function, trace_call):
    product = function(torch.mul, lambda g, a, b: (g * b, 2 * g * a))
    found = answers(trace_call(product, *torch.randn(2, 5)))
    assert (found["formula", "inputs[0]"], found["formula", "inputs[1]"]) == ("held", "failed")
    assert found["real step", None] == "not asked"


def test_a_write_does_not_hide_an_undecided_formula(function, trace_call):
    deaf = function(lambda x: torch.ones(3), lambda g, x: g.zero_())
    report = trace_call(deaf, torch.randn(3))
    assert [finding.code for finding in report.failing()] == ["GL508"]
    assert (report.summary["inconclusive"], report.summary["failed"]) == (1, 0)


def test_a_function_on_empty_tensors_is_not_verified(function, trace_call):
    report = trace_call(function(torch.sin, lambda g, x: -g), torch.zeros(0, 3))
    assert report.summary["inconclusive"] == 1


def test_a_crash_in_a_check_is_a_tracer_error(monkeypatch, trace_call):
    monkeypatch.delenv("GRADLINT_DEBUG")
    monkeypatch.setattr(Replay, "run", lambda *_, **__: 1 / 0)
    summary = trace_call(torch.exp, torch.ones(2)).summary
    assert (summary["skipped"], summary["inconclusive"]) == (1, 0)
    assert "ZeroDivisionError" in next(iter(summary["tracer_errors"]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("only_narrow", [False, True])
@pytest.mark.parametrize("projects", [False, True])
def test_a_term_of_rank_one_is_missed_in_no_dtype(
    projects, only_narrow, dtype, function, trace_call
):
    def forward(x):
        assert x.dtype is dtype or not only_narrow
        return nn.functional.rms_norm(x, x.shape[-1:])

    def backward(g, x):
        g, x = g.float(), x.float()
        r = x.square().mean(-1, keepdim=True).rsqrt()
        return r * (g - projects * r * r * x * (g * x).mean(-1, keepdim=True))

    report = trace_call(function(forward, backward), torch.randn(2, 8192).to(dtype))
    assert report.summary["verified" if projects else "failed"] == 1


def test_small_outputs_count_beside_large_ones(function, trace_call):
    exp = function(torch.exp, lambda g, x: g * x.sign() * x.exp())
    assert trace_call(exp, 6 * torch.randn(16, 32)).failing()


def test_a_fault_in_the_half_precision_path_alone_is_found(function, trace_call):
    def backward(g, x):
        gradient = g * x.cos()
        gradient[-1] *= x.dtype is not torch.bfloat16
        return gradient

    (finding,) = trace_call(function(torch.sin, backward), torch.randn(900, 16).bfloat16()).findings
    assert "last row" in finding.message


@pytest.mark.parametrize("rows", [64, 70])
def test_unwritten_elements_are_named(rows, function, trace_call):
    def backward(g, x):
        gradient = torch.empty_like(g)
        gradient[:64] = g[:64] * x[:64].cos()
        return gradient.nan_to_num(0, 0, 0)  # A NaN in that memory would be a finding of its own.

    report = trace_call(function(torch.sin, backward), torch.randn(rows, 2))
    found = [(f.code, f.evidence["first"]) for f in report.findings]
    assert found == [("GL521", [64, 0])] * (rows > 64)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, option):
        ctx.save_for_backward(x)
        ctx.is_hard = bool(option.training if isinstance(option, nn.Module) else option > 0.5)
        return x.sign() if ctx.is_hard else x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad if ctx.is_hard else -grad * ctx.saved_tensors[0].cos(), None


@pytest.mark.parametrize("options", [(True, False), (0.9, 0.2), (nn.Tanh(), nn.Tanh().eval())])
def test_other_options_inherit_no_excuse(options):
    with gradlint.trace() as report:
        for option in options:
            Gate.apply(torch.randn(16, requires_grad=True), option).sum().backward()
    assert [finding.evidence["pattern"] for finding in report.failing()] == ["sign"]


@pytest.mark.parametrize("hook", [lambda sent, _: None, lambda sent, _: (2 * sent[0],)])
@pytest.mark.parametrize("is_stale", [False, True])
def test_a_node_hook_leaves_the_real_step_checked(hook, is_stale, function):
    last = []
    square = function(
        lambda x: last.append(x) or x * x, lambda g, x: 2 * g * (last[-1] if is_stale else x)
    )
    with gradlint.trace() as report:
        first, second = (square(torch.randn(4, requires_grad=True)) for _ in range(2))
        first.grad_fn.register_hook(hook)
        (first + second).sum().backward()
    assert [finding.code for finding in report.findings] == ["GL506"] * is_stale
    assert report.summary["verified"] == report.summary["nodes"] - is_stale


def test_a_recomputation_of_nothing_but_nan_is_not_verified():
    gains = iter([1.0, torch.nan])
    with gradlint.trace() as report:
        x = torch.randn(3, requires_grad=True)
        checkpoint(lambda x: x + next(gains), x, use_reentrant=True).sum().backward()
    assert "GL513" in [finding.code for finding in report.findings]


@pytest.mark.parametrize(("steps", "verified"), [(1, 0), (2, 1)])
def test_an_overflowed_step_is_undecided_until_a_finite_one_follows(steps, verified):
    with gradlint.trace() as report:
        for seed in (torch.inf, 1.0)[:steps]:
            torch.ones(2, requires_grad=True).exp().backward(torch.full((2,), seed))
    summary = report.summary
    assert (summary["nodes"], summary["verified"], summary["repeated"]) == (1, verified, verified)


IN_PLACE = """
    import torch

    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 3 * x

        @staticmethod
        def backward(ctx, grad):
            return grad.mul_(3)
"""


@pytest.mark.parametrize(
    ("folder", "is_shared", "severity"),
    [
        ("site-packages", False, "note"),
        ("site-packages", True, "warning"),
        ("src", False, "warning"),
    ],
)
def test_a_harmless_write_in_a_package_is_a_note(folder, is_shared, severity, tmp_path):
    path = tmp_path / folder / "kernels.py"
    path.parent.mkdir()
    path.write_text(textwrap.dedent(IN_PLACE))
    triple = runpy.run_path(str(path))["Triple"].apply
    with gradlint.trace() as report:
        x = torch.randn(4, requires_grad=True)
        other = x.sin() if is_shared else 0
        (other + triple(x)).cos().sum().backward()
    assert [(f.code, f.severity) for f in report.findings] == [("GL508", severity)]
    assert (report.summary["verified"] == report.summary["nodes"]) == (severity == "note")
