import dataclasses
import random
import runpy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlint
from gradlint.core.options import TraceOptions
from gradlint.results.status import Status
from gradlint.runtime.evidence import REAL_STEP, Verdict, held, not_asked
from gradlint.runtime.tracer import one_call

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def leaf(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(dtype).requires_grad_()


def failure(*args, **kwargs):
    with pytest.raises(gradlint.GradientError) as caught:
        gradlint.verify(*args, **kwargs)
    return caught.value


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, claimed):
        ctx.claimed = claimed
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.claimed, None


class Softmax(torch.autograd.Function):
    """Rounds at every step, unlike torch's. It can get one row wrong."""

    @staticmethod
    def forward(ctx, x, heat=1.0, slip=1.0):
        ctx.factors = x.new_ones(2, len(x), 1)
        ctx.factors[:, len(x) // 3, 0] = x.new_tensor([heat, heat * slip])
        x = x * ctx.factors[0]
        weights = (x - x.amax(-1, keepdim=True)).exp()
        y = weights * weights.sum(-1, keepdim=True).reciprocal()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return (grad * y - y * (grad * y).sum(-1, keepdim=True)) * ctx.factors[1], None, None


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        centred = x - x.mean(-1, keepdim=True)
        scale = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        ctx.save_for_backward(centred * scale, scale, gain)
        return centred * scale * gain

    @staticmethod
    def backward(ctx, grad):
        unit, scale, gain = ctx.saved_tensors
        scaled = grad * gain
        along = unit * (scaled * unit).mean(-1, keepdim=True)
        return scale * (scaled - scaled.mean(-1, keepdim=True) - along), (grad * unit).sum(0)


def softmax(x, heat=1.0, slip=1.0):
    return x.softmax(-1)


def cut(x, y):
    return x * y.detach()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64, torch.complex64])
def test_a_leaf_may_be_marked_dirty_and_is_left_alone(dtype):
    x = leaf(3, 4, dtype=dtype)
    before, x.grad = x.detach().clone(), torch.ones_like(x)
    report = gradlint.verify(Scale, (x, 2))
    assert (report.summary["nodes"], report.summary["verified"]) == (1, 1)
    assert torch.equal(x, before)
    assert torch.equal(x.grad, torch.ones_like(x))
    assert [f.code for f in failure(Scale.apply, (x, 3)).findings] == ["GL501"]


def test_a_module_keeps_its_buffers_and_gradients_and_the_generators_their_state():
    class Model(nn.Sequential):
        def forward(self, x, *, gain):
            self.calls = self.calls + 1
            return self[2](self[1](self[0](x))) * (gain + random.random())

    model = Model(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(2, 2))
    model.register_buffer("calls", torch.zeros(()))
    x, state = leaf(6, 4), {name: each.clone() for name, each in model.state_dict().items()}
    generators = torch.get_rng_state(), random.getstate()
    assert gradlint.verify(model, x, {"gain": 2}).findings == []
    assert all(torch.equal(each, state[name]) for name, each in model.state_dict().items())
    assert all(each.grad is None for each in (x, *model.parameters()))
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, gradlint.trace])
def test_it_works_in_any_mode(context):
    x = leaf(3)
    with context() as outer:
        gradlint.verify(Softmax, x[None].detach().requires_grad_(), reference=softmax)
        failure(Scale, (x, 3))
    assert getattr(outer, "findings", []) == []


def test_a_trace_around_it_learns_what_was_verified():
    with gradlint.trace() as outer:
        gradlint.verify(Scale, (leaf(3), 2))
    assert list(outer.summary["custom_functions"].values()) == [{"verified": 1}]


def test_a_graph_from_before_the_call_and_a_reentrant_checkpoint_are_no_skip_reason():
    weight = leaf(3)
    gain = weight.exp()
    report = gradlint.verify(lambda x: checkpoint(torch.mul, x, gain, use_reentrant=True), leaf(3))
    assert report.summary["nodes"] == 2
    assert weight.grad is None
    gain.sum().backward()


def test_a_weight_that_is_cut_off_fails():
    class Detached(nn.Linear):
        def forward(self, x):
            return x @ self.weight.detach()

    assert [each.code for each in failure(Detached(3, 3), leaf(3)).findings] == ["GL518"]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="no input requires a gradient"):
        gradlint.verify(torch.sin, torch.ones(3))
    with pytest.raises(TypeError, match="a callable or a module, not 3"):
        gradlint.verify(3, leaf(3))
    with pytest.raises(TypeError, match="pass an instance"):
        gradlint.verify(nn.Tanh, leaf(3))
    with pytest.raises(ValueError, match="the reference must take the same arguments"):
        gradlint.verify(torch.sin, leaf(3), reference=torch.mul)
    with pytest.raises(RuntimeError, match="must match"):
        gradlint.verify(torch.mul, (leaf(3), leaf(4)))


def test_what_is_undecided_raises(function):
    noisy = function(torch.sin, lambda g, x: g * torch.rand_like(x))
    error = failure(noisy, leaf(5))
    assert error.findings == []
    assert "its backward is random" in str(error)


@dataclasses.dataclass
class Output:
    value: torch.Tensor


@pytest.mark.parametrize(
    ("callable_", "code"),
    [
        (cut, "GL503"),
        (lambda x, y: (x * y).detach(), "GL503"),
        (lambda x, y: x * y.sum().item(), "GL503"),
        (lambda x, y: Output(x * y.data), "GL503"),
        (lambda x, y: x * y * y.detach(), "GL501"),
    ],
)
def test_a_cut_that_falsifies_a_gradient_fails(callable_, code):
    (finding,) = failure(callable_, (leaf(4), leaf(4))).findings
    assert finding.code == code
    assert finding.line == callable_.__code__.co_firstlineno + (callable_ is cut)


@pytest.mark.parametrize(
    "callable_",
    [
        lambda x, y: x.sin(),
        lambda x, y: (x - y.max().detach()).softmax(0),
        lambda x, y: x * (y > 0),
        lambda x, y: (x * y, y.detach()),
        lambda x, y: x + (x.round() - x).detach(),
    ],
)
def test_a_harmless_or_deliberate_cut_passes(callable_):
    assert gradlint.verify(callable_, (leaf(8), leaf(8))).failing() == []


def test_only_leaves_the_rest_of_a_caller_alone():
    options = TraceOptions(only=("Scale",))
    results = one_call.trace_call(lambda x: Scale.apply(x * x.detach(), 2), leaf(3), None, options)
    assert not results.findings
    assert list(results.functions.values()) == [{Status.VERIFIED: 1}]


def test_other_checks_cannot_stand_in_for_the_formula():
    flowed = Verdict.of(held(), check=REAL_STEP)
    assert flowed.status is Status.SKIPPED
    unasked = Verdict([*flowed.evidence, *Verdict.of(not_asked("why")).evidence])
    assert (unasked.status, unasked.reason) == (Status.SKIPPED, "why")


@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_that_round_differently_agree_with_their_references(dtype):
    gradlint.verify(Softmax, leaf(96, 40, dtype=dtype), reference=softmax)
    gradlint.verify(
        Norm,
        (leaf(96, 40, dtype=dtype), leaf(40, dtype=dtype)),
        reference=lambda x, gain: nn.functional.layer_norm(x, (40,), gain),
    )


@pytest.mark.parametrize(("dtype", "size"), list(zip(DTYPES, (1.001, 1.02, 1.15), strict=True)))
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_one_wrong_row_among_many_is_found(dtype, size, phase):
    fault = (size, 1.0) if phase == "forward" else (1.0, size)
    findings = failure(Softmax, (leaf(192, 40, dtype=dtype), *fault), reference=softmax).findings
    (finding,) = [each for each in findings if each.code == "GL524"]
    assert finding.evidence["phase"] == phase
    assert finding.evidence["where"].startswith("[64")


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_rounding_may_gather_at_a_maximum_but_not_in_a_column(dtype, function):
    def shifted(x):
        weights = (x - x.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True)

    x = leaf(16, 500, dtype=dtype)
    gradlint.verify(shifted, x, reference=softmax)
    wrong = function(torch.sin, lambda g, x: g * x.cos() * (1 + 0.1 * (torch.arange(500) == 250)))
    findings = failure(wrong, x, reference=torch.sin).findings
    assert [f.evidence["where"] for f in findings if f.code == "GL524"] == ["[:, 250]"]


def test_another_shape_or_a_nan_differs_from_the_reference():
    assert "shape" in str(failure(torch.sum, leaf(3), reference=torch.sin))
    assert "and the reference 2" in str(failure(torch.sin, leaf(3), reference=lambda x: (x, x)))
    x = torch.tensor([1.0, 100.0], requires_grad=True)
    error = failure(lambda x: x.exp().log1p(), x, reference=nn.functional.softplus)
    assert "GL524" in [each.code for each in error.findings]


def test_the_reference_is_held_on_variants():
    def blockwise(x):
        return torch.cat([x[: len(x) // 4 * 4].sin(), x[len(x) // 4 * 4 :]])

    gradlint.verify(blockwise, leaf(8), reference=torch.sin)
    (finding,) = failure(blockwise, leaf(8), reference=torch.sin, explore=True).findings
    assert finding.code == "GL524"
    assert "size 7 instead of 8" in finding.message


@pytest.mark.parametrize(
    ("callable_", "args", "options"),
    [
        (Scale, lambda: (leaf(50, 30, dtype=torch.bfloat16), 3), {}),
        (Scale, lambda: (leaf(2, 2).mT, 3), {}),
        (Softmax, lambda: (leaf(1, 3).expand(4, 3), 1.5, 1.0), {"reference": softmax}),
        (cut, lambda: (leaf(20), leaf(20)), {}),
        (Softmax, lambda: (leaf(40, 40), 1.5, 1.0), {"reference": softmax}),
    ],
)
def test_the_witness_is_small_and_fails_again(callable_, args, options):
    error = failure(callable_, args(), **options)
    witness = error.findings[0].evidence["witness"]
    assert len(witness) < 600
    assert witness.strip() in str(error)
    with pytest.raises(gradlint.GradientError) as again:
        exec(witness, {})
    assert again.value.findings[0].code == error.findings[0].code


def test_a_witness_does_not_run_the_script_that_defines_the_function(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch, gradlint\n"
        "class Double(torch.autograd.Function):\n"
        "    @staticmethod\n"
        "    def forward(ctx, x): return 2 * x\n"
        "    @staticmethod\n"
        "    def backward(ctx, grad): return grad.view(7)\n"
        "gradlint.verify(Double, torch.ones(3, requires_grad=True))\n"
    )
    with pytest.raises(gradlint.GradientError) as first:
        runpy.run_path(str(script), run_name="__main__")
    with pytest.raises(gradlint.GradientError) as again:
        exec(first.value.findings[0].evidence["witness"], {})
    assert [each.code for each in again.value.findings] == ["GL504"]
