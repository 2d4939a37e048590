"""Each source of inputs reaches a Function, fails its fault, and verifies its healthy twin."""

import pytest

from gradlint import GradientError
from gradlint.config import ConfigError

LOCKED = 'assert key == {"width": x.shape[-1]}; return x * x'
WRAPPER = """
def square(x):
    return Op.apply(x, {"width": x.shape[-1]})
"""
MODULE = """
class Square(torch.nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.key = {"width": dim}

    def forward(self, x):
        return Op.apply(x, self.key)
"""
EXAMPLE = "def make(): return torch.randn(2, 3, requires_grad=True), {'width': 3}"
RECOMPUTE = (
    "x = x.detach().requires_grad_(); torch.enable_grad()(lambda: {0}(x))().backward(grad); "
    "return None, FACTOR * x.grad"
)

twins = pytest.mark.parametrize(("factor", "verdict"), [("1", "verified"), ("1.5", "failed")])


def assert_verdict(outcome, verdict):
    assert outcome.verdicts == {verdict}, outcome.reason
    assert ("GL501" in outcome.codes) == (verdict == "failed")


@twins
@pytest.mark.parametrize(
    ("parameters", "forward", "backward"),
    [
        pytest.param("x", "return x.log()", "return FACTOR * grad / x", id="positive"),
        pytest.param(
            "x",
            "b, c, h, w = x.shape; return x * x",
            "return FACTOR * 2 * x * grad",
            id="four axes",
        ),
        pytest.param(
            "x, index",
            "return x.gather(1, index)",
            "return FACTOR * torch.zeros_like(x).scatter_add(1, index, grad), None",
            id="indices",
        ),
        pytest.param(
            "x, dim",
            "return x.cumsum(dim)",
            "return FACTOR * grad.flip(dim).cumsum(dim).flip(dim), None",
            id="an axis",
        ),
    ],
)
def test_invented_inputs(project, parameters, forward, backward, factor, verdict):
    outcome = project.write(parameters, forward, backward.replace("FACTOR", factor)).examine()
    assert_verdict(outcome, verdict)
    assert outcome.origin == "invented"


@twins
@pytest.mark.parametrize(
    ("caller", "name"), [(WRAPPER, "square"), (MODULE, "Square")], ids=["wrapper", "module"]
)
def test_a_caller_supplies_what_cannot_be_guessed(project, caller, name, factor, verdict):
    project.write("x, key", LOCKED, f"return {factor} * 2 * x * grad, None", caller)
    assert_verdict(outcome := project.examine(), verdict)
    assert outcome.origin == f"through `{name}`"


CALLERS = {
    "Ops.square": """
    class Ops:
        @staticmethod
        def square(x): return Op.apply(x, {"width": x.shape[-1]})
    """,
    "Layer.square": """
    class Layer(torch.nn.Module):
        def square(self, x): return Op.apply(x, {"width": x.shape[-1]})
    """,
    "conditional": """
    if torch.__version__:
        def conditional(x): return Op.apply(x, {"width": x.shape[-1]})
    """,
    "fallback": """
    try:
        from absent_kernels import fallback
    except ImportError:
        def fallback(x): return Op.apply(x, {"width": x.shape[-1]})
    """,
    "by_flag": """
    def by_flag(x, fused=False):
        return Op.apply(x, {"width": x.shape[-1]}) if fused else x * x
    """,
    "by_literal": """
    from typing import Literal
    def by_literal(x, key: Literal["height", "width"]): return Op.apply(x, {key: x.shape[-1]})
    """,
    "by_enum": """
    import enum
    Side = enum.Enum("Side", "height width")
    def by_enum(x, side: Side): return Op.apply(x, {side.name: x.shape[-1]})
    """,
    "by_object": """
    class Config:
        def __init__(self, dim): self.key = {"width": dim}
    def by_object(x, config: Config): return Op.apply(x, config.key)
    """,
    "by_star": """
    def by_star(*parts): return Op.apply(parts[0] + parts[1], {"width": parts[0].shape[-1]})
    """,
    "by_docstring": """
    def by_docstring(x):
        "x: (batch, 11, 13)"
        return Op.apply(x.view(len(x), 11, 13), {"width": 13})
    """,
    "Stack": """
    class Base(torch.nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers = torch.nn.ModuleList(each for each in layers)
    class Stack(Base):
        def forward(self, x): return Op.apply(self.layers[1](x), {"width": x.shape[-1]})
    """,
}


@pytest.mark.parametrize("name", CALLERS)
def test_each_kind_of_caller_is_followed(project, name):
    project.write("x, key", LOCKED, "return 2 * x * grad, None", CALLERS[name])
    assert_verdict(outcome := project.examine(), "verified")
    assert outcome.origin == f"through `{name}`"


@pytest.mark.parametrize("default", ["['linf']", "torch.nn.Tanh()"])
def test_a_default_is_passed_before_a_later_argument(project, default):
    forward = f"assert repr(option) == repr({default}); return x * 1 if bias is None else x + bias"
    backward = "return grad, None, None if bias is None else 2 * grad.sum_to_size(bias.shape)"
    project.write("x, option, bias", forward, backward)
    project.edit("ctx, x, option, bias", f"ctx, x, option={default}, bias=None")
    assert_verdict(outcome := project.examine(), "failed")
    with pytest.raises(GradientError, match="GL501"):
        exec(outcome.findings[0].evidence["witness"], {})


@twins
def test_a_module_as_an_argument(project, factor, verdict):
    backward = RECOMPUTE.format("module").replace("FACTOR", factor)
    assert_verdict(
        project.write("module, x", "return module(x)", backward).examine(),
        verdict,
    )


def test_a_callable_as_an_argument(project):
    backward = RECOMPUTE.format("fn").replace("FACTOR", "1")
    assert_verdict(project.write("fn, x", "return fn(x)", backward).examine(), "verified")


def test_a_callable_with_a_contract_is_not_failed(project):
    """Backward is right for the linear maps that callers pass."""
    outcome = project.write("fn, x", "return fn(x)", "return None, fn(grad)").examine()
    assert_verdict(outcome, "inconclusive")
    assert "`fn` was an arbitrary function" in outcome.reason


@twins
def test_an_example_outranks_a_caller(project, factor, verdict):
    project.write("x, key", LOCKED, f"return {factor} * 2 * x * grad, None", WRAPPER)
    assert_verdict(outcome := project.declare_example(EXAMPLE).examine(), verdict)
    assert outcome.origin == "the example `examples.py:make`"


@pytest.mark.parametrize("made", ["x", "[x]", "((x,), {})", "iter([x, 2 * x])"])
def test_each_form_of_an_example(project, made):
    project.write("x", "return x * x", "return 2 * x * grad")
    example = f"def make(x=torch.randn(3, requires_grad=True)): return {made}"
    assert_verdict(project.declare_example(example).examine(), "verified")


def test_every_call_of_an_example_is_checked(project):
    project.write("x, scale", "return x * scale", "return 2 * grad, None")
    example = "def make(): return [(torch.randn(3, requires_grad=True), s) for s in (2, 3)]"
    assert project.declare_example(example).examine().verdicts == {"verified", "failed"}


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ("def other(): pass", "there is no `make`"),
        ("def make(): return 1 / 0", "raised ZeroDivisionError"),
        ("def make(): pass", "must return a tuple"),
        ("def make(): return torch.randn(3, requires_grad=True), None", "refuses the example"),
    ],
)
def test_a_bad_example_is_named(project, example, message):
    project.write("x, key", LOCKED, "return 2 * x * grad, None").declare_example(example)
    with pytest.raises(ConfigError, match=message):
        project.examine()


def test_an_example_without_a_variable_verifies_nothing(project):
    project.write("x", "return x * x", "return grad")
    outcome = project.declare_example("def make(): return (torch.randn(3),)").examine()
    assert not outcome.verdicts
    assert "requires a gradient" in outcome.reason


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("assert False, 'no licence'; return x", "no licence"),
        ("return torch.ones(3, dtype=torch.long)", "none of its outputs requires a gradient"),
    ],
)
def test_a_function_that_no_input_suits_says_why(project, forward, reason):
    project.write("x", forward, "return grad")
    outcome = project.examine(seconds=1)
    assert (outcome.verdicts, outcome.origin) == (set(), None)
    assert reason in outcome.reason


def test_no_replay_is_never_called(project):
    forward = "open('called', 'w').close(); return x * x"
    outcome = project.write(
        "x", forward, "return grad", comment="  # gradlint: no-replay"
    ).examine()
    assert "no-replay" in outcome.reason
    assert not (project.root / "called").exists()


def test_a_caller_that_does_more_than_compute_is_never_called(project):
    caller = "def download_weights(x):\n    open('called', 'w').close()\n    return Op.apply(x)\n"
    outcome = project.write("x", "return x * x", "return 2 * x * grad", caller).examine()
    assert outcome.origin == "invented"
    assert not (project.root / "called").exists()
