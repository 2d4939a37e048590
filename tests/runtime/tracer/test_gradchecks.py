"""What the pytest plugin learns from the calls of `gradcheck` in a test."""

import pytest
import torch

from gradlint.core.options import TraceOptions
from gradlint.runtime.hooks.usage import watch_usage
from gradlint.runtime.tracer.gradchecks import Gradchecks

NAME = f"{__name__}.Sine"


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


def test_inputs_that_decide_nothing_make_room_for_the_next():
    gradchecks = Gradchecks()

    def trace(x):
        return gradchecks.trace(Sine.apply, (x.requires_grad_(),), {NAME}, TraceOptions())

    assert not trace(torch.full((3,), torch.nan, dtype=torch.float64)).functions
    assert list(gradchecks.doubts) == [NAME]
    assert trace(torch.randn(3, dtype=torch.float64)).functions[NAME] == {"verified": 1}
    assert trace(torch.randn(4, dtype=torch.float64)) is None


def test_a_callable_that_refuses_copies_is_left_alone():
    x = torch.randn(3, requires_grad=True)
    assert Gradchecks().trace(lambda y: {id(x): y}[id(y)], (x,), {NAME}, TraceOptions()) is None


@pytest.mark.parametrize(
    "wrap", [torch.func.grad, lambda f: torch.compile(f, backend="eager")], ids=["func", "compile"]
)
def test_a_function_that_runs_from_another_node_counts_as_used(wrap):
    with watch_usage() as usage:
        wrap(lambda x: Sine.apply(x).sum())(torch.randn(3, requires_grad=True))
    assert (usage.elsewhere, usage.in_gradcheck) == ({NAME}, set())
