"""A mismatch on invented inputs is excused only by a restriction under which backward is right."""

import pytest

from gradlint.runtime.examine import preconditions
from gradlint.runtime.search.invent import searches

# The parameters, forward, a backward that is right within the restriction, and words for that.
RESTRICTED = {
    "symmetric": ("a, x", "return a @ x", "return grad @ x.mT, FACTOR * a @ grad", "`a` is"),
    "inverse": (
        "a",
        "return a.logdet()",
        "return FACTOR * grad[..., None, None] * a.inverse()",
        "`a` is symmetric",
    ),
    "sparse": (
        "a, x",
        "assert a.is_sparse; return a @ x",
        "return (grad @ x.mT).sparse_mask(a), FACTOR * a @ grad",
        "`a` is symmetric",
    ),
    "probabilities": (
        "z, target",
        "return -(target * z.log_softmax(-1)).sum()",
        "return FACTOR * grad * (z.softmax(-1) - target), -grad * z.log_softmax(-1)",
        "`target` is probabilities",
    ),
    "positive": (
        "x",
        "return (x * x) ** 1.5",
        "return FACTOR * 3 * x * x * grad",
        "`x` is positive",
    ),
    "constant": ("x, y", "return x * y", "return FACTOR * grad * y, None", "`y` is a"),
    "constants": (
        "x, a, b",
        "return x * a + b",
        "return FACTOR * grad * a, None, None",
        "`a` and `b` are constant",
    ),
}


@pytest.mark.parametrize("case", RESTRICTED)
def test_a_guessed_precondition_is_inconclusive(project, case):
    parameters, forward, backward, words = RESTRICTED[case]
    outcome = project.write(parameters, forward, backward.replace("FACTOR", "1")).examine()
    assert (outcome.verdicts, outcome.codes) == ({"inconclusive"}, ["GL530"])
    assert words in outcome.origin
    assert words in outcome.findings[0].message


@pytest.mark.parametrize("case", RESTRICTED)
def test_a_fault_within_the_precondition_fails(project, case):
    parameters, forward, backward, _ = RESTRICTED[case]
    outcome = project.write(parameters, forward, backward.replace("FACTOR", "1.5")).examine()
    assert outcome.verdicts == {"failed"}, outcome.reason


@pytest.mark.parametrize(
    ("parameters", "forward", "backward"),
    [
        pytest.param("x", "return x.abs() * x", "return 2 * x * grad", id="positive, under abs"),
        pytest.param("x", "return x.clamp(min=0) * x", "return 2 * x * grad", id="a lost mask"),
        pytest.param(
            "x",
            "return x / x.norm(dim=-1, keepdim=True)",
            "return grad - x * (grad * x).sum(-1, keepdim=True)",
            id="unit norm, where forward normalises",
        ),
        pytest.param(
            "x",
            "return x - x.mean(-1, keepdim=True) + 1 / x.shape[-1]",
            "return grad - grad.sum(-1, keepdim=True)",
            id="probabilities, which forward leaves as they are",
        ),
        pytest.param(
            "x, scale", "return x * scale", "return grad * scale**2, None", id="a factor of 1"
        ),
        pytest.param(
            "x, fn", "return fn(x).sin() * 0 + 2 * x", "return 3 * grad, None", id="a callable"
        ),
    ],
)
def test_a_restriction_that_only_hides_the_fault_is_no_excuse(
    project, parameters, forward, backward
):
    assert project.write(parameters, forward, backward).examine().verdicts == {"failed"}


@pytest.mark.parametrize(("reduce", "verdict"), [("sum", "verified"), ("mean", "failed")])
def test_a_batch_of_one_does_not_excuse_a_wrong_reduction(project, reduce, verdict):
    backward = f"return grad * weight, (grad * x).reshape(-1, len(weight)).{reduce}(0)"
    forward = "assert weight.dim() == 1; return x * weight"
    assert project.write("x, weight", forward, backward).examine().verdicts == {verdict}


@pytest.mark.parametrize(
    ("name", "slope", "words"),
    [
        ("y", "y.flip(0)", "forward does not read `y`"),
        ("y", "float(y)", "`y`"),
        ("slope", "slope", "only backward reads `slope`"),
    ],
)
def test_an_argument_that_only_backward_reads_leaves_it_undecided(project, name, slope, words):
    project.write(f"x, {name}", "return x.sin()", f"return grad * {slope}, None")
    outcome = project.examine()
    assert (outcome.verdicts, outcome.codes) == ({"inconclusive"}, ["GL530"])
    assert words in outcome.reason


@pytest.mark.parametrize(
    ("second", "verdict"),
    [("x.detach().exp()", "inconclusive"), ("other.view(x.shape)", "failed")],
)
def test_arguments_that_a_caller_computes_together_leave_it_undecided(
    project, monkeypatch, second, verdict
):
    """Backward is right only where `y` is `exp(x)`, and the caller cannot be run."""
    monkeypatch.setattr(searches, "_HEAD_START", 1)
    monkeypatch.setattr(searches, "_MOST_WORK", 20_000)
    monkeypatch.setattr(
        preconditions, "restrictions_of", lambda *_, **__: ()
    )  # None helps, and they take long.
    caller = f"""
    def run(x, other):
        import absent_kernels
        y = {second}
        return Op.apply(x, y)
    """
    project.write("x, y", "return x.exp() + y", "return grad * y, grad", caller)
    outcome = project.examine()
    assert outcome.verdicts == {verdict}
    assert verdict == "failed" or "`run` computes `x` and `y` together" in outcome.reason


def test_weights_that_forward_divides_by_their_sum_are_read(project):
    forward = "return (x.sin() * w).sum() / w.sum()"
    backward = (
        "return grad * x.cos() * w, grad * (x.sin() - (x.sin() * w).sum() / w.sum()) / w.sum()"
    )
    assert project.write("x, w", forward, backward).examine().verdicts == {"failed"}


def test_a_steady_factor_is_not_blamed_on_arguments_that_a_caller_computes_together(project):
    caller = """
    def run(x):
        import absent_kernels
        y = x.detach().exp()
        return Op.apply(x, y)
    """
    project.write("x, y", "return x.exp() + y", "return 1.1 * grad * x.exp(), grad", caller)
    assert project.examine().verdicts == {"failed"}


def test_a_forward_that_looks_for_exact_zeros_leaves_it_undecided(project):
    outcome = project.write("x", "return 3 * x + ~x.bool() * 4", "return -grad").examine()
    assert outcome.verdicts == {"inconclusive"}
    assert "exact zeros" in outcome.reason


@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (2, "failed")])
def test_two_restrictions_at_once(project, factor, verdict):
    backward = f"return (grad @ a).tril(), {factor} * chol.mT @ grad"
    outcome = project.write("chol, a", "return chol @ a", backward).examine()
    assert outcome.verdicts == {verdict}
    assert "`chol` is lower triangular" in outcome.origin


@pytest.mark.parametrize(("factor", "verdict"), [("1", "verified"), ("1.5", "failed")])
def test_a_declared_domain_needs_no_excuse(project, factor, verdict):
    backward = f"return grad @ x.mT, {factor} * a @ grad"
    project.write("a, x", "return a @ x", backward, comment="  # gradlint: domain[a]=symmetric")
    outcome = project.examine()
    assert (outcome.verdicts, outcome.origin) == ({verdict}, "invented")
    assert "GL530" not in outcome.codes


def test_an_example_is_never_excused(project):
    project.write("x", "return (x * x) ** 1.5", "return 3 * x * x * grad")
    project.declare_example("def make(): return (torch.randn(9, requires_grad=True),)")
    assert project.examine().verdicts == {"failed"}


@pytest.mark.parametrize("name", ["weight", "adj"])
def test_the_name_of_a_matrix_decides_nothing_and_the_advice_settles_it(project, name):
    code = (f"x, {name}", f"return x @ {name}", f"return grad @ {name}, x.mT @ grad")
    outcome = project.write(*code).examine()
    assert outcome.verdicts == {"inconclusive"}
    line = outcome.findings[0].help.split("`")[1]
    assert project.write(*code, comment=f"  {line}").examine().verdicts == {"verified"}


def test_a_forward_that_reads_one_triangle_shows_its_domain(project):
    forward = "return torch.linalg.eigvalsh(a)"
    backward = "v = torch.linalg.eigh(a)[1]; return (v * grad[..., None, :]) @ v.mT"
    assert project.write("a", forward, backward).examine().verdicts == {"verified"}


def test_an_input_without_a_gradient_is_a_constant_once_that_is_asserted(project):
    outcome = project.write("x, bias", "return x + bias", "return grad, None").examine()
    assert outcome.verdicts == {"inconclusive"}
    forward = "assert not bias.requires_grad; return x + bias"
    assert project.write("x, bias", forward, "return grad, None").examine().verdicts == {"verified"}
