"""A bad index or probability must raise before it reaches a kernel, and a good one must pass."""

import pytest
import torch
from torch import tensor
from torch.nn import functional as F

from gradlint.runtime.replay.isolation import guarding_device

NAN = float("nan")
# What to run, given the table 0.1 ... 0.6 of shape (2, 3); a value that fits; values that do not.
KERNELS = {
    "cross entropy": (lambda t, v: F.binary_cross_entropy(v, t[0, :1]), 1.0, [1.001, -0.1, NAN]),
    "its target": (lambda t, v: F.binary_cross_entropy(t[0, :1], v), 0.0, [1.001]),
    "bernoulli": (lambda t, v: torch.bernoulli(v), 1.0, [1.001, -0.1, NAN]),
    "bernoulli_": (lambda t, v: (t[0, :1] + 7).bernoulli_(v), 0.0, [2.0]),
    "poisson": (lambda t, v: torch.poisson(v), 0.0, [-0.1, NAN]),
    "multinomial": (lambda t, v: v.multinomial(1), 3.0, [0.0, -1.0, NAN, float("inf")]),
    "gather": (lambda t, v: t.gather(1, v[None]), 2, [3, -1]),
    "scatter": (lambda t, v: t.scatter_(0, v[None], 1.0), 1, [2, -1]),
    "scatter_add": (lambda t, v: t.scatter_add(-1, v[None], t), 2, [3]),
    "index_select": (lambda t, v: t.index_select(1, v), 2, [3, -1]),
    "index_add": (lambda t, v: t.index_add(0, v, t[:1]), 1, [2]),
    "index_fill": (lambda t, v: t.index_fill(0, v, 1), -2, [2, -3]),
    "index": (lambda t, v: t[:, v], -3, [3, -4]),
    "after a mask": (lambda t, v: t.expand(2, 2, 3)[t[:, :2] > 0, v], 2, [3]),
    "assignment": (lambda t, v: t.__setitem__(v, t[0] + 1), -2, [2]),
    "take": (lambda t, v: t.take(v), -6, [6, -7]),
    "embedding": (lambda t, v: F.embedding(v, t), 1, [2, -1]),
    "bags": (lambda t, v: F.embedding_bag(v[None], t), 1, [2]),
    "classes": (lambda t, v: F.cross_entropy(t[:1], v), -100, [3, -1]),
    "one sample": (lambda t, v: F.nll_loss(t[0], v[0]), 2, [3]),
    "margin": (lambda t, v: F.multi_margin_loss(t[:1], v), 2, [3]),
    "masked_scatter": (lambda t, v: t.masked_scatter(t < v, t[0]), 0.35, [0.45]),
    "unpool": (lambda t, v: F.max_unpool1d(t[:1, :1], v[None], 2), 1, [2]),
    "repeats": (lambda t, v: torch.repeat_interleave(v, output_size=2), 2, [3, -1]),
    "assertion": (lambda t, v: torch._assert_async(v), 1, [0]),
}


@pytest.mark.parametrize(("kernel", "good", "bad"), KERNELS.values(), ids=KERNELS)
def test_only_values_that_the_kernel_rejects_are_refused(kernel, good, bad, device):
    def run(value):
        table = torch.arange(1, 7, device=device).view(2, 3) / 10
        with guarding_device():
            kernel(table, tensor([value], device=device))

    run(good)
    for value in bad:
        with pytest.raises(ValueError, match="out of its range"):
            run(value)


def sample(p):
    return torch.bernoulli(p)


def look_up(x):
    return torch.linspace(0, 1, 9, device=x.device).gather(0, (8 * x).long()) + x


@torch.library.custom_op("device_asserts::look_up", mutates_args=())
def look_up_op(x: torch.Tensor) -> torch.Tensor:
    return look_up(x)


look_up_op.register_autograd(lambda ctx, grad: grad)


@pytest.mark.parametrize("explore", [False, True])
@pytest.mark.parametrize("forward", [sample, look_up, look_up_op])
def test_a_function_at_the_edge_of_its_range_leaves_the_device_working(
    forward, explore, function, trace_call, device
):
    apply = forward if forward is look_up_op else function(forward, lambda grad, x: grad)
    report = trace_call(apply, tensor([0.0, 0.3, 0.6, 1.0], device=device), explore=explore)
    assert not report.failing()
    assert torch.ones(1, device=device).add(1).item() == 2


def test_a_saturated_probability_leaves_the_device_working(trace_call, device):
    target = tensor([0.0, 1.0, 1.0], device=device)
    probabilities = tensor([0.0, 0.4, 1.0], device=device)
    report = trace_call(lambda p: F.binary_cross_entropy(p, target), probabilities)
    assert not report.failing()
    assert target.sum().item() == 2
