"""A large call is proved in pieces, and a fault in any of them is still seen."""

import pytest
import torch
import torch.nn.functional as F

import gradlint
from gradlint.runtime.record import memory_budget
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.replay import relocation, splitting
from gradlint.runtime.verify.checks import direct

TOKENS = torch.arange(60) * 7 % 50
LABELS = TOKENS.masked_fill(torch.arange(60) < 25, -100)
WEIGHTS = torch.linspace(0.1, 2, 50)
SOFT = torch.arange(3000.0).view(60, 50).sin().softmax(1)
OPS = {
    "wide linear": (F.linear, [(2, 4, 8), (300, 8), (300,)]),
    "tall linear": (F.linear, [(150, 2, 8), (8, 8), (8,)]),
    "addmm": (torch.addmm, [(300,), (6, 8), (8, 300)]),
    "matmul": (torch.matmul, [(20, 1, 6, 8), (3, 8, 6)]),
    "embedding": (lambda w: F.embedding(TOKENS, w, padding_idx=7), [(50, 41)]),
    "softmax": (lambda x: x.softmax(0), [(30, 70)]),
    "mean loss": (lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1), [(60, 50)]),
    "weighted loss": (lambda x: F.cross_entropy(x, LABELS, WEIGHTS.to(x.dtype)), [(60, 50)]),
    "soft loss": (lambda x: F.cross_entropy(x, SOFT), [(60, 50)]),
    "each loss": (lambda x: F.nll_loss(x, TOKENS, reduction="none"), [(60, 50)]),
    "broadcast": (torch.mul, [(70, 30), (30,)]),
    "convolution": (F.conv2d, [(21, 2, 6, 6), (3, 2, 3, 3)]),
    "attention": (F.scaled_dot_product_attention, [(11, 2, 6, 4)] * 3),
}


@pytest.fixture(autouse=True)
def room_for_pieces_only(monkeypatch):
    monkeypatch.setattr(splitting, "HOST_PIECE", 400)
    monkeypatch.setattr(direct, "_LARGE_CALL", 0)
    monkeypatch.setattr(relocation, "_LEAST_ASKED_FOR", 0)
    monkeypatch.setattr(memory_budget, "free_and_total", lambda device: (48 * 1000, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", OPS)
def test_a_call_that_does_not_fit_is_verified(name, dtype, trace_call):
    op, shapes = OPS[name]
    report = trace_call(op, *(torch.randn(shape, dtype=dtype) for shape in shapes))
    assert report.summary["verified"] > 0
    assert (report.summary["skipped"], report.summary["inconclusive"]) == (0, 0)


@pytest.mark.parametrize("name", OPS)
def test_a_real_gradient_that_is_wrong_at_one_end_is_not_verified(name, trace_call, monkeypatch):
    op, shapes = OPS[name]
    sent = BackwardObserver._sent

    def spoilt(watch, owner, outgoing, incoming):
        outgoing = list(outgoing)
        for slot in (slot for slot, index in owner.to_inputs.items() if index == victim):
            outgoing[slot] = outgoing[slot].clone(memory_format=torch.contiguous_format)
            outgoing[slot].view(-1)[-50:] *= 1.5
        sent(watch, owner, outgoing, incoming)

    monkeypatch.setattr(BackwardObserver, "_sent", spoilt)
    for position in range(len(shapes)):
        victim = position + (name == "embedding")
        assert trace_call(op, *map(torch.randn, shapes)).summary["verified"] == 0


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize(("factor", "verified"), [(1.0, 1), (1.002, 0)])
def test_a_formula_that_is_off_by_less_than_bfloat16_rounds(factor, verified, trace_call):
    def backward(gradient, output):
        return factor * gradient * (1 - output * output)

    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl("tanh_backward", backward, "CPU")
        report = trace_call(torch.tanh, torch.randn(70, 30, dtype=torch.bfloat16))
    finally:
        library._destroy()
    assert report.summary["verified"] == verified


def test_a_call_that_cannot_be_split_is_skipped_with_the_reason():
    x = torch.randn(3000, requires_grad=True)
    with gradlint.trace() as report:
        x.cumsum(0).backward(torch.randn(3000))
    assert (report.summary["skipped"], report.summary["verified"]) == (1, 0)
    assert "too little memory" in report.summary["reasons"][0]["reason"]
