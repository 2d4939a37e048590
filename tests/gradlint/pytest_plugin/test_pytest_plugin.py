from xml.etree import ElementTree

import pytest

OPS = """
import torch


class Good(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


class Bad(Good):
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Refuses(Good):
    @staticmethod
    def backward(ctx, grad):
        raise NotImplementedError("no gradient")


class Once(Good):
    backward = staticmethod(torch.autograd.function.once_differentiable(Good.backward))


class Abstract(torch.autograd.Function): ...
class Gradchecked(Good): ...
class OptedOut(Bad): ...
class Unused(Good): ...


def run(function):
    x = torch.linspace(1, 2, 4, requires_grad=True)
    function.apply(x).sum().backward()
    return x
"""
HEALTHY = """
import pytest, torch
from torch import nn
import gradlint
from ops import *


@pytest.fixture(scope="module")
def shared_loss():
    return Good.apply(nn.Linear(3, 2)(torch.ones(3))).sum()

@pytest.mark.parametrize("turn", range(2))
def test_shared_graph(shared_loss, turn):
    shared_loss.backward(retain_graph=True)

def test_good():
    x = run(Good)
    assert torch.equal(x.grad, 2 * x)

def test_gradcheck():
    x = torch.rand(3, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(Gradchecked.apply, x)
    assert torch.autograd.gradgradcheck(Gradchecked.apply, x)
    assert not torch.autograd.gradcheck(Bad.apply, x, raise_exception=False)

@pytest.mark.no_gradlint
def test_opted_out():
    run(OptedOut)

def test_detached_encoder_stays():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    model[1](model[0](torch.ones(3)).detach()).sum().backward()
    optimiser.step()
    assert model[0].weight.grad is None

def test_rounding_has_no_slope():
    weight = nn.Parameter(torch.rand(3))
    weight.round().sum().backward()
    assert not weight.grad.any()

def test_expected_errors():
    with pytest.raises(NotImplementedError):
        run(Refuses)
    with pytest.raises(RuntimeError):
        torch.ones(()).backward()
    y = torch.ones(2, requires_grad=True).exp()
    y.add_(1)
    with pytest.raises(RuntimeError):
        y.sum().backward()

def test_second_derivative_is_refused():
    x = torch.linspace(1, 2, 4, requires_grad=True)
    (slope,) = torch.autograd.grad(Once.apply(x).pow(2).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope.sum().backward()

@pytest.fixture(scope="class")
def mode():
    with torch.overrides.BaseTorchFunctionMode():
        yield
    stack = torch.overrides._get_current_function_mode_stack()
    assert torch.overrides.BaseTorchFunctionMode not in map(type, stack)

class TestUnderAMode:
    @pytest.mark.parametrize("turn", range(2))
    def test_under_a_mode(self, mode, turn):
        run(Good)

def test_own_trace():
    with gradlint.trace() as report:
        run(Bad)
    assert report.failing()

@pytest.mark.xfail(strict=True)
def test_kninternal_error():
    run(Bad)

def test_skipped_late():
    run(Bad)
    pytest.skip()
"""
FAULTY = """
import unittest
import pytest, torch
from torch import nn
from ops import *


@pytest.fixture
def early():
    run(Bad)

@pytest.fixture
def late():
    yield
    run(Bad)

@pytest.fixture
def loss():
    return Bad.apply(torch.linspace(1, 2, 4, requires_grad=True)).sum()

def test_call():
    run(Bad)

def test_setup(early): ...

def test_teardown(late): ...

def test_forward_in_fixture(loss):
    loss.backward()

def test_raises_too():
    run(Bad)
    raise ValueError("the test's own")

def test_training_through_item():
    model = nn.Sequential(nn.Linear(3, 1), nn.Linear(1, 1))
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    model[1](torch.tensor([model[0](torch.ones(3)).item()])).sum().backward()
    optimiser.step()

class TestCase(unittest.TestCase):
    def test_unittest(self):
        run(Bad)

    def test_unittest_fails_too(self):
        run(Bad)
        self.fail("the test's own")
"""


def listed(output, heading):
    lines = output.partition(f"\n{heading}")[2].splitlines()[1:]
    end = next(n for n, line in enumerate(lines) if not line.startswith("  "))
    return [line.split()[0].rstrip(":") for line in lines[:end]]


@pytest.mark.parametrize("workers", ["0", "2"])
def test_faults_fail_their_tests_and_nothing_else_does(run_pytest, tmp_path, workers):
    options = ("--gradlint", "-n", workers, "--junitxml=out.xml")
    done = run_pytest(*options, ops=OPS, test_healthy=HEALTHY, test_faulty=FAULTY)
    assert "7 failed, 13 passed, 1 skipped, 1 xfailed" in done.stdout, done.stdout + done.stderr
    problems = {
        case.get("name"): (problem.tag, problem.text)
        for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase")
        for problem in case
        if problem.tag != "skipped"
    }
    assert "warning[GL518]" in problems.pop("test_training_through_item")[1]
    assert problems["test_teardown"][0] == "error"
    assert len(problems) == 7
    for name, (_, text) in problems.items():
        assert text.count("error[GL501]") == 1 and "return grad * ctx.saved_tensors[0]" in text
        assert ("the test's own" in text) == name.endswith("_too")
    assert listed(done.stdout, "Functions verified") == ["ops.Good", "ops.Gradchecked"]
    unverified = listed(done.stdout, "Functions not verified")
    assert unverified == ["ops.Bad", "ops.Once", "ops.OptedOut", "ops.Refuses"]
    assert "ops.Refuses (1 raised)" in done.stdout
    assert listed(done.stdout, "Functions imported but never exercised") == ["ops.Unused"]
    assert "GL518" in done.stdout.partition("Findings that failed no test")[2]


def test_strict_fails_on_cuts_and_ignore_leaves_rules_out(run_pytest):
    options = ("--gradlint", "--gradlint-strict", "--gradlint-ignore=GL501", "-k", "stays or call")
    options += ("--gradlint-output-format=github",)
    done = run_pytest(*options, ops=OPS, test_healthy=HEALTHY, test_faulty=FAULTY)
    assert "1 failed, 1 passed" in done.stdout
    assert "FAILED test_healthy.py::test_detached_encoder_stays" in done.stdout
    (annotation,) = [line for line in done.stdout.splitlines() if line.startswith("::")]
    assert "file=test_healthy.py" in annotation


PARTLY_DECIDED = """
import pytest, torch
from ops import *

@pytest.fixture(scope="module")
def early_loss():
    return Good.apply(torch.ones(3, requires_grad=True)).sum()

@pytest.mark.no_gradlint
def test_untraced(early_loss): ...

def test_forward_unseen(early_loss):
    early_loss.backward()

def test_decided():
    run(Good)
    run(Unused)

def test_without_backward(): ...
"""


@pytest.mark.parametrize(
    ("options", "outcome"),
    [((), " 4 passed in"), (("--gradlint-require-verified",), " 1 failed, 3 passed in")],
)
def test_a_function_with_an_undecided_call_is_not_verified(run_pytest, options, outcome):
    done = run_pytest("--gradlint", *options, ops=OPS, test_partly=PARTLY_DECIDED)
    assert outcome in done.stdout
    assert listed(done.stdout, "Functions verified") == ["ops.Unused"]
    assert listed(done.stdout, "Functions not verified") == ["ops.Good"]
    assert "ops.Unused (1 verified, resolution " in done.stdout
    assert "Not all is verified: the custom Function `ops.Good` went undecided" in done.stdout


def test_it_is_inert_without_the_flag(run_pytest):
    source = """
import sys, pytest

@pytest.mark.no_gradlint
def test_modules():
    loaded = {name for name in sys.modules if name.startswith(("torch", "gradlint"))}
    constants = {"gradlint.version", "gradlint.pytest_plugin.constants"}
    assert loaded - constants == {"gradlint", "gradlint.pytest_plugin"}
"""
    done = run_pytest(test_inert=source)
    assert done.returncode == 0, done.stdout
    assert "= gradlint =" not in done.stdout
    assert "unrecognized arguments" in run_pytest("-p", "no:gradlint", "--gradlint").stderr


def test_bad_settings_are_usage_errors(run_pytest, tmp_path):
    done = run_pytest("--gradlint", "--gradlint-ignore=GL999")
    assert (done.returncode, "unknown rule `GL999`" in done.stderr) == (4, True)
    (tmp_path / "gradlint.toml").write_text("ignor = []")
    done = run_pytest("--gradlint")
    assert (done.returncode, "did you mean `ignore`" in done.stderr) == (4, True)
