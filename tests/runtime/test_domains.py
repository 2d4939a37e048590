import pytest
import torch

from gradlint.output.coverage import coverage_lines
from gradlint.runtime.domains import move_into

SCRIPT = """
class F(torch.autograd.Function):  # gradlint: {comment}
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        {guard}
        return {forward}

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return {backward}

x = torch.load({path!r}).requires_grad_()
y = F.apply(x)
y.backward(torch.randn_like(y))
"""
# Each backward is right within the domain, and only there.
FORMULAS = {
    "symmetric": ("x @ x", "g @ x + x @ g + x.triu() - x.tril()"),
    "positive-definite": ("x.abs().diagonal() + (x @ x)[0]", "torch.diag(g) + "
        "torch.eye(5, dtype=g.dtype)[:, :1] * (x @ g) + x[0][:, None] * g"),
    "triangular": ("x.exp()", "(g * x.exp()).tril()"),
    "upper-triangular": ("x.exp()", "(g * x.exp()).triu()"),
    "positive": ("x.abs() * x", "2 * x * g"),
    "normalized": ("x.sin() * x.square().sum(-1, keepdim=True)", "g * x.cos()"),
    "positive+sums-to-one": ("x.sin() * x.abs().sum(-1, keepdim=True)", "g * x.cos()"),
}  # fmt: skip
DTYPES = {
    "float32": (torch.float32, "pass"),
    "float32 only": (torch.float32, "assert x.dtype is torch.float32"),
    "float16 only": (torch.float16, "assert x.dtype is torch.float16"),
}


@pytest.fixture
def trace_on(trace_source, tmp_path):
    def trace(x, comment, forward, backward, guard="pass", **options):
        torch.save(x, path := str(tmp_path / "x.pt"))
        words = {"forward": forward, "backward": backward, "guard": guard, "path": path}
        return trace_source(SCRIPT.format(comment=comment, **words), **options)

    return trace


def member(domain, dtype=torch.float32):
    names = domain.replace("ized", "ised").split("+")
    return move_into(names, torch.randn(5, 5)).to(dtype)


def codes(report):
    return [finding.code for finding in report.findings]


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("domain", FORMULAS)
def test_verified_within_the_domain_and_a_fault_inside_it_fails(domain, precision, trace_on):
    (forward, backward), (dtype, guard) = FORMULAS[domain], DTYPES[precision]
    x, comment = member(domain, dtype), f"domain[x]={domain}"
    report = trace_on(x, comment, forward, backward, guard)
    assert (codes(report), report.summary["verified"]) == ([], 1), report.summary["reasons"]
    assert "for `x` " in "".join(coverage_lines(report.summary))
    faulty = trace_on(x, comment, forward, f"({backward}) * (1 + 0.5 * x.cos())", guard)
    assert [finding.code for finding in faulty.failing()] == ["GL501"]
    assert "within its declared domain" in faulty.findings[0].message


@pytest.mark.parametrize("domain", FORMULAS)
def test_an_input_outside_its_domain_is_reported_at_the_call(domain, trace_on):
    report = trace_on(torch.randn(5, 5), f"domain[x]={domain}", "x.sin()", "g * x.cos()")
    assert [(f.name, f.line) for f in report.findings] == [("domain-not-met", 15)]
    assert report.summary["verified"] == 0


@pytest.mark.parametrize("domain", ["symmetric", "normalized"])
def test_second_order_stays_in_the_domain(domain, trace_on):
    forward, backward = FORMULAS[domain]
    x, comment = member(domain), f"domain[0]={domain}"
    (evidence,) = trace_on(x, comment, forward, backward, order=2).summary["evidence"].values()
    answers = {each["answer"] for each in evidence["checks"] if "second d" in each["check"]}
    assert answers == {"held"}
    cut = backward.replace("x", "x.detach()")
    assert codes(trace_on(x, comment, forward, cut, order=2)) == ["GL511"]


def test_tiny_probabilities_stay_positive(trace_on):
    x = (12 * torch.randn(5, 50)).softmax(-1)
    comment, guard = "domain[x]=positive+normalised", "assert (x > 0).all()"
    report = trace_on(x, comment, "(x * x.log()).sum(-1)", "g[:, None] * x.log()", guard)
    assert (codes(report), report.summary["verified"]) == ([], 1)


def test_a_start_of_all_ones_is_trained_within_the_domain(trace_on):
    report = trace_on(torch.ones(5, 5), "domain[x]=symmetric", *FORMULAS["symmetric"])
    assert (codes(report), report.summary["verified"]) == ([], 1)


def test_an_unknown_name_is_reported_at_the_class(trace_on):
    (finding,) = trace_on(torch.rand(3), "domain[X]=positive", "x.sin()", "g * x.cos()").findings
    assert (finding.name, finding.line) == ("domain-not-met", 2)
    assert "`X`, which is no input" in finding.message


@pytest.mark.parametrize(
    ("domain", "advised"),
    [("symmetric", "symmetric"), ("triangular", "lower-triangular"), ("normalized", "unit-norm")],
)
def test_a_mismatch_names_the_domain_that_explains_it(domain, advised, trace_on):
    forward, backward = FORMULAS[domain]
    (finding,) = trace_on(member(domain), "ignore[GL001]", forward, backward).findings
    assert f"domain[x]={advised}" in finding.help
    (finding,) = trace_on(member(domain), "ignore[GL001]", forward, f"x * ({backward})").findings
    assert "domain[" not in finding.help


def test_a_matrix_near_the_edge_stays_positive_definite(trace_on):
    basis = torch.linalg.qr(torch.randn(5, 5, dtype=torch.float64)).Q
    x = (basis * torch.tensor([1e-3, 0.1, 1, 1, 1])) @ basis.T
    guard = "assert x.dtype is torch.float32; torch.linalg.cholesky(x)"
    report = trace_on(
        ((x + x.T) / 2).float(), "domain[x]=positive-definite", "x @ x", "g @ x + x @ g", guard
    )
    assert (codes(report), report.summary["verified"]) == ([], 1), report.summary["reasons"]
