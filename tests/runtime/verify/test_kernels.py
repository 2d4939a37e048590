"""Fused and hand-written kernels, which on a GPU are other code than on a CPU."""

import pytest
import torch
import torch.nn.functional as F


@pytest.mark.parametrize("used", [0, 1])
def test_an_lstm_cell_with_an_unused_output(used, device, trace_call):
    cell = torch.nn.LSTMCell(8, 16, device=device)
    report = trace_call(lambda x: cell(x)[used], torch.randn(4, 8, device=device))
    assert (report.findings, report.summary["reasons"]) == ([], [])


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_bfloat16_attention(dropout, device, trace_call):
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, dropout_p=dropout, is_causal=True)

    report = trace_call(attend, *torch.randn(3, 2, 4, 32, 16, dtype=torch.bfloat16, device=device))
    assert (report.findings, report.summary["reasons"]) == ([], [])


TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def square(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, at < count).to(tl.float32)
    tl.store(target + at, x * x, at < count)

@triton.jit
def square_backward(source, incoming, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, grad = tl.load(source + at, at < count), tl.load(incoming + at, at < count)
    tl.store(target + at, {factor} * x.to(tl.float32) * grad.to(tl.float32), at < count)

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        out = torch.empty_like(x)
        square[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), 256)
        return out

    @staticmethod
    def backward(ctx, grad):
        (x,), grad = ctx.saved_tensors, grad.contiguous()
        out = torch.empty_like(x)
        square_backward[(triton.cdiv(x.numel(), 256),)](x, grad, out, x.numel(), 256)
        return out

Square.apply(torch.randn(1000, device="cuda", requires_grad=True)).sin().sum().backward()
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(("factor", "codes"), [(2.0, []), (2.1, ["GL501"])])
def test_a_triton_kernel(factor, codes, trace_source):
    pytest.importorskip("triton")
    report = trace_source(TRITON.format(factor=factor))
    assert ([finding.code for finding in report.findings], report.summary["reasons"]) == (codes, [])
