"""Seeded sweeps that measure the resolution which docs/method.md promises."""

import pytest
import torch
import torch.nn.functional as F

from gradlint.results.status import Status
from gradlint.runtime.numerics.tolerances import RESOLUTION

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
FINER = {torch.float64: 1e-4, torch.float32: 1e-2}
ROWS, WIDTH = 37, 48
LABELS = torch.arange(ROWS) * 7 % WIDTH
KERNELS = {
    "gelu": F.gelu,
    "relu": F.relu,
    "layer_norm": lambda x: F.layer_norm(x, [WIDTH]),
    "softmax": lambda x: x.softmax(-1),
    "row_losses": lambda x: F.cross_entropy(x, LABELS, reduction="none"),
    "loss": lambda x: F.cross_entropy(x, LABELS),
}
PARTS = {
    "whole": (...,),
    "first row": (0,),
    "last row": (-1,),
    "first column": (..., 0),
    "last column": (..., -1),
}


def scaled(part, size):
    def fault(gradient):
        gradient[part] *= 1 + size
        return gradient

    return fault


def mixed(part, size):
    """An error at right angles to the gradient, which leaves its scale alone."""

    def fault(gradient):
        gradient[part] += size * gradient[part].roll(3, -1)
        return gradient

    return fault


def inputs(seed, dtype):
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(seed)).to(dtype)


def resolution_of(verdict):
    return max(each.resolution for each in verdict.on("formula"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_healthy_kernel_is_verified_at_the_promised_resolution(kernel, dtype, fused, verify):
    for seed in range(2):
        verdict = verify(fused(KERNELS[kernel], dtype), inputs(seed, dtype))
        assert verdict.status is Status.VERIFIED, verdict.reason
        assert resolution_of(verdict) <= FINER.get(dtype, RESOLUTION)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("part", PARTS)
def test_a_fault_of_the_promised_size_is_never_verified(part, dtype, fused, verify):
    for seed, (name, kernel) in enumerate(KERNELS.items()):
        fault = scaled(PARTS[part], RESOLUTION * (-1) ** seed)
        verdict = verify(fused(kernel, dtype, fault), inputs(seed, dtype))
        is_loss = "loss" in name and part != "whole" and dtype.itemsize == 2
        assert verdict.status in (Status.FAILED, *[Status.INCONCLUSIVE] * is_loss), name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("part", ["whole", "last row", "last column"])
def test_a_fault_that_keeps_the_scale_fails_too(part, dtype, fused, verify):
    for seed, kernel in enumerate(["gelu", "layer_norm"]):
        fault = mixed(PARTS[part], 2 * RESOLUTION)
        assert verify(fused(KERNELS[kernel], dtype, fault), inputs(seed, dtype)).faults, kernel


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_fault_that_passes_is_within_the_reported_resolution(dtype, fused, verify):
    for seed, size in enumerate([3e-6, 1e-3, 4e-3, 1e-2, 1.8e-2]):
        verdict = verify(fused(F.gelu, dtype, scaled(..., size)), inputs(seed, dtype))
        assert verdict.status is Status.FAILED or size <= resolution_of(verdict)


@pytest.mark.parametrize("kernel", ["layer_norm", "loss"])
@pytest.mark.parametrize(("part", "where"), [((-1,), "last row"), ((20,), "row 20")])
def test_a_lost_row_is_found(kernel, part, where, fused, verify):
    function = fused(KERNELS[kernel], torch.bfloat16, scaled(part, -1))
    (fault,) = verify(function, inputs(0, torch.bfloat16)).faults
    assert fault.rule.code == "GL501"
    if part == (-1,):
        assert where in fault.message


@pytest.mark.parametrize("size", [0, -1])
def test_an_edge_of_a_bounded_loss_is_resolved_where_the_loss_is_small(size, fused, verify):
    target = torch.rand(200, 8)
    loss = fused(lambda x: (x.sigmoid() - target).square().mean(), torch.bfloat16, scaled(-1, size))
    verdict = verify(loss, torch.randn(200, 8).bfloat16())
    assert verdict.status is (Status.FAILED if size else Status.VERIFIED), verdict.reason


def test_an_edge_that_rounding_hides_is_inconclusive(fused, verify):
    x = torch.randn(600, 8).bfloat16()
    verdict = verify(fused(lambda x: x.tanh().mean() + 2, torch.bfloat16), x)
    assert verdict.status is Status.INCONCLUSIVE
    assert "rounding hides" in verdict.reason


PADDED = torch.where(torch.arange(ROWS) < ROWS - 3, LABELS, -100)
AWKWARD = {
    "padding": (lambda x: F.cross_entropy(x, PADDED), torch.clone),
    "positive domain": (torch.log, lambda x: x.abs() + 0.01),
    "bounded domain": (torch.acos, lambda x: 0.9 * x.tanh()),
    "pole": (torch.reciprocal, lambda x: x + 0.2 * x.sign()),
    "fast": (lambda x: (20 * x).sin(), torch.clone),
    "offset": (lambda x: F.layer_norm(x, [WIDTH]), lambda x: x + 10),
    "jumps": (lambda x: x * (x >= x.topk(8).values[:, -1:]), torch.clone),
    "ranks that swap": (lambda x: x[:, :8].topk(2).values.softmax(-1), torch.clone),
    "guarded loss": (lambda x: F.nll_loss((x.softmax(-1) + 1e-9).log(), LABELS), torch.clone),
    "masked": (lambda x: x.masked_fill(LABELS[:, None] < torch.arange(WIDTH), -1e9), torch.clone),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", AWKWARD)
def test_long_steps_raise_no_alarm_on_awkward_functions(name, dtype, fused, verify):
    formula, domain = AWKWARD[name]
    verdict = verify(fused(formula, dtype), domain(inputs(0, torch.float32)).to(dtype))
    assert verdict.faults == []
    may_be_undecided = (
        name in ("jumps", "ranks that swap", "guarded loss") and dtype is torch.bfloat16
    )
    assert verdict.status is Status.VERIFIED or may_be_undecided, verdict.reason


def tf32(x):
    return x + ((x.detach().view(torch.int32) & -8192).view(torch.float32) - x.detach())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("size", [0.0, RESOLUTION, -2.0])
def test_operands_rounded_to_ten_bits_are_noise_and_no_quantiser(size, seed, fused, verify):
    weight = torch.randn(WIDTH, WIDTH) / 7
    for formula in (
        lambda x: tf32(x).tanh(),
        lambda x: tf32((tf32(x) @ weight).softmax(-1)) @ weight,
    ):
        function = fused(formula, torch.float32, scaled(..., size))
        verdict = verify(function, inputs(seed, torch.float32))
        assert verdict.status is (Status.FAILED if size else Status.VERIFIED), verdict.reason


def test_rounding_in_backward_alone_is_noise(fused, verify):
    function = fused(torch.tanh, torch.float32, lambda gradient: gradient.bfloat16().float())
    assert verify(function, inputs(0, torch.float32)).status is Status.VERIFIED
