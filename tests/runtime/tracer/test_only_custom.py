"""`--gradlint-only custom` records no built-in op, and must still reach the same verdicts."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlint
from gradlint.core.options import TraceOptions
from gradlint.process.block import trace_block
from gradlint.runtime.record import recording
from gradlint.runtime.tracer.one_call import trace_call
from gradlint.runtime.verify.cap import CallCap


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


class Halved(Square):
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, *weights):
        ctx.save_for_backward(x, *weights)
        return x * weights[0] + weights[1]

    @staticmethod
    def backward(ctx, grad):
        x, weight, _ = ctx.saved_tensors
        return grad * weight, grad * x * x, grad


@torch.library.custom_op("only_custom::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


triple.register_autograd(lambda ctx, grad: 2 * grad)


def narrow_trace(only=("custom",)):
    return trace_block(TraceOptions(only=only, only_narrows_recording=True))


def leaf():
    return nn.Parameter(torch.linspace(1, 2, 4))


def healthy_training():
    weight = leaf()
    optimiser = torch.optim.SGD([weight], 0.1)
    for _ in range(3):
        optimiser.zero_grad()
        Square.apply(weight).sin().sum().backward()
        optimiser.step()


def overwritten_weight():
    weight = leaf()
    loss = Square.apply(weight).sum()
    weight.data.mul_(3)
    loss.backward()


def under_a_mode_that_is_left():
    with torch.overrides.BaseTorchFunctionMode(), torch.device("cpu"):
        loss = Halved.apply(leaf()).sum()
    stack = torch.overrides._get_current_function_mode_stack()
    assert torch.overrides.BaseTorchFunctionMode not in map(type, stack)
    loss.backward()


PROGRAMS = {
    "healthy": (healthy_training, []),
    "wrong": (lambda: Halved.apply(leaf().exp()).sum().backward(), ["GL501"]),
    "op": (lambda: triple(leaf().exp()).sum().backward(), ["GL501"]),
    "overwritten": (overwritten_weight, ["GL507"]),
    "mode": (under_a_mode_that_is_left, ["GL501"]),
    "checkpoint": (
        lambda: checkpoint(Halved.apply, leaf(), use_reentrant=True).sum().backward(),
        ["GL501"],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_verdicts_are_those_of_a_full_trace(name):
    program, codes = PROGRAMS[name]
    with gradlint.trace() as full:
        program()
    with narrow_trace() as narrow:
        program()
    assert [finding.code for finding in narrow.findings] == codes
    assert [f.location for f in narrow.findings] == [f.location for f in full.findings]
    for key in ("custom_functions", "undecided_functions", "steps", "optimiser_steps"):
        assert narrow.summary[key] == full.summary[key]
    assert not torch.overrides._get_current_function_mode_stack()


def test_outside_pytest_only_custom_still_reports_nans_cuts_and_the_loop():
    cut, trained, zero = leaf(), leaf(), torch.zeros(1, requires_grad=True)
    optimiser = torch.optim.SGD([cut, trained], 0.1)
    with gradlint.trace(only=["custom"]) as report:
        for _ in range(3):
            (Square.apply(trained * cut.exp().detach()).mean() + zero.sqrt()).backward()
            optimiser.step()
    assert {"GL517", "GL518", "GL601"} <= {finding.code for finding in report.findings}


def test_built_in_ops_are_counted_but_not_recorded(monkeypatch):
    recorded, finish = [], recording.Recording.finish
    monkeypatch.setattr(
        recording.Recording,
        "finish",
        lambda self, result: recorded.append(self.call.callee.name) or finish(self, result),
    )
    with narrow_trace() as report:
        leaf().exp().sum().backward()
        assert not torch.overrides._get_current_function_mode_stack()
        Square.apply(leaf().exp()).sum().backward()
    assert set(recorded) == {"Square"}
    assert (report.summary["verified"], report.summary["skipped"]) == (1, 4)


def test_a_function_is_not_blamed_for_a_built_in_nan():
    with narrow_trace() as report:
        Square.apply((-leaf()).sqrt()).sum().backward()
    assert not report.findings
    assert list(report.summary["undecided_functions"]) == [f"{__name__}.Square"]


def test_a_forward_that_was_not_seen_is_undecided():
    loss = Square.apply(leaf()).sum()
    with narrow_trace() as report:
        loss.backward()
    assert list(report.summary["undecided_functions"]) == [f"{__name__}.Square"]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = leaf(), leaf()

    def forward(self, x):
        return Scale.apply(x, self.gain, self.shift)


@pytest.mark.parametrize("only", [(), ("custom",)])
def test_an_input_among_star_args_is_named(only):
    with narrow_trace(only) as of_model:
        nn.Sequential(Layer())(torch.rand(4) + 2).sum().backward()
    with narrow_trace(only) as of_tensors:
        Scale.apply(torch.rand(4) + 2, leaf() * 2, leaf()).sum().backward()
    assert "`Sequential.0.gain`" in of_model.findings[0].message
    assert "`weights[0]`" in of_tensors.findings[0].message


@pytest.mark.parametrize(("most_work", "counts"), [(20, {"verified": 1}), (1, {"skipped": 1})])
def test_a_cap_on_work_ends_the_checks_of_a_costly_function(most_work, counts):
    def program(x):
        return Square.apply(Square.apply(x)[1:])

    options, cap = TraceOptions(only=("custom",)), CallCap(8, most_work)
    results = trace_call(program, torch.rand(4).requires_grad_(), None, options, cap=cap)
    assert dict(results.functions[f"{__name__}.Square"]) == counts
    assert results.capped == {f"{__name__}.Square": 1}
