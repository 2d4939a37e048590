"""A wrong backward is caught, and a right one verified, inside each way of running a model."""

import shutil
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlint


class RightSine(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class WrongSine(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sin()


class Block(nn.Module):
    def __init__(self, sine):
        super().__init__()
        self.sine, self.inner, self.outer = sine, nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.outer(self.sine.apply(self.inner(x)))


def under_autocast(block, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return block(x) + block(x * 2)


def with_graph_break(block, x):
    def run(x):
        hidden = block(x)
        torch._dynamo.graph_break()
        return hidden.tanh()

    return torch.compile(run, backend="aot_eager")(x)


RUNNERS = {
    "reentrant checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "autocast": under_autocast,
    "compiled": lambda block, x: torch.compile(block, backend="aot_eager", fullgraph=True)(x),
    "graph break": with_graph_break,
    "vmap": lambda block, x: torch.func.vmap(block)(x),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@pytest.mark.parametrize("name", RUNNERS)
def test_a_wrong_function_is_named(name, device, trace_call):
    block = Block(WrongSine).to(device)
    report = trace_call(lambda x: RUNNERS[name](block, x), torch.randn(3, 4, device=device))
    assert [(finding.code, finding.subject) for finding in report.findings] == [
        ("GL501", "WrongSine")
    ]
    assert report.findings[0].path.endswith("test_stacks.py")


@pytest.mark.parametrize("name", RUNNERS)
def test_a_right_function_is_verified(name, device, trace_call):
    block = Block(RightSine).to(device)
    report = trace_call(lambda x: RUNNERS[name](block, x), torch.randn(3, 4, device=device))
    assert (report.findings, report.summary["reasons"]) == ([], [])


def test_a_stop_gradient_inside_a_compiled_graph_is_no_alarm(trace_call):
    rounded = torch.compile(lambda x: x + (x.round() - x).detach(), backend="aot_eager")
    report = trace_call(rounded, torch.randn(5))
    assert (report.findings, report.summary["reasons"]) == ([], [])


def test_a_graph_compiled_before_the_trace_is_still_checked(trace_call):
    block = torch.compile(Block(RightSine), backend="aot_eager")
    block(torch.randn(3, 4, requires_grad=True)).sum().backward()
    report = trace_call(block, torch.randn(3, 4))
    assert (report.findings, report.summary["reasons"]) == ([], [])


def test_a_compiled_training_step_is_checked():
    block = Block(WrongSine)
    step = torch.compile(lambda x: block(x).sum().backward(), backend="aot_eager")
    with gradlint.trace() as report:
        step(torch.randn(3, 4))
    assert [finding.subject for finding in report.findings] == ["WrongSine"]


@pytest.mark.parametrize("transform", ["grad", "jacrev"])
def test_a_differentiated_transform_is_verified(transform, trace_call):
    layer = nn.Linear(4, 4)

    def slope(x):
        return getattr(torch.func, transform)(lambda x: layer(x).tanh().sum())(x)

    report = trace_call(slope, torch.randn(4))
    assert (report.findings, report.summary["reasons"]) == ([], [])


@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_is_verified_and_keeps_its_state(how):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()), torch.randn(6, 4)
    with gradlint.trace() as report:
        scripted = torch.jit.script(model) if how == "script" else torch.jit.trace(model, x)
        before = int(model[1].num_batches_tracked)
        scripted(x).square().sum().backward()
    assert (report.findings, report.summary["reasons"]) == ([], [])
    assert int(model[1].num_batches_tracked) == before + 1


def test_a_library_op_is_blamed_at_its_backward(trace_call):
    @torch.library.custom_op("gradlint_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def backward(ctx, grad):
        return 3 * grad

    double.register_autograd(backward)
    (finding,) = trace_call(double, torch.randn(3)).findings
    assert (finding.subject, finding.line) == (
        "gradlint_tests::double",
        backward.__code__.co_firstlineno + 1,
    )


def test_a_solver_that_takes_a_module_is_verified_and_leaves_it_alone(trace_call):
    class Solve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, field, x, *weights):
            ctx.field, field.calls = field, field.calls + 1
            ctx.save_for_backward(x, *weights)
            return field(x).tanh()

        @staticmethod
        def backward(ctx, grad):
            x, *weights = ctx.saved_tensors
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                return None, *torch.autograd.grad(ctx.field(x).tanh(), (x, *weights), grad)

    field = nn.Linear(4, 4)
    field.calls = 0
    report = trace_call(lambda x: Solve.apply(field, x, *field.parameters()), torch.randn(3, 4))
    assert (report.findings, report.summary["reasons"], field.calls) == ([], [], 1)


EXTENSION = """
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>
using namespace torch::autograd;

struct Scale : Function<Scale> {
  static at::Tensor forward(AutogradContext* ctx, at::Tensor x, double claimed) {
    ctx->saved_data["claimed"] = claimed;
    return x.mul(2);
  }
  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    return {grads[0].mul(ctx->saved_data["claimed"].toDouble()), at::Tensor()};
  }
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("scale", [](at::Tensor x, double claimed) { return Scale::apply(x, claimed); });
}
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_cpp_extension_is_checked(tmp_path, trace_call):
    from torch.utils.cpp_extension import load

    (tmp_path / "scale.cpp").write_text(EXTENSION)
    extension = load("scaling", [str(tmp_path / "scale.cpp")], build_directory=str(tmp_path))
    assert trace_call(lambda x: extension.scale(x, 2.0), torch.randn(3)).summary["verified"] == 1
    (finding,) = trace_call(lambda x: extension.scale(x, 3.0), torch.randn(3)).findings
    assert (finding.subject, finding.evidence["factor"]) == ("scaling.scale", pytest.approx(1.5))


def test_a_region_that_no_perturbation_reaches_is_not_verified(trace_call):
    report = trace_call(torch.func.vmap(lambda x: x * 0), torch.randn(3, 4))
    assert (report.findings, report.summary["inconclusive"] > 0) == ([], True)
    assert "no change to its inputs" in report.summary["reasons"][0]["reason"]
