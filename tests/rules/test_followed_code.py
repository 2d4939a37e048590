"""Each operation and idiom that the static pass models, held against what torch really does.

Every case is a right Function, by `gradcheck`. gradlint must pass it, and must measure the factor
when its gradient is doubled, which it can do only if it has followed all of the code.
"""

import textwrap

import pytest

from gradlint.core.findings import Severity
from gradlint.static import check_file

torch = pytest.importorskip("torch")

TEMPLATE = """
import contextlib
import math
import numpy as np
import torch
import torch.nn.functional as F

def times(t, by=1, *, sign=1, **unused):
    return t * by * sign

class Maths:
    @classmethod
    def triple(cls, t):
        return t * 3

class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
{forward}
        return y

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
{backward}
        return dx{fault}
"""

SIGMOID, CENTRED = "x.sigmoid()", "(x - x.mean(1, keepdim=True))"
TANH = "(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()"
ROWS = "torch.arange(x.shape[0])"

# Forward's result, and the gradient of `x`.
OPERATIONS = [
    ("F.softplus(x, beta=2)", "g * (2 * x).sigmoid()"),
    ("F.softplus(x, 1, 0.5)", f"g * torch.where(x > 0.5, 1.0, {SIGMOID})"),
    ("F.logsigmoid(x)", f"g * (1 - {SIGMOID})"),
    ("F.mish(x)", f"g * ((t := F.softplus(x).tanh()) + x * (1 - t * t) * {SIGMOID})"),
    (
        "F.gelu(x)",
        "g * ((1 + (x / 2**0.5).erf()) / 2 + x * (-x * x / 2).exp() / (2 * torch.pi) ** 0.5)",
    ),
    (
        "F.gelu(x, approximate='tanh')",
        f"g * (1 + (t := {TANH}) + x * (1 - t * t) * (2 / math.pi) ** 0.5"
        " * (1 + 3 * 0.044715 * x * x)) / 2",
    ),
    ("F.leaky_relu(x * 1, 0.2, inplace=True)", "g.where(x > 0, g * 0.2)"),
    ("torch.sin(input=+x)", "g * x.cos()"),
    ("x.var(1, keepdim=True)", f"g * 2 * {CENTRED} / (x.size(1) - 1)"),
    ("x.var(1, False, True)", f"g * 2 * {CENTRED} / x.size(1)"),
    (
        "x.std(dim=1, correction=0, keepdim=True)",
        f"g * {CENTRED} / x.size(1) / {CENTRED}.square().mean(1, keepdim=True).sqrt()",
    ),
    ("x * x.max()", "g * x.max() + (g * x).sum() * (x == x.amax())"),
    ("F.mse_loss(x, x.sin())", "g * 2 * (x - x.sin()) * (1 - x.cos()) / x.numel()"),
    ("F.mse_loss(x, -x, reduction='sum')", "g * 8 * x"),
    ("F.linear(x, x)", "(g + g.t()) @ x"),
    ("F.linear(x, x, x.sum(1))", "(g + g.t()) @ x + g.sum(0)[:, None]"),
    ("torch.outer(x.sum(1), x.sum(0))", "(g @ x.sum(0))[:, None] + x.sum(1) @ g"),
    ("x.square().sum(1, keepdim=True).squeeze(1)", "2 * x * g.unsqueeze(1)"),
    ("x.square().sum(0, keepdim=True).squeeze()", "2 * x * g"),
    ("x.t().flatten().sin()", "g.view(x.t().shape).t() * x.cos()"),
    ("x.sin().view(x.shape[:1] + x.shape[1:])", "g * x.cos()"),
    (f"x.sin().index_add(0, {ROWS}.flip(0), x)", "g * x.cos() + g.flip(0)"),
    (f"x.sin().index_add(1, {ROWS} * 0, x)", f"g * x.cos() + g.t()[{ROWS} * 0].t()"),
    ("x * torch.full_like(x, 3)", "g * x.clone().fill_(3)"),
    ("x.sin() + (x * 5).zero_()", "g * x.cos()"),
]

# Ways to set `y` to three times `x`.
IDIOMS = [
    "y: torch.Tensor\nk: int = 3\ny = x * k",
    "rows, columns = x.shape\ny = x * 3 * rows / len(x)",
    "*_, columns = x.shape\ny = x * 3 * columns / x.size(-1)",
    "first, *middle, last = 1, 2, 3, 4\ny = x * middle[1] * first",
    "y = x * (1, 2, 3, 4)[1:][::-1][1]",
    "ks = [1, 2]\nks[-1] = 3\ny = x * ks[1]",
    "ks = alias = [1]\nks += [3]\ny = x * alias[-1]",
    "y = sum([x, x * 2])",
    "y = sum((x, x), x)",
    "y = sum([t * k for t, k in zip((x, x), (1, 2, 4))])",
    "y = sum(x * i for i, _ in enumerate((5, 6, 7)))",
    "y = x * list(reversed((3, 4)))[1]",
    "y = sum(x * k for k in range(4) if k != 3)",
    "y = sum(x * j for i in (1, 2) for j in range(i + 1) if j < 2) + x",
    "y = x * float(3)",
    "k = None\ny = x * (2 if isinstance(k, torch.Tensor) else 3)",
    "is_off = not 1\ny = x * (2 if is_off else 3)",
    "k = 5\ny = x * (2 if 6 < k < 9 else 3)",
    "flag = True\ny = x * (3 if flag is True else 2)",
    "k = None\ny = x * (3 if k is None and x.sin() is not None else 2)",
    "for k in (1, 3, 5):\n    if k > 2:\n        break\nelse:\n    k = 7\ny = x * k",
    "for k in (1, 2):\n    pass\nelse:\n    k = 3\ny = x * k",
    "def pick():\n    for k in (3, 4):\n        return k\n    return 5\ny = x * pick()",
    "match 3:\n    case 1 | 2:\n        k = 1\n    case other:\n        k = other\ny = x * k",
    "try:\n    k = 1\nexcept OSError:\n    k = 9\nelse:\n    k += 1\nfinally:\n    y = x * k + x",
    "def pick():\n    try:\n        return 2\n    finally:\n        return 3\ny = x * pick()",
    "with contextlib.nullcontext() as manager:\n    y = x * 3",
    "if x.is_floating_point():\n    y = x * 3\nelse:\n    raise TypeError",
    "import torch.nn.functional as nn\ny = (nn.relu(x) - nn.relu(-x)) * 3",
    "import torch.nn\ny = torch.mul(x, 3)",
    "y = (lambda t, k=3: t * k)(x)",
    "y = x * 3 if x.requires_grad else x + x + x",
    "y = times(x, sign=-1, by=-3, note=None)",
    "y = Maths.triple(x)",
    "setattr(ctx, 'k', 3)\ny = x * ctx.k",
    "ctx.k = 3\ny = x * getattr(ctx, 'k', 2)",
    "ctx.k = 3\ny = x * (ctx.k if hasattr(ctx, 'k') else 2)",
]

# More such ways, which are not followed. A guess at any of them would make a false alarm.
UNFOLLOWED = [
    "y = x * getattr(ctx, 'k', 3)",
    "y = x * getattr(math, 'k', 3)",
    "y = times(x, **{'by': 3})",
    "y = x * {k: k + 1 for k in (1, 2)}[2]",
    "y = x * (1, 2, 3)[x.dim() :][0]",
    "try:\n    raise KeyError\nexcept KeyError:\n    y = x * 3",
    "try:\n    k = 1 / 0\nexcept ArithmeticError:\n    k = 3\ny = x * k",
    "k = 2\ndef bump():\n    nonlocal k\n    k = 3\nbump()\ny = x * k",
    "def ks():\n    yield 3\ny = x * next(ks())",
    "class Local:\n    k = 3\ny = x * Local.k",
    "match (3,):\n    case [k]:\n        y = x * k",
    "def f(k):\n    while k := k + 1:\n        if k > 1:\n            return k\ny = x * f(2)",
    "from torch import mul as add\ny = add(x, 3)",
    "y = torch.einsum('...i,...i->...i', x, torch.full_like(x, 3))",
    "y = 3 * x + 0 * x.norm(3)",
    "y = x * 3 + torch.div(x, 1e9, rounding_mode='trunc')",
    "y = (x * 2).clone()\ny.data = x * 3",
    "ctx.k = 0\nfor _ in range(x.dim() + 1):\n    ctx.k = ctx.k + 1\ny = x * ctx.k",
    "ctx.k = 2\nctx.__dict__.update(k=3)\ny = x * vars(ctx)['k']",
    "y = x * 2\nfor part, row in zip(y.unbind(), x.unbind()):\n    part += row",
    "y = x * 2\nnp.multiply(x.detach().numpy(), 3, out=y.numpy())",
    "y = (x * 3).view(*x.shape[:1], -1)",
    "y, at = x * 2, x.new_empty(0).long()\ntorch.max(torch.stack([x * 3] * 2), 0, out=(y, at))",
    "try:\n    y = times(x, 2, 1)\nexcept TypeError:\n    y = x * 3",
    "try:\n    y = Maths.triple(x, by=2) / 3\nexcept TypeError:\n    y = x * 3",
    "try:\n    y = times()\nexcept TypeError:\n    y = x * 3",
    "try:\n    assert 0\n    y = x\nexcept AssertionError:\n    y = x * 3",
    "y = x * torch.tensor((3.0, 3.0, 3.0))",
]


def written(forward, backward, fault=""):
    forward, backward = (textwrap.indent(each, " " * 8) for each in (forward, backward))
    return TEMPLATE.format(forward=forward, backward=backward, fault=fault)


@pytest.fixture
def found(tmp_path):
    def check(source):
        (tmp_path / "op.py").write_text(source)
        findings = check_file(str(tmp_path / "op.py"))
        return [each for each in findings if each.severity is not Severity.NOTE]

    return check


def assert_is_right(source):
    namespace = {}
    exec(source, namespace)
    x = torch.randn(3, 3, dtype=torch.double, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(namespace["Op"].apply, x.requires_grad_())


@pytest.mark.parametrize(
    ("forward", "backward"),
    [(f"y = {result}", f"dx = {gradient}") for result, gradient in OPERATIONS]
    + [(idiom, "dx = g * 3") for idiom in IDIOMS],
)
def test_a_right_gradient_passes_and_its_double_fails(found, forward, backward):
    assert_is_right(written(forward, backward))
    assert found(written(forward, backward)) == []
    (finding,) = found(written(forward, backward, fault=" * 2"))
    assert "returns 2 times" in finding.message


@pytest.mark.parametrize("forward", UNFOLLOWED)
def test_what_is_not_followed_is_not_blamed(found, forward):
    assert_is_right(source := written(forward, "dx = g * 3"))
    assert found(source) == []
