"""Cuts that cost a parameter a part of its gradient, beside the constants that are meant."""

import pytest
import torch
from torch import nn

import gradlint
from gradlint.output.html.cuts import cuts_sections
from gradlint.output.html.markup import serialised

SCRIPT = """\
import numpy as np, torch.nn.functional as F
from torch.distributions import Bernoulli, Normal
from torch.utils.checkpoint import checkpoint
first, last, other = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 8)
frozen = nn.Linear(8, 8).requires_grad_(False)
opt = torch.optim.SGD([*first.parameters(), *last.parameters()], 0.01)
state, kept = torch.zeros(8), []
def head(h):
    return (last(h) - 1).square().mean()
for n in range(3):
    x = torch.randn(16, 4)
    h = first(x)
    {body}
    opt.zero_grad(); loss.backward(); opt.step()
"""


def script(*body):
    return SCRIPT.format(body="\n    ".join(body))


# A part of the line that is blamed, and the program.
SLIPS = {
    "statistics from .data": (".data", script("loss = head(h / h.data.std(1, keepdim=True))")),
    ".data of a statistic": (".data", script("loss = head(h - h.mean(0).data)")),
    "a number": (".item", script("loss = head(h / h.std().item())")),
    "a rewrap": ("tensor", script("loss = head(h + torch.tensor(h.tanh()))")),
    "an array": (
        "numpy()",
        script("a = np.tanh(h.detach().cpu().numpy())", "loss = head(h * torch.tensor(a))"),
    ),
    "a list": (
        "tolist",
        script("rows = h.tolist()", "loss = head(torch.cat([h, torch.tensor(rows)]))"),
    ),
    "a residual prediction": (
        "numpy()",
        script(
            "h = last(h); a = np.tanh(h.detach().numpy())",
            "loss = F.mse_loss(h + torch.from_numpy(a), torch.ones(16, 8))",
        ),
    ),
    "a frozen block on a view": (
        "no_grad",
        script(
            "with torch.no_grad(): u = frozen(h.view(4, 4, 8))", "loss = head(h + u.view(16, 8))"
        ),
    ),
    "a perceptual term": (
        "no_grad",
        script("with torch.no_grad(): f = frozen(h)", "loss = head(h) + f.square().mean()"),
    ),
    "a tied weight": (".data", script("loss = F.linear(last(h), first.weight.data.T).sum()")),
    "a sample with its entropy": (
        "sample",
        script("q = Normal(h, 1.0); z = q.sample()", "loss = head(z) + 0.1 * q.log_prob(z).mean()"),
    ),
    "a checkpoint that returns a list": (
        "checkpoint(",
        script(
            "(u,) = checkpoint(lambda t: [t.sin()], h, use_reentrant=True)", "loss = head(h + u)"
        ),
    ),
}
CONSTANTS = {
    "detach": script("loss = head(h / h.detach().std())"),
    "a target": script("y = last(h)", "loss = (y[:-1] - 0.9 * y.data[1:]).square().mean()"),
    "a second view": script(
        "loss = -F.cosine_similarity(last(h), first(x + 1).data).mean()",
    ),
    "a focal weight": script(
        "p = last(h).softmax(1)", "loss = -((1 - p.data) ** 2 * p.log()).mean()"
    ),
    "a loss's weight": script("loss = head(h)", "loss = loss / loss.item() + loss / loss.data"),
    "a shift that cancels": script("loss = head((h - h.data.mean(1, keepdim=True)).softmax(1))"),
    "a maximum": script("loss = head(h / h.data.abs().max() + h / h.max().item())"),
    "a mask": script("loss = head(h * (h.data > 0).float())"),
    "a mask through NumPy": script(
        "m = (h.detach().numpy() > 0).astype('float32')", "loss = head(h * torch.from_numpy(m))"
    ),
    "a pass-through": script("loss = head(h + (h.clamp(-0.1, 0.1) - h).data)"),
    "a pass-through around a codec": script(
        "with torch.no_grad(): d = frozen(h) - h", "loss = head(h + d)"
    ),
    "a running mean in place": script(
        "state.mul_(0.5).add_(h.data.mean(0))", "loss = head(h - state.clone())"
    ),
    "a running mean": script("state = 0.5 * state + h.data.mean(0)", "loss = head(h - state)"),
    "a truncated recurrence": script(
        "h = last(h).tanh()", "loss = h.sum() + last(h.data + first(x)).sum()"
    ),
    "an online probe": script(
        "with torch.no_grad(): f = F.normalize(h)", "loss = h.square().mean() + head(f)"
    ),
    "a teacher on shared features": script(
        "with torch.no_grad(): t = frozen(h)", "loss = F.mse_loss(last(h), t)"
    ),
    "a reward model": script(
        "with torch.no_grad(): r = frozen(h).sum(1)", "loss = (last(h).sum(1) * r).mean()"
    ),
    "a fixed point": script(
        "with torch.no_grad(): z = last(last(h) + h)", "loss = (last(z) + h).square().mean()"
    ),
    "a score function with a critic": script(
        "q = Normal(h, 1.0); a = q.sample()",
        "loss = (q.log_prob(a).sum(1) * torch.randn(16)).mean() + head(a)",
    ),
    "a discrete sample under a fixed prior": script(
        "q = Bernoulli(logits=h); z = q.sample(); score = q.log_prob(z).sum(1)",
        "prior = Bernoulli(torch.full((16, 8), 0.3)).log_prob(z).sum()",
        "loss = head(z) - prior + (score * head(z).detach()).sum()",
    ),
    "a replayed batch": script(
        "kept.append(first(x).data)", "loss = head(torch.cat([h, *kept[:-1]]))"
    ),
    "features that are logged": script(
        "kept.append(h.detach().numpy())",
        "loss = head(h + torch.from_numpy(np.random.rand(16, 8).astype('float32')))",
    ),
    "advantages through NumPy": script(
        "v = last(h)[:, 0]; a = np.cumsum(v.detach().numpy())",
        "loss = (h[:, 0] * torch.from_numpy(a)).mean() + v.square().mean()",
    ),
    "a gradient reversal": script("loss = head(2 * h.detach() - h)"),
    "a right pass-through": script("loss = head(h.sign().detach() - h.detach() + h)"),
    "a pull towards the sign": script(
        "loss = head(h) + (h.sign().detach() - h / 9).square().sum()"
    ),
}


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_is_found_at_its_line(name, trace_source):
    text, source = SLIPS[name]
    (finding,) = trace_source(source, time_budget=0).failing()
    assert finding.code == "GL630", finding.message
    assert text in source.splitlines()[finding.line - 1]
    assert finding.evidence["parameters"]


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_that_is_meant_is_silent(name, trace_source):
    assert [each.message for each in trace_source(CONSTANTS[name], time_budget=0).findings] == []


@pytest.mark.parametrize(
    "estimator",
    [
        "h.round().detach() + h.detach() - h",
        "(h.sign() + h).detach() - h",
        "F.one_hot(h.argmax(1), 8) - (soft := h.softmax(1)) + soft.detach()",
    ],
)
def test_a_pass_through_of_the_wrong_sign(estimator, trace_source):
    (finding,) = trace_source(script(f"loss = head({estimator})"), time_budget=0).failing()
    assert (finding.code, finding.evidence["slope"]) == ("GL631", -1)


def test_the_lost_share_is_that_of_the_uncut_program(device):
    first, last = nn.Linear(4, 8).to(device), nn.Linear(8, 1).to(device)
    x = torch.randn(16, 4).to(device)

    def gradient_at_hidden(cut):
        hidden = first(x)
        hidden.retain_grad()
        last(hidden + cut(hidden).sin().cumsum(1)).square().sum().backward()
        return hidden.grad

    whole = gradient_at_hidden(lambda each: each)
    with gradlint.trace() as report:
        part = gradient_at_hidden(lambda each: each.data)
    (finding,) = report.findings
    expected = float((whole - part).norm() / part.norm())
    assert finding.evidence["lost_share"] == pytest.approx(expected, rel=1e-3)


def test_a_cut_that_is_meant_is_listed(run_trace):
    source = "import torch\nfrom torch import nn\n" + CONSTANTS["detach"]
    traced = run_trace(source, "--verbose")
    (cut,) = traced.summary["partial_cuts"]
    assert "detach" in source.splitlines()[cut["line"] - 1]
    assert (cut["parameters"], traced.status) == (["weight", "bias"], 0)
    assert f"train.py:{cut['line']}: `Tensor.detach` cuts the graph" in traced.stderr


def test_the_ops_of_a_subclass_that_wraps_a_tensor_are_verified():
    class Tagged(torch.Tensor):
        def __new__(cls, inner):
            shell = inner.as_subclass(cls)
            shell.inner = inner
            return shell

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = func(*(getattr(each, "inner", each) for each in args), **(kwargs or {}))
            return cls(result) if isinstance(result, torch.Tensor) else result

    with gradlint.trace() as report:
        Tagged(nn.Linear(3, 3)(torch.randn(2, 3))).tanh().sum().backward()
    assert report.summary["verified"] == report.summary["nodes"] > 2


def test_the_page_lists_the_cuts_as_text():
    cut = {"path": "<b>.py", "line": 3, "how": "`detach` cuts the graph", "parameters": ["w"]}
    (section,) = cuts_sections({"partial_cuts": [cut]})
    assert "&lt;b&gt;.py:3" in serialised(section)
    assert cuts_sections({"partial_cuts": []}) == []
