"""Which restrictions are plausible for which input."""

import pytest


@pytest.mark.parametrize(
    ("parameters", "forward", "backward"),
    [
        ("x, weight", "return x @ weight", "return grad @ weight, x.mT @ grad"),
        ("x, bias", "return x + bias", "return grad, None"),
        ("x", "return x.clamp(min=0) * x", "return 2 * x * grad"),
        ("x, fn", "return fn(x).sin() * 0 + 2 * x", "return 3 * grad, None"),
    ],
)
def test_a_common_fault_is_not_taken_for_a_precondition(project, parameters, forward, backward):
    assert project.write(parameters, forward, backward).examine().verdicts == {"failed"}


@pytest.mark.parametrize(
    ("parameters", "forward", "backward", "words"),
    [
        ("a", "return a.det()", "return grad * a.det() * a.inverse()", "`a` is symmetric"),
        (
            "z, t",
            "return -(t * z.log_softmax(-1)).sum()",
            "return grad * (z.softmax(-1) - t), -grad * z.log_softmax(-1)",
            "`t` is probabilities",
        ),
        (
            "a, x",
            "assert a.is_sparse; return a @ x",
            "return (grad @ x.mT).sparse_mask(a), a @ grad",
            "`a` is symmetric",
        ),
    ],
)
def test_a_precondition_of_one_input(project, parameters, forward, backward, words):
    outcome = project.write(parameters, forward, backward).examine()
    assert outcome.verdicts == {"verified"}
    assert words in outcome.origin


@pytest.mark.parametrize(
    ("parameters", "forward", "backward", "words"),
    [
        ("x, slope", "return x.sin()", "return grad * slope, None", "only backward reads"),
        ("x", "return 3 * x + ~x.bool() * 4", "return -grad", "exact zeros"),
    ],
)
def test_a_sign_of_another_use_leaves_it_undecided(project, parameters, forward, backward, words):
    outcome = project.write(parameters, forward, backward).examine()
    assert outcome.verdicts == {"inconclusive"}
    assert words in outcome.reason


@pytest.mark.parametrize(("factor", "verdict"), [(1, "verified"), (2, "failed")])
def test_two_restrictions_at_once(project, factor, verdict):
    backward = f"return (grad @ a).tril(), {factor} * chol.mT @ grad"
    outcome = project.write("chol, a", "return chol @ a", backward).examine()
    assert outcome.verdicts == {verdict}
    assert "`chol` is lower triangular" in outcome.origin


def test_several_inputs_may_be_constants(project):
    outcome = project.write("x, a, b", "return x * a + b", "return grad * a, None, None").examine()
    assert outcome.verdicts == {"verified"}
    assert "`a` and `b` are constant" in outcome.origin
