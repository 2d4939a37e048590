"""Each source of inputs reaches a Function, fails its fault, and verifies its healthy twin."""

import pytest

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


def test_a_function_that_refuses_everything_gives_its_error(project):
    project.write("x", "assert False, 'no licence'; return x", "return grad")
    outcome = project.examine(seconds=1)
    assert (outcome.verdicts, outcome.origin) == (set(), None)
    assert "no licence" in outcome.reason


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
