"""The lines that docs/method.md draws between a pass, a note, a failure and a skip."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

MUST_BE_DECLARED = {
    "guided backpropagation": ("x.relu()", "grad * (x > 0) * (grad > 0)"),
    "pass-through over a fixed mask": ("x * (torch.arange(32) % 2)", "grad"),
    "clamp in backward alone": ("x.exp()", "grad * x.clamp(-1, 1).exp()"),
}
SCRIPT = """
    class Deliberate(torch.autograd.Function):{comment}
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return {0}

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return {1}

    Deliberate.apply(torch.randn(16, 32, requires_grad=True)).backward(torch.randn(16, 32))
"""


@pytest.mark.parametrize("name", MUST_BE_DECLARED)
def test_an_unrecognised_surrogate_fails_until_it_is_declared(name, trace_source):
    methods = MUST_BE_DECLARED[name]
    undeclared = trace_source(SCRIPT.format(*methods, comment=""))
    assert [finding.code for finding in undeclared.failing()] == ["GL501"]
    declared = trace_source(SCRIPT.format(*methods, comment="  # gradlint: surrogate"))
    assert (declared.findings, declared.summary["surrogate"]) == ([], 1)


@pytest.mark.parametrize(("factor", "fails"), [(1 + 4e-5, False), (1 + 1e-4, True)])
def test_only_a_rounded_constant_is_excused_as_a_factor(factor, fails, function, trace_call):
    sine = function(torch.sin, lambda g, x: factor * g * x.cos())
    assert bool(trace_call(sine, torch.randn(30, 30)).failing()) == fails


@pytest.mark.parametrize(("gap", "fails"), [(8e-4, False), (3e-3, True)])
def test_a_diffuse_gap_is_excused_up_to_a_thousandth(gap, fails, function, trace_call):
    sine = function(torch.sin, lambda g, x: g * (x.cos() + gap * (9 * x).sin()))
    assert bool(trace_call(sine, torch.randn(30, 30)).failing()) == fails


@pytest.mark.parametrize("backward", [lambda g, x: 0.1 * g, lambda g, x: g + 0.1 * x])
def test_an_identity_may_scale_or_inject(backward, function, trace_call):
    report = trace_call(function(torch.clone, backward), torch.randn(8, 8))
    assert [finding.severity for finding in report.findings] == ["note"]


def test_a_fake_quantiser_is_a_surrogate_without_a_finding(trace_call):
    report = trace_call(
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127), torch.randn(8)
    )
    assert (report.findings, report.summary["surrogate"]) == ([], 1)


def test_an_op_on_a_wrapper_subclass_is_skipped(trace_call):
    summary = trace_call(torch.sin, TwoTensor(torch.randn(3), torch.randn(3))).summary
    assert summary["skipped"] == summary["nodes"] > 0
