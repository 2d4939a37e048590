import pytest
import torch

from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.recording import record_alone
from gradlint.runtime.verify.verifier import Verifier


@pytest.fixture
def fused():
    """A kernel that takes one dtype only, and whose float32 arithmetic no mode can see."""

    def build(formula, dtype, fault=lambda gradient: gradient):
        class Fused(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                if x.dtype != dtype:
                    raise TypeError(x.dtype)
                ctx.save_for_backward(x)
                with torch._C.DisableTorchFunction():
                    return formula(x.to(inner)).to(dtype)

            @staticmethod
            def backward(ctx, grad):
                with torch._C.DisableTorchFunction(), torch.enable_grad():
                    x = ctx.saved_tensors[0].detach().to(inner).requires_grad_()
                    (gradient,) = torch.autograd.grad(formula(x), x, grad.to(inner))
                    return fault(gradient.clone()).to(dtype)

        inner = torch.promote_types(dtype, torch.float32)
        return Fused

    return build


@pytest.fixture
def verify():
    """The verifier on one call, with no tracer."""

    def run(function, *inputs):
        callee = Callee(function.__name__, Kind.FUNCTION, function.apply, function)
        return Verifier().verify(record_alone(callee, [x.requires_grad_() for x in inputs]))

    return run
