"""A custom Function that ran and was not decided never passes in silence."""

import contextlib

import pytest
import torch

import gradlint
from gradlint.output import render
from gradlint.output.coverage import conclusion, coverage_lines
from gradlint.report import GradientError


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class Sealed(Cube):  # gradlint: no-replay
    @staticmethod
    def backward(ctx, grad):
        return Cube.backward(ctx, grad)


class Wrong(Cube):
    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] ** 2 * grad


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return Cube.apply(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(Cube.apply(x), x, grad)


@torch.library.custom_op("undecided::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_autograd(lambda ctx, grad: 2 * grad)
twice.register_fake(torch.empty_like)


def leaf():
    return torch.randn(2, 3, requires_grad=True)


def trace(call, **options):
    with gradlint.trace(**options) as report:
        call(leaf()).sin().cos().sum().backward()
    return report


def undecided(report):
    return {name.rpartition(".")[2] for name in report.summary["undecided_functions"]}


def cube(x):
    return Cube.apply(x)


def cube_and_stop(x):
    return Cube.apply(x) * x.detach()


def four_cubes(x):
    return sum(Cube.apply(x) for _ in range(4))


def compiled(function):
    return lambda x: torch.compile(function, backend="aot_eager")(x)


@pytest.mark.parametrize(
    ("call", "options", "expected"),
    [
        (cube, {}, set()),
        (Sealed.apply, {}, {"Sealed"}),
        (cube, {"only": ["sin"]}, {"Cube"}),
        (cube, {"time_budget": 0}, {"Cube"}),
        (four_cubes, {"quick": True}, set()),
        (lambda x: sum(Sealed.apply(x) for _ in range(3)), {"quick": True}, {"Sealed"}),
        (lambda x: x + Sealed.apply(x.detach()), {}, set()),
        (Recomputed.apply, {}, {"Cube"}),
        (torch.vmap(cube), {}, set()),
        (torch.vmap(cube_and_stop), {}, set()),
        (torch.vmap(lambda x: x * x.detach()), {}, set()),
        (lambda x: x * torch.func.grad(lambda y: cube(y).sum())(x.detach()), {}, set()),
        (compiled(cube), {}, set()),
        (compiled(cube_and_stop), {}, set()),
        (compiled(lambda x: twice(x) * x.detach()), {}, set()),
    ],
)
def test_which_functions_count_as_undecided(call, options, expected):
    report = trace(call, **options)
    assert (undecided(report), report.findings) == (expected, [])
    assert all("; " in why or "no-replay" in why or "budget" in why for why in reasons(report))
    with pytest.raises(GradientError) if expected else contextlib.nullcontext():
        report.raise_for_findings(require_verified=True)
    report.raise_for_findings()


def reasons(report):
    return report.summary["undecided_functions"].values()


@pytest.mark.parametrize(("call", "name"), [(cube, "Cube"), (twice, "undecided::twice")])
def test_a_forward_before_the_block_is_not_silent(call, name):
    output = call(leaf())
    with gradlint.trace() as report:
        output.sin().cos().sum().backward()
    assert (undecided(report), report.summary["custom_functions"]) == ({name}, {})
    assert name in conclusion(report)
    assert "did not see its forward" in render(report, "html")


def test_a_block_that_requires_it_raises_on_leaving():
    raises = pytest.raises(GradientError, match=r"Sealed: .*no-replay")
    with raises, gradlint.trace(require_verified=True) as report:
        Sealed.apply(leaf()).sum().backward()
    with pytest.raises(GradientError):
        report.raise_for_findings()
    report.raise_for_findings(require_verified=False)
    assert conclusion(trace(cube, require_verified=True)) == "Found no problems."


def test_the_programs_own_error_is_not_replaced():
    with pytest.raises(KeyError), gradlint.trace(require_verified=True):
        Sealed.apply(leaf()).sum().backward()
        raise KeyError


@pytest.mark.parametrize(
    ("call", "options", "words"),
    [
        (Sealed.apply, {}, "Sealed` went undecided"),
        (torch.exp, {"only": ["exp"]}, "3 of 4 nodes went undecided"),
        (Wrong.apply, {"ignore": ["GL5"]}, "1 node failed under a rule that is silenced"),
        (torch.exp, {"only": ["*", "exp", "blocks.9"]}, "matched nothing with `blocks.9`."),
    ],
)
def test_neither_the_last_line_nor_the_page_is_calm(call, options, words):
    report = trace(call, **options)
    assert words in conclusion(report) and "no problems" not in conclusion(report)
    page = render(report, "html")
    assert "No problems found" not in page and '<h1><span class="badge verified' not in page


def test_an_error_of_the_tracer_is_a_reservation():
    report = trace(cube)
    report.summary["tracer_errors"] = {"KeyError": 2}
    assert conclusion(report) == "No findings to show, but the tracer failed 2 times."
    assert "No problems found" not in render(report, "html")


def test_resolutions_are_shown_and_many_functions_are_summed_up():
    functions = [type(f"F{number}", (Cube,), {}) for number in range(9)]
    report = trace(lambda x: Sealed.apply(x) + sum(each.apply(x) for each in functions))
    _, first, *shown, rest = coverage_lines(report.summary)
    assert first.endswith("Sealed: 1 skipped")
    assert len(shown) == 4 and all("1 verified, resolution " in line for line in shown)
    assert rest.startswith("5 more custom Functions, at resolution ")
    assert render(report, "html").count(">resolution ") == 9


def test_a_reason_that_ops_share_is_given_once():
    (line,) = coverage_lines(trace(torch.exp, only=["exp"]).summary)
    assert line.startswith("3 skipped: Tensor.cos, Tensor.sin, Tensor.sum: left out by `--only`; ")
