"""Faults beside their healthy twins. `«fault|twin»` marks where the two differ."""

import re
import textwrap

import pytest

from gradlint.core.findings import Severity
from gradlint.static import check_file

TEMPLATE = """
import torch

class _Op(torch.autograd.Function):
    @staticmethod
    def forward({inputs}):
{forward}

    @staticmethod
    def backward(ctx, {incoming}):
{backward}

{rest}
"""


def op(forward, backward, rest="", inputs="ctx, x", incoming="g"):
    forward, backward = (textwrap.indent(each, " " * 8) for each in (forward, backward))
    return TEMPLATE.format(**locals())


def pair(caller):
    forward = "ctx.set_materialize_grads(False)\nreturn x * 2, x * 3"
    return op(forward, "return 2 * g + 3 * h", caller, incoming="g, h")


def starred(backward):
    return op("return sum(xs) * k", backward, inputs="ctx, k, *xs")


def saving(inputs, forward, backward):
    forward = f"ctx.save_for_backward({inputs})\n{forward}"
    return op(forward, f"{inputs} = ctx.saved_tensors\n{backward}", inputs=f"ctx, {inputs}")


SAVE, UNPACK = "ctx.save_for_backward(x)\n", "(x,) = ctx.saved_tensors\n"
NO_BACKWARD = op("return x.sin()", "return g", "_Op.apply(w).sum().backward()")
LIBRARY_OP = """
import torch

@torch.library.custom_op("a::b", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x

def backward(ctx, g):
    return g

"""

# Words of the fault's finding, and the source.
TWINS = [
    (
        "is saved, but is not a tensor",
        op("ctx.save_for_backward(«2 * x.cpu().numpy()|x.cpu()»)\nreturn x * 2", "return g * 2"),
    ),
    (
        "an output is kept",
        op("y = x.exp()\nctx.y = y.cpu()«|.clone()»\nreturn y", "return g * ctx.y"),
    ),
    (
        "`view` is called",
        op(
            "«n, m, k|n, m» = x.shape\nctx.n = n\nreturn x / 2",
            "return g.view(ctx.n, -1).view_as(g) / 2",
        ),
    ),
    (
        "is computed, and then overwritten",
        op(
            "return torch.foo(x)", "r = «torch.foo(g)|torch.empty_like(g)»\nr = g.float()\nreturn r"
        ),
    ),
    (
        "may be empty",
        op(
            "ctx.shape = x.shape\nreturn torch.foo(x)",
            "dims = [d for d, n in enumerate(ctx.shape) if n == 1]\n"
            "return g.sum(dims, keepdim=True)«| if dims else g»",
        ),
    ),
    (
        "is not the derivative",
        op(
            "ctx.k = k\nctx.save_for_backward(x)\nreturn (x + k).sin()",
            "(x,) = ctx.saved_tensors\nreturn g * (x«| + ctx.k»).cos(), None",
            inputs="ctx, x, k",
        ),
    ),
    # An offset before a logarithm may be an epsilon, unless the code shows it to be large.
    (
        "is not the derivative",
        op(
            "ctx.save_for_backward(x)\nreturn (x + k).log()",
            "(x,) = ctx.saved_tensors\nreturn g / x, None",
            inputs="ctx, x, k=«1.0|1e-8»",
        ),
    ),
    (
        "is not the derivative",
        op(
            "return torch.stack([x, 2 * x, 3 * x], -1)",
            "return g[..., 0] + «3 * g[..., 2]|2 * g[..., 1]»",
        ),
    ),
    (
        "is not the derivative",
        op(
            "y = x.inverse()\nctx.save_for_backward(y)\nreturn y",
            "(y,) = ctx.saved_tensors\nreturn -y @ g«| @ y»",
        ),
    ),
    (
        "is not the derivative",
        op(
            "n = x.norm()\nctx.save_for_backward(n)\nreturn x / n, «x.sum()|n»",
            "(n,) = ctx.saved_tensors\nreturn g / n",
            incoming="g, _",
        ),
    ),
    # A solver's implicit gradient is right only once it has converged.
    (
        "times the true gradient",
        op(
            "y = x\nfor _ in range(steps):\n    y = «y + 1|(y + x / y) / 2»\n"
            "ctx.save_for_backward(y)\nreturn y",
            "(y,) = ctx.saved_tensors\nreturn g / «2|(2 * y)», None",
            inputs="ctx, x, steps",
        ),
    ),
    (
        "times the true gradient",
        op(
            "return x * Limits.GAIN",
            "return g * 2",
            "class Limits:\n    GAIN = 3\n«|Limits.GAIN = 2»",
        ),
    ),
    (
        "is not always set",
        op("«if flag: |»ctx.k = 2\nreturn x * 2", "return g * ctx.k, None", inputs="ctx, x, flag"),
    ),
    (
        "is never set",
        op("«|ctx.k = 2\n»return x * 4", "g = g * ctx.k\nreturn g * ctx.k"),
    ),
    ("backward reads `k`", op("return x * 4", "«|k = 2\n»g = g * k\nreturn g * k")),
    (
        "backward reads `k`",
        op("return unseen(x)", "return g * k", "«|from somewhere import *»\nunseen = torch.foo"),
    ),
    (
        "the gradient of output 1 is dropped",
        op(
            "ctx.set_materialize_grads(False)\nreturn x * 2, x * 3",
            "if g is None«| and h is None»:\n    return None\n"
            "return (0 if g is None else 2 * g) + (0 if h is None else 3 * h)",
            incoming="g, h",
        ),
    ),
    ("may be None", pair("def _f(x):\n    return «_Op.apply(x)[0]|sum(_Op.apply(x))»")),
    ("may be None", pair("def _f(x):\n    y = _Op.apply(x)\n    return «y[0]|sum(y)»")),
    (
        "forward returns a list",
        op("return «[x * 2, x * 3]|x * 2, x * 3»", "return 2 * g + 3 * h", incoming="g, h"),
    ),
    ("both `backward` and `vjp`", op("return x * 2", "return g * 2", "«    vjp = backward|»")),
    (
        "there is no `backward`",
        NO_BACKWARD.replace("def backward", "def other").replace(
            "_Op.apply(w)", "(w * _Op.apply(w«|.detach()»))"
        ),
    ),
    (
        "an instance of this Function is called",
        op(
            "return x * 2",
            "return g * 2",
            "«|    def __call__(self, x): return self.apply(x)»\n_Op()(1)",
        ),
    ),
    (
        "cannot pass keywords through `custom_fwd`",
        op("return x * 2", "return g * 2", "_Op.apply(«x=|»w)").replace(
            "def forward", "@torch.amp.custom_fwd(device_type='cuda')\n    def forward"
        ),
    ),
    (
        "backward returns 1 gradient for 2 inputs",
        op("return x + 1", "return g", "«|    def symbolic(graph, x, k): ...»", "ctx, x, k"),
    ),
    (
        "`view` is called",
        op(
            "return unseen(x)", "return unseen(g.view(-1))", "from c import contiguous, unseen"
        ).replace("def backward", "«|@contiguous\n    »def backward"),
    ),
    (
        "`view` is called",
        op("return x.sin()", "«|assert g.is_contiguous()\n»return torch.foo(g.view(-1))"),
    ),
    ("`view` is called", op("return x.«sin|flatten»()", "return torch.foo(g.view(-1))")),
    ("kept as `ctx.x`", op(f"«|{SAVE}»ctx.x = x\nreturn x.sin()", "return g * ctx.x.cos()")),
    (
        "kept as `ctx.y`",
        op(
            "y = ctx.y = x.exp()\n«|ctx.mark_non_differentiable(y)\n»return y, x + 1",
            "return g * ctx.y + h",
            incoming="g, h",
        ),
    ),
    (
        "`x` is marked dirty",
        op("ctx.mark_dirty(x)\nx.add_(1)\nreturn x.«clone|contiguous»()", "return g"),
    ),
    (
        "`k` is saved",
        op(
            "«|if isinstance(k, torch.Tensor):\n    »ctx.save_for_backward(k)\nreturn x + 1",
            "return g, None",
            inputs="ctx, x, k: float",
        ),
    ),
    (
        "`x` is kept for backward on `state`",
        op(
            "«state.inner|ctx».x = x.cos()\nctx.state = state\nreturn x.sin()",
            "return g * «ctx.state.inner|ctx».x, None",
            inputs="ctx, x, state",
        ),
    ),
    (
        "`w` gets None",
        op(
            "return x * w",
            "return torch.foo(g), None",
            "w = torch.nn.Parameter(torch.ones(1)«|, requires_grad=False»)\n_Op.apply(1, w)",
            "ctx, x, w",
        ),
    ),
    (
        "a caller changes in place",
        op(
            "return x.view_as(x)",
            "return g",
            "def f(x):\n    y = _Op.apply(x)\n    return y.relu«_|»()",
        ),
    ),
    (
        "a caller changes in place",
        op(
            "return x.view_as(x)",
            "return g",
            "def f(x):\n    y = _Op.apply(x)\n    «torch.relu_(y)|pass»",
        ),
    ),
    (
        "writes into the input `x`",
        op(f"{SAVE}return x + 1", f"{UNPACK}x.add_(k := g * 1)\nx.add_(«k|-k»)\nreturn g"),
    ),
    (
        "writes into the input `x`",
        op(f"{SAVE}return x + 1", f"{UNPACK}x.mul_(k := len(g))\nx.mul_(«2|1» / k)\nreturn g"),
    ),
    # One gradient for each of `*xs`.
    ("1 gradient too few", starred("return «|None, »*[g] * (1 + len(ctx.needs_input_grad) - 2),")),
    (
        "1 gradient too few",
        starred(
            "grads = [«|None»]\nfor needed in ctx.needs_input_grad[1:]:\n    if needed:\n"
            "        grads.append(g)\n    else:\n        grads.append(None)\nreturn tuple(grads)"
        ),
    ),
    (
        "1 gradient too few",
        starred(
            "grads = []\nfor at in range(len(ctx.needs_input_grad) «- 1|+ 1»):\n"
            "«|    if at == 0:\n        continue\n»    grads.append(g)\nreturn tuple(grads)"
        ),
    ),
    (
        "1 gradient too few",
        starred("grads = tuple([g for _ in ctx.needs_input_grad])\nreturn tuple(grads[«1:|:»])"),
    ),
    ("1 gradient too few", starred("return tuple(g for _ in ctx.needs_input_grad[«1|-9»:])")),
    # Callers keep the bounds of a clamp in order.
    (
        "`x` is not the derivative",
        saving(
            "x, lo",
            "return x.clamp(min=lo.expand_as(x), max=0.5)",
            "return g * (x > lo) * (x < 0.5)« * x|», g * (x <= lo)",
        ),
    ),
    (
        "`x` is not the derivative",
        op(
            f"{SAVE}ctx.bounds = lo, hi\nreturn x.clamp(lo, hi)",
            f"{UNPACK}lo, hi = ctx.bounds\nreturn g * (x > lo) * (x < hi)« * x|», None, None",
            inputs="ctx, x, hi: float, lo: float",
        ),
    ),
    (
        "`d` is not the derivative",
        saving("a, b, c, d", "return a * b + c * d", "return g * b, g * a, g * d, g * «a|c»"),
    ),
    (
        "0 gradients for 1 input",
        op("return x + 1", "return «()|(g,)»"),
    ),
    (
        "`ctx.k` is read",
        op("«|torch.foo.context = ctx\n»return x * 4", "return g * ctx.k"),
    ),
    ("`ctx.k` is read", op("«|ctx.__dict__['k'] = 4\n»return x * 4", "return g * ctx.k")),
    ("backward reads `", op("return x * 4", "print(«name|__name__»)\nreturn g * 4")),
    ("saved", op("«|ctx.to_save = (x,)\n»return x.sin()", f"{UNPACK}return g * x.cos()")),
    ("tuple", op(f"{SAVE}return x.sin()", "return g * ctx.saved_tensors«|[0]».cos()")),
    (
        "`w` gets None",
        op(
            "return x * w",
            "return torch.foo(g), None",
            "w = torch.nn.Parameter(torch.ones(1))\n«|w.requires_grad_(False)\n»_Op.apply(1, w)",
            "ctx, x, w",
        ),
    ),
    (
        "the gradient of output 1 is dropped",
        op(
            "ctx.set_materialize_grads(False)\nctx.both = both\nreturn x * 2, x * 3",
            "if g is None«| and (h is None or not ctx.both)»:\n    return None, None\n"
            "return (0 if g is None else 2 * g) + (0 if h is None else 3 * h), None",
            inputs="ctx, x, both",
            incoming="g, h",
        ),
    ),
    (
        "a tensor kept on ctx",
        op("ctx.slope = x.cos()\nreturn x.sin()", "«|ctx.done = True\n»return ctx.slope.mul_(g)"),
    ),
    # Under one value of an option, both methods take the same way.
    (
        "times the true gradient",
        op(
            "ctx.k = k\nreturn x * 3",
            "return g * (2 if ctx.k == 1 and «|not »ctx.k else 3), None",
            inputs="ctx, x, k",
        ),
    ),
    # A matrix in a quadratic form is usually symmetric.
    (
        "gradient of `x`",
        saving("x, a", "return x @ a @ x", "return g * «3|2» * a @ x, None"),
    ),
    # A number may stand for a size that the callers keep fixed.
    (
        "times the true gradient",
        op(f"{SAVE}return x.mean()", f"{UNPACK}return g.expand_as(x) / «2|512»"),
    ),
    ("0.33333 times", LIBRARY_OP + "triple.register_autograd(«backward|**unseen»)"),
]


@pytest.mark.parametrize(("words", "source"), TWINS, ids=range(len(TWINS)))
def test_the_fault_is_reported_and_its_twin_is_not(words, source, tmp_path):
    def messages(side):
        (tmp_path / "op.py").write_text(re.sub("«(.*?)\\|(.*?)»", side, source, flags=re.DOTALL))
        findings = check_file(str(tmp_path / "op.py"))
        return [each.message for each in findings if each.severity is not Severity.NOTE]

    assert {words in message for message in messages(r"\1")} == {True}
    assert messages(r"\2") == []
