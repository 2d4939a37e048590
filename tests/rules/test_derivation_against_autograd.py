"""Generated Functions: gradlint fails exactly those whose gradient autograd finds wrong."""

import functools
import random
import re
from unittest import mock

import pytest

from gradlint.core.findings import Severity
from gradlint.static import check_file

torch = pytest.importorskip("torch")

# A step of forward from `{x}`, and the step of backward that takes `g` back over it.
STEPS = [
    ("{x}.sin()", "g * {x}.cos()"),
    ("{x}.tanh()", "g * (1 - {x}.tanh() ** 2)"),
    ("torch.sigmoid({x})", "g * {x}.sigmoid() * (1 - {x}.sigmoid())"),
    ("{x} * 1.5 - 2", "1.5 * g"),
    ("({x}.square() + 1).log()", "2 * g * {x} / ({x} * {x} + 1)"),
    ("torch.where({x} > 0, {x}, 0.25 * {x})", "torch.where({x} > 0, g, g / 4)"),
    ("{x}.softmax(-1)", "{x}.softmax(-1) * (g - (g * {x}.softmax(-1)).sum(-1, keepdim=True))"),
    ("{x} - {x}.mean(0, keepdim=True)", "g - g.mean(0, keepdim=True)"),
    ("{x}.cumsum(1)", "g.flip(1).cumsum(1).flip(1)"),
    ("{x}.tril() + {x}", "g + g.tril()"),
    ("{x} @ {x}.t() / 8", "(g + g.t()) @ {x} / 8"),
    ("torch.einsum('ij,jk->ik', {x}, {x}) / 8", "(g @ {x}.t() + {x}.t() @ g) / 8"),
    ("torch.from_numpy(np.sin({x}.detach().numpy()))", "g * {x}.cos()"),
]
FAULTS = ["g", "-({})", "2 * ({})", "({}) * {x}", "({}).flip(0)", "({}) + g"]
TEMPLATE = """
import numpy as np
import torch

class Generated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x0):
        {forward}
        ctx.save_for_backward({saved})
        return x{last}

    @staticmethod
    def backward(ctx, g):
        {saved}, = ctx.saved_tensors
        {backward}
        return g
"""


def generate(rng):
    steps = rng.sample(STEPS, rng.randint(1, 3))
    forward = [f"x{i + 1} = " + step.format(x=f"x{i}") for i, (step, _) in enumerate(steps)]
    backward = [step.format(x=f"x{i}") for i, (_, step) in enumerate(steps)]
    if rng.random() < 0.6:
        at = rng.randrange(len(steps))
        backward[at] = rng.choice(FAULTS).format(backward[at], x=f"x{at}")
    return TEMPLATE.format(
        forward="; ".join(forward),
        saved=", ".join(f"x{i}" for i in range(len(steps))),
        last=len(steps),
        backward="; ".join(f"g = {step}" for step in reversed(backward)),
    )


def is_right(source):
    namespace = {}
    exec(source, namespace)
    points = torch.randn(4, 3, 3, dtype=torch.double, generator=torch.Generator().manual_seed(0))
    return all(
        torch.autograd.gradcheck(
            namespace["Generated"].apply, point.requires_grad_(), raise_exception=False
        )
        for point in points
    )


@pytest.mark.parametrize("seed", range(80))
def test_verdict_agrees_with_autograd(seed, tmp_path):
    source = generate(random.Random(seed))
    (tmp_path / "generated.py").write_text(source)
    findings = check_file(str(tmp_path / "generated.py"))
    assert any(each.severity is Severity.ERROR for each in findings) != is_right(source), source


WITNESS = re.compile(r": at (.*), with .*? of (.*), it is (.*), and should be (.*)")


def assert_checks_by_hand(message, source):
    """With nothing but the message's numbers: backward gives the one, and autograd the other."""
    point, incoming, got, expected = WITNESS.search(message).groups()
    namespace, name = {}, re.search(r"`(\w+)`", message)[1]
    exec(source, namespace)
    function, stated = namespace["Generated"], eval(f"dict({point})")
    weights = [torch.tensor(eval(each)).double() for each in incoming.split(" and ")]
    inputs = {
        key: value if key in ("dim", "flag") else torch.tensor(value).double().requires_grad_()
        for key, value in stated.items()
    }
    plain = functools.partial(function.forward, mock.Mock())
    for call, claimed in ((function.apply, got), (plain, expected)):
        (gradient,) = torch.autograd.grad(call(*inputs.values()), inputs[name], weights)
        assert torch.allclose(gradient, torch.tensor(eval(claimed)).double(), rtol=1e-3, atol=1e-5)
    assert got != expected


@pytest.mark.parametrize("seed", range(60))
def test_the_numbers_of_a_message_are_autograds(seed, tmp_path):
    source = generate(random.Random(seed))
    source = source.replace("torch.from_numpy(np.sin(", "(torch.sin(").replace(
        ".detach().numpy()", ""
    )
    (tmp_path / "generated.py").write_text(source)
    for finding in check_file(str(tmp_path / "generated.py")):
        if finding.code == "GL102":
            assert_checks_by_hand(finding.message, source)
        elif finding.code == "GL101":
            namespace, x = {}, torch.linspace(-1, 2, 9).double().view(3, 3).requires_grad_()
            exec(source, namespace)
            function, weight = namespace["Generated"], x.detach().cos()
            (got,) = torch.autograd.grad(function.apply(x), x, weight)
            (true,) = torch.autograd.grad(function.forward(mock.Mock(), x), x, weight)
            factor = float(re.search(r"returns (\S+) times", finding.message)[1])
            assert torch.allclose(got, factor * true, rtol=1e-4), source


def written(folder, inputs, forward, backward, incoming="g"):
    source = (
        "import torch\nclass Generated(torch.autograd.Function):\n"
        f"    @staticmethod\n    def forward(ctx, {inputs}):\n"
        f"        ctx.kept = {inputs}\n        return {forward}\n"
        f"    @staticmethod\n    def backward(ctx, {incoming}):\n"
        f"        {inputs} = ctx.kept\n        return {backward}\n"
    )
    (folder / "generated.py").write_text(source)
    (finding,) = [f for f in check_file(str(folder / "generated.py")) if f.code < "GL103"]
    return finding, source


@pytest.mark.parametrize(
    "parts",
    [
        ("x", "x * x / 2", "g * (x + 1)"),
        ("x", "x.log()", "g * x"),
        ("x", "x * 2", "g * g * 2"),
        ("x", "x.clamp(-1, 1) ** 2", "g * (x.abs() < 1) * x * x"),
        ("x, p", "x ** p", "g * p * x ** p, None"),
        ("x, w", "x @ w", "g @ w, x.t() @ g"),
        ("x, dim", "x.softmax(dim)", "g * x.softmax(dim), None"),
        ("x, flag", "x.sin() if flag else x.cos()", "-g * x.sin(), None"),
        ("x", "x.sin(), x.cos()", "g * x.cos() + h * x.sin()", "g, h"),
    ],
)
def test_a_witness_states_all_that_it_depends_on(parts, tmp_path):
    finding, source = written(tmp_path, *parts)
    assert_checks_by_hand(finding.message, source)


def test_the_advised_factor_is_not_the_inverse_of_a_rounded_one(tmp_path):
    finding, _ = written(tmp_path, "x", "7 * x", "g")
    assert finding.help.startswith("multiply the gradient by 7,")
