"""Correct code that fools a naive finite-difference check must be verified, in silence."""

import pytest
import torch
import torch.nn.functional as F


def in_place_on_views(x):
    y = x * 2
    y[0] = x[2].sin()
    y[1:].add_(x[:-1]).relu_()
    return y.t() + 1


def masked_attention(x):
    future = torch.ones_like(x, dtype=torch.bool).triu(1)
    soft = (x @ x.T).masked_fill(future, -torch.inf).softmax(-1)
    return soft + (x + future * -1e9).softmax(-1) + (x + future * torch.finfo(x.dtype).min).exp()


def tokens(x):
    return torch.tensor([0, 1, 1, 3], device=x.device)


def running_statistics(x):
    mean, variance = x.new_zeros(4), x.new_ones(4)
    return F.batch_norm(x + x[0], mean, variance, training=True)


def ctc(x):
    log_probs = x[:, None].log_softmax(-1)
    return F.ctc_loss(log_probs, tokens(x)[None, 2:], [4], [2])


def from_a_factor(x):
    lower = torch.linalg.cholesky(x @ x.T + torch.eye(4, device=x.device))
    return torch.cholesky_solve(x, lower) + torch.cholesky_inverse(lower.mT, upper=True)


HEALTHY = {
    "ties": lambda x: F.max_pool2d((x.round() * 0 + x.relu())[None], 2),
    "all tied": lambda x: (x - x.detach()).amax() + (x - x.detach()).sort().values,
    "median of ties": lambda x: (x - x.detach())[:3].median(0).values,
    "on the kink": lambda x: (x - x.detach()).abs(),
    "dropout": lambda x: F.dropout(x, 0.5),
    "running statistics": running_statistics,
    "in place on views": in_place_on_views,
    "infinite masks": masked_attention,
    "overlapping": lambda x: x.flatten().unfold(0, 4, 1).square() + x[0].expand(13, 4).exp(),
    "zero-dimensional": lambda x: x[0, 0].exp() * x.sum(),
    "same tensor twice": lambda x: x * x + x @ x,
    "one output feeds another": lambda x: torch.nn.LSTMCell(4, 3, device=x.device)(x),
    "complex": lambda x: torch.fft.fft(torch.complex(x, x.cos())).conj() * 1j,
    "sparse": lambda x: torch.sparse.mm(x.relu().to_sparse(), x),
    "casts": lambda x: x.half().float().bfloat16().to(torch.float64).square(),
    "padding row": lambda x: F.embedding(tokens(x), x, padding_idx=1, scale_grad_by_freq=True),
    "cholesky": lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(4, device=x.device)),
    "from a factor": from_a_factor,
    "pinv": lambda x: torch.linalg.pinv(x[:2]),
    "eigh": lambda x: torch.linalg.eigh(x + x.T).eigenvectors.abs(),
    "ctc": ctc,
    "saturated": lambda x: (30 * x).tanh() + (200 * x).softmax(-1),
    "steps": lambda x: x.floor() + x.sign() * x,
    "empty": lambda x: torch.cat([x[:0].exp(), x]),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_is_verified(name, device, trace_call):
    # The same numbers on every device: some saturate a softmax until rounding is all that is left.
    report = trace_call(HEALTHY[name], torch.randn(4, 4).to(device))
    assert report.failing() == []
    assert report.summary["reasons"] == []
    assert report.summary["verified"] == report.summary["nodes"] > 0


def test_a_by_design_estimator_is_counted_but_not_reported(device, trace_call):
    report = trace_call(lambda x: F.gumbel_softmax(x, hard=True), torch.randn(4, 4, device=device))
    assert report.findings == []
    assert report.summary["surrogate"] == report.summary["nodes"]
