"""Planted faults that one harmless call hides, and right Functions with unstated preconditions."""

import runpy
import textwrap

import pytest
import torch

import gradlint
from gradlint.runtime.search.vary import explorer, structure

HEADER = """
import enum
from typing import Literal
import torch, gradlint
def leaf(*shape): return torch.randn(*shape, requires_grad=True)
"""
FUNCTION = """
class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, {parameters}):
        ctx.given = ({names},)
        return {forward}
    @staticmethod
    def backward(ctx, g):
        {names}, = ctx.given
        return {backward}
"""
TAIL = ("x, w", "x * w", "g * w, (g * x)[: len(x) // 4 * 4].sum(0)")
ROW_MAJOR = "torch.empty_like(x).as_strided([x.numel()], [1]).copy_((g * x.cos()).flatten())"
MISLAID = ("x", "x.sin()", f"{ROW_MAJOR}.as_strided(x.shape, torch.empty_like(x).stride())")
UNAVERAGED = ("x, mean", "x.mean() if mean else x.sum()", "g.expand_as(x), None")


@pytest.fixture
def explore(tmp_path):
    """Explores a Function that is given by its parameters and its two formulas."""

    def run(parameters, forward, backward, call, before="", **options):
        names = ", ".join(each.split(":")[0].split("=")[0] for each in parameters.split(", "))
        words = {"parameters": parameters.replace(";", ","), "forward": forward}
        source = FUNCTION.format(names=names, backward=backward, **words)
        call = call if "apply" in call or "wrapper" in call else f"Kernel.apply({call})"
        script = tmp_path / "script.py"
        script.write_text(
            f"{HEADER}{textwrap.dedent(before)}{source}{call}.sin().sum().backward()\n"
        )
        with gradlint.trace(explore=True, only=["custom"], **options) as report:
            runpy.run_path(str(script), run_name="__main__")
        return report

    return run


def account(report):
    (evidence,) = report.summary["evidence"].values()
    return next(each["reason"] for each in evidence["checks"] if each["check"] == "explore")


FAULTS = {
    "size 7 instead of 8": (*TAIL, "leaf(8, 3), leaf(3)"),
    "size 1 instead of 4": (
        "x",
        "x.square().sum(0)",
        "2 * x * g * (len(x) > 1)",
        "leaf(4, 3)",
    ),
    "no longer equal": ("x", "x.mean(1)", "g[:, None].expand_as(x) / len(x)", "leaf(4, 4)"),
    "size 2 instead of 1": ("x, w", "x * w", "g * w, (g * x)[0]", "leaf(1, 3), leaf(3)"),
    "transposed in memory": (*MISLAID, "leaf(3, 4)"),
    "`mean=True`": (*UNAVERAGED, "leaf(3), False"),
    "`mode='cube'`": (
        "x, mode",
        "x**3 if mode == 'cube' else x**2",
        "2 * x * g, None",
        "leaf(3), 'square'",
    ),
    "`power=3`": ("x, power: Literal[2;3]", "x**power", "2 * x * g, None", "leaf(3), 2"),
    "`mode=Mode.CUBE`": (
        "x, mode",
        "x**mode.value",
        "2 * x * g, None",
        "leaf(3), Mode.SQUARE",
        "Mode = enum.Enum('Mode', {'SQUARE': 2, 'CUBE': 3})",
    ),
    "`dim=0`": ("x, dim", "x.cumsum(dim)", "g.flip(1).cumsum(1).flip(1), None", "leaf(3, 4), 1"),
    "`w=None`": (
        "x, w",
        "x * (0.5 if w is None else w)",
        "g if w is None else g * w, None",
        "leaf(3), torch.rand(3)",
    ),
    "`scale=None`": (
        "x, scale",
        "x * (0.5 if scale is None else scale)",
        "g * (1 if scale is None else scale), None",
        "leaf(3), 2.0",
    ),
    "`cap=0.7`": (
        "x, cap",
        "x * 1 if cap is None else cap * (x / cap).tanh()",
        "g if cap is None else g * (1 - x.tanh() ** 2), None",
        "leaf(3), None",
    ),
    "`axis=1`": (
        "x, axis",
        "x.mean() if axis is None else x.mean(axis, keepdim=True)",
        "g.expand_as(x) / (x.numel() if axis is None else len(x)), None",
        "leaf(3, 4), None",
    ),
    "a mask of shape [3] for `hidden`": (
        "x, hidden",
        "x * 1 if hidden is None else x.masked_fill(hidden, 0)",
        "g if hidden is None else g * hidden, None",
        "leaf(3), None",
    ),
    "`pad=(2, 1)`": (
        "x, pad",
        "torch.nn.functional.pad(x, pad)",
        "g[pad[1] : pad[1] + len(x)], None",
        "leaf(4), (1, 1)",
    ),
    "`order=(1, 2, 0)`": (
        "x, order",
        "x.permute(order) * 2",
        "g.permute(order) * 2, None",
        "leaf(3, 3, 3), (1, 0, 2)",
    ),
    "size 257 instead of 4": (
        "x, block",
        "torch.cat([each.square() for each in x.split(block)])",
        "2 * torch.cat([each * x[: len(each)] for each in g.split(block)]), None",
        "leaf(4), 256",
    ),
    "`x` given a further leading axis": (
        "x, w",
        "x @ w",
        "g @ w.T, x.T @ g if x.dim() == 2 else (x.mT @ g).mean(0)",
        "leaf(4, 3), leaf(3, 2)",
    ),
    "`mode='reflect'`": (
        "x, mode",
        "torch.nn.functional.pad(x, (1, 1), mode)",
        "g[:, 1:-1], None",
        "leaf(3, 4), 'constant'",
    ),
    "`window=2`": (
        "x, window",
        "x * 1 if window < 0 else x + x.roll(window)",
        "g if window < 0 else g + g.roll(window), None",
        "leaf(5), -1",
    ),
    "`stride=2`": (
        "x, w, stride, padding",
        "torch.conv1d(x, w, None, stride, padding)",
        "torch.nn.grad.conv1d_input(x.shape, w, g, stride, padding) / stride, None, None, None",
        "leaf(4, 4, 4), torch.randn(4, 4, 4), 1, 0",
    ),
    "a tensor of shape [4] for `bias`": (
        "x, bias",
        "x * 2 if bias is None else x * 2 + bias.view(1, -1)",
        "g * 2, None if bias is None else g.mean(0)",
        "leaf(3, 4), None",
    ),
    "`power=4`": ("x, power: Literal[2;4] | None = 2", "x**power", "2 * x * g, None", "leaf(3)"),
    "`power=0.5`": (
        "x, power",
        "x.sqrt() if power == 0.5 else x**power",
        "power * x * g, None",
        "leaf(3).exp(), 2.0",
    ),
    "`norm='half'`": ("x, norm", "x / 2 if norm == 'half' else x * 1", "g, None", "leaf(3), None"),
    "`reduction='mean'`": (
        "x, reduction",
        "getattr(x, reduction)()",
        "g.expand_as(x), None",
        "leaf(3), 'sum'",
    ),
    "`decay=0.25`": (
        "x, decay",
        "x - decay * x if decay > 0 else x * 1",
        "g, None",
        "leaf(3), 0.0",
    ),
    "`dim=-1`": (
        "x, dim",
        "x.sum(dim)",
        "g.view(*x.shape[:dim], 1, *x.shape[dim + 1 :]).expand_as(x), None",
        "leaf(3, 4), 1",
    ),
    "`kind='cube'`": (
        "x, kind",
        "x ** power_of(kind)",
        "2 * x * g, None",
        "leaf(3), 'square'",
        "def power_of(kind):\n match kind:\n  case 'square': return 2\n  case 'cube': return 3",
    ),
    "`v=None`": (
        "x, v",
        "x * factor_of(v)",
        "g * v if torch.is_tensor(v) else g, None",
        "leaf(3), torch.rand(3)",
        "def factor_of(v):\n match v:\n  case None: return 0.5\n return v",
    ),
}


@pytest.mark.parametrize("change", FAULTS)
def test_a_hidden_fault_fails_and_says_what_was_varied(explore, change):
    report = explore(*FAULTS[change])
    (finding,) = report.failing()
    assert change in finding.evidence["varied"]
    assert finding.evidence["variants_tried"] > 0
    assert list(report.summary["custom_functions"].values()) == [{"failed": 1}]


RESTRICTED = {
    "the size is fixed": ("x", "x.mean(0)", "g.expand_as(x) / 3", "leaf(3)"),
    "a count is passed": (
        "x, n",
        "x.sum() / n",
        "g.expand_as(x) / x.numel(), None",
        "leaf(2, 3), 6",
    ),
    "an inverse is passed": (
        "x, a, inverse",
        "torch.linalg.solve(a, x)",
        "inverse.T @ g, None, None",
        "leaf(4), (a := torch.randn(4, 4) + 3 * torch.eye(4)), a.inverse()",
    ),
    "a flag says it is symmetric": (
        "x, a, symmetric",
        "a @ x",
        "(a if symmetric else a.T) @ g, None, None",
        "leaf(3), torch.randn(3, 3), False",
    ),
    "a flag stops the gradient": ("x, on", "x * 2", "g * 2 if on else None, None", "leaf(3), True"),
    "the signal outlasts the filter": (
        "x, w",
        "x.sum() * w.sum()",
        "g * w[: len(x)].sum() * torch.ones_like(x), None",
        "leaf(6), torch.rand(3)",
    ),
}


@pytest.mark.parametrize("why", RESTRICTED)
def test_what_a_restriction_explains_is_at_most_a_note(explore, why):
    report = explore(*RESTRICTED[why])
    assert report.failing() == []
    assert list(report.summary["custom_functions"].values()) == [{"verified": 1}]
    assert report.findings or "excused" in account(report)


MEANT_FOR_LESS = {
    "one rank": ("x", "x.cumsum(-1)", "g.flip(1).cumsum(1).flip(1)", "leaf(3, 4)"),
    "equal shapes": (
        "x, y",
        "(x - y).square().mean()",
        "(d := 2 * g * (x - y) / x.numel()), -d",
        "leaf(3, 4), leaf(3, 4)",
    ),
    "equal halves": (
        "x",
        "torch.cat([-x.chunk(2)[1], x.chunk(2)[0]])",
        "torch.cat([g.chunk(2)[1], -g.chunk(2)[0]])",
        "leaf(8)",
    ),
    "a tensor in place of None": (
        "x, bias",
        "x * 2 if bias is None else x * 2 + bias",
        "g * 2, None if bias is None else g.sum_to_size(bias.shape)",
        "leaf(3, 4), None",
    ),
    "a number in place of None": (
        "x, scale",
        "x.sum(-1) * (1 if scale is None else scale)",
        "g[:, None].expand_as(x) * (1 if scale is None else scale), None",
        "leaf(4, 4), None",
    ),
    "a precomputed norm in place of None": (
        "x, norm",
        "x / (x.norm() if norm is None else norm)",
        "(g - x * (g @ x) / (n := x.norm() if norm is None else norm) ** 2) / n, None",
        "leaf(3), None",
    ),
}


@pytest.mark.parametrize("what", MEANT_FOR_LESS)
def test_a_function_is_not_failed_for_what_it_was_never_meant_for(explore, what):
    report = explore(*MEANT_FOR_LESS[what])
    assert report.failing() == []
    assert list(report.summary["custom_functions"].values()) == [{"verified": 1}]


GUARDED = {
    "a wrapper makes it contiguous": (
        *MISLAID,
        "wrapper(leaf(3, 4))",
        "def wrapper(x): return Kernel.apply(x.contiguous())",
    ),
    "a wrapper asserts divisibility": (
        *TAIL,
        "wrapper(leaf(8, 3), leaf(3))",
        "def wrapper(x, w):\n assert len(x) % 4 == 0\n return Kernel.apply(x, w)",
    ),
    "a decorator makes it contiguous": (
        *MISLAID,
        "wrapper(leaf(3, 4))",
        "def contiguous(f): return lambda x: f(x.contiguous())\n"
        "@contiguous\ndef wrapper(x): return Kernel.apply(x)",
    ),
    "a wrapper asserts the layout": (
        *MISLAID,
        "wrapper(leaf(3, 4))",
        "def wrapper(x):\n torch._check(x.is_contiguous())\n return Kernel.apply(x)",
    ),
    "a wrapper pads, and calls an alias": (
        *TAIL,
        "wrapper(leaf(7, 3), leaf(3))",
        "def wrapper(x, w):\n run = Kernel.apply\n"
        " return run(torch.nn.functional.pad(x, (0, 0, 0, -len(x) & 3)), w)",
    ),
    "a wrapper bounds a size": (
        "x",
        "x.square().sum(0)",
        "2 * x * g * (len(x) > 1)",
        "wrapper(leaf(2))",
        "def wrapper(x):\n rows = x.size(0)\n assert rows > 1\n return Kernel.apply(x)",
    ),
    "a wrapper branches on the flag": (
        *UNAVERAGED,
        "wrapper(leaf(3), False)",
        "def wrapper(x, average): return x.mean() if average else Kernel.apply(x, average)",
    ),
    "a wrapper computes the flag": (
        *UNAVERAGED,
        "wrapper(leaf(3))",
        "def wrapper(x): return Kernel.apply(x, x.numel() == 1)",
    ),
    "a docstring asks for divisibility": (
        "x, w",
        "scaled(x, w)",
        TAIL[2],
        "leaf(8, 3), leaf(3)",
        "def scaled(x, w):\n 'The rows must be a multiple of 4.'\n return x * w",
    ),
}


@pytest.mark.parametrize("why", GUARDED)
def test_what_the_source_rules_out_is_a_note(explore, monkeypatch, why):
    monkeypatch.setattr(explorer, "_MOST_VARIANTS", 5)
    (finding,) = explore(*GUARDED[why]).findings
    assert finding.severity == "note"
    assert ("; but its docstring" if "docstring" in why else "; but `wrapper`") in finding.message


@pytest.mark.parametrize(
    ("function", "arguments", "wrapper"),
    [
        (
            TAIL,
            "leaf(8, 3), leaf(3)",
            "(x, w):\n assert x.shape[1] == len(w)\n return Kernel.apply(x.contiguous(), w)",
        ),
        (MISLAID, "leaf(3, 4), leaf(1)", "(x, y): return Kernel.apply(x) + y.contiguous()"),
        (UNAVERAGED, "leaf(3), False", "(x, mean): return Kernel.apply(x, mean)"),
        (UNAVERAGED, "leaf(3), True", "(x, total): return Kernel.apply(x, not total)"),
    ],
)
def test_a_wrapper_excuses_only_what_it_guards(explore, function, arguments, wrapper):
    assert explore(*function, f"wrapper({arguments})", f"def wrapper{wrapper}").failing()


@pytest.mark.parametrize(
    "refusal", ["assert not mean", "if mean: raise ValueError", "torch._check(not mean)"]
)
def test_a_backward_may_refuse_a_variant(explore, monkeypatch, refusal):
    monkeypatch.setattr(explorer, "_MOST_VARIANTS", 2)
    check = f"def checked(g, mean):\n {refusal}\n return g"
    report = explore(
        *UNAVERAGED[:2], "checked(g, mean).expand_as(x), None", "leaf(3), False", check
    )
    assert report.findings == []
    assert "1 refused" in account(report)


NOTED = {
    "forward misreads it too": (
        "x",
        "x.as_strided(x.shape, (x.shape[1], 1)).sin()",
        "g * x.cos()",
        "leaf(3, 4)",
    ),
    "for training only": (
        "x, training",
        "x.sin() if training else x.exp()",
        "g * x.cos(), None",
        "leaf(3), True",
    ),
    "says what the inputs are": (
        "x, target, log_target",
        "x * (target.exp() if log_target else target)",
        "g * target, None, None",
        "leaf(3, 4), torch.randn(3, 4).softmax(1), False",
    ),
}


@pytest.mark.parametrize("reason", NOTED)
def test_a_note_says_why_the_variant_may_be_ruled_out(explore, monkeypatch, reason):
    monkeypatch.setattr(explorer, "_MOST_VARIANTS", 5)
    (finding,) = explore(*NOTED[reason]).findings
    assert (finding.severity, reason in finding.message) == ("note", True)


def test_an_axis_along_which_an_input_is_not_normalised_is_no_fault(explore, monkeypatch):
    monkeypatch.setattr(explorer, "_MOST_VARIANTS", 2)
    call = "leaf(3, 4), torch.randn(3, 4).softmax(1), 1"
    report = explore("x, p, dim", "x * p.sum(dim, keepdim=True)", "g, None, None", call)
    assert report.findings == []
    assert "1 excused" in account(report)


def test_labels_stay_in_range_and_tied_options_in_step(explore):
    report = explore(
        "x, labels, classes",
        "(x.logsumexp(1) - (x * (labels[:, None] == torch.arange(classes))).sum(1))",
        "g[:, None] * (x.softmax(1) - torch.eye(classes, dtype=x.dtype)[labels]), None, None",
        "leaf(3, 5), torch.tensor([4, 0, 2]), 5",
    )
    assert report.findings == []
    assert "excused" not in account(report)


def test_a_spent_budget_leaves_the_real_call_verified(explore, monkeypatch):
    monkeypatch.setattr(explorer, "SECONDS", 0.0)
    report = explore(*TAIL, "leaf(8, 3), leaf(3)")
    assert list(report.summary["custom_functions"].values()) == [{"verified": 1}]
    assert account(report) == "tried 0 variants, until the time was spent"


def test_native_code_keeps_its_sizes(explore):
    report = explore("x, w", "x * w + 0 * x.data_ptr()", TAIL[2], "leaf(8, 3), leaf(3)")
    assert report.findings == []
    assert "native code" in account(report)


def test_the_reproducer_holds_the_shrunk_variant(explore, tmp_path):
    report = explore(*TAIL, "leaf(64, 30), leaf(30)", repro=tmp_path / "repro")
    (finding,) = report.findings
    assert finding.evidence["shapes"] == [[5, 2], [2]]
    tests = runpy.run_path(finding.evidence["repro"])
    with pytest.raises(gradlint.GradientError):
        next(test for name, test in tests.items() if name.startswith("test_"))()


@pytest.mark.parametrize("size", [3, 9])
def test_resizing_keeps_the_structure_of_values(size):
    def resized(tensor, *axes):
        return structure.resized(tensor, axes, 5, size)

    square = torch.randn(5, 5)
    definite = resized(square @ square.T + torch.eye(5), 0, 1)
    assert torch.equal(definite, definite.T)
    assert torch.linalg.eigvalsh(definite).min() > 0
    assert not resized(square.tril(), 0, 1).triu(1).any()
    assert resized(square.exp(), 0).min() > 0
    assert torch.allclose(resized(square.softmax(0), 0).sum(0), torch.ones(5))
    assert torch.allclose(resized(square.log_softmax(1), 1).exp().sum(1), torch.ones(5))
    assert (resized(square[0].sort().values, 0).diff() >= 0).all()
    assert sorted(resized(torch.randperm(5), 0).tolist()) == list(range(size))
    assert resized(torch.tensor([0, 2, 5])).tolist() == [0, 2, size]
    for mask in (torch.tril, lambda ones: ones.triu(1)):
        assert torch.equal(resized(mask(square < 9), 0, 1), mask(torch.ones(size, size) > 0))


def test_a_surrogate_is_not_varied_and_that_is_said(explore):
    report = explore("x", "x.round()", "g", "torch.randn(8, requires_grad=True)")
    assert account(report) == "only a call that is verified is varied"
