"""What numerical libraries do on purpose, each with a faulty twin."""

import pytest
import torch
from torch import nn

import gradlint


def kinds(report):
    """The findings, or else the domains within which the Function is verified."""
    found = [f.evidence["kind"] if f.severity == "note" else f.code for f in report.findings]
    (evidence,) = report.summary["evidence"].values()
    is_verified = report.summary["verified"] == report.summary["nodes"]
    return found or [domain for domain in evidence["domains"].values() if is_verified]


def rotate(quaternion, point):
    vector, real = quaternion[..., :3], quaternion[..., 3:]
    twice = 2 * torch.linalg.cross(vector, point)
    return point + real * twice + torch.linalg.cross(vector, twice)


TANGENT = "with gradients in a rotation's tangent space"


@pytest.mark.parametrize(("factor", "found"), [(1, TANGENT), (-1, "GL501"), (1.02, "GL501")])
def test_a_gradient_in_the_tangent_space_of_a_pose(function, trace_call, factor, found):
    point = torch.randn(5, 3)

    def forward(pose):
        return pose[:, :3] + rotate(pose[:, 3:], point.to(pose.dtype))

    def backward(grad, pose):
        turn = factor * torch.linalg.cross(forward(pose), grad)
        return nn.functional.pad(torch.cat([grad, turn], -1), (0, 1))

    pose = torch.cat([torch.randn(5, 3), nn.functional.normalize(torch.randn(5, 4))], -1)
    assert kinds(trace_call(function(forward, backward), pose)) == [found]


@pytest.mark.parametrize(
    ("spread", "found"),
    [
        (lambda true: (true + true.T) / 2, "symmetric"),
        (lambda true: true.tril() + true.triu(1).T, "symmetric"),
        (lambda true: true.T, "GL501"),
        (lambda true: true + true.T, "GL501"),
    ],
)
def test_a_symmetric_leaf(function, trace_call, spread, found):
    root, vector = torch.randn(5, 5), torch.randn(5)
    product = function(
        lambda matrix: matrix @ vector.to(matrix.dtype),
        lambda grad, matrix: spread(grad.outer(vector.to(matrix.dtype))),
    )
    assert kinds(trace_call(product, root + root.T)) == [found]


@pytest.mark.parametrize(
    ("make", "found"),
    [
        (lambda weight: weight.tril().exp().tril(), "lower-triangular"),
        (lambda weight: weight, "GL501"),
        (lambda weight: weight.to(torch.float64), "GL501"),
    ],
)
def test_a_triangle_is_a_domain_only_if_the_caller_computes_it(function, trace_call, make, found):
    square = function(torch.square, lambda grad, x: 2 * grad * x + grad.triu(1))
    report = trace_call(lambda weight: square(make(weight)), torch.randn(4, 4).tril())
    assert kinds(report) == [found]


def test_a_fault_within_the_learnt_domain_fails(function, trace_call):
    square = function(torch.square, lambda grad, x: 2.1 * grad * x + grad.triu(1))
    report = trace_call(lambda weight: square(weight.exp().tril()), torch.randn(4, 4))
    assert kinds(report) == ["GL501"]


@pytest.mark.parametrize(("slope", "status"), [(2, "verified"), (3, "failed")])
def test_a_vectorised_jacobian(function, slope, status):
    square = function(torch.square, lambda grad, x: slope * grad * x)
    with gradlint.trace() as report:
        torch.autograd.functional.jacobian(square, torch.randn(3), vectorize=True)
    assert list(report.summary["custom_functions"].values()) == [{status: 1}]


def test_a_constant_with_a_solvers_residue_decides_nothing(function, trace_call):
    residue = function(lambda x: 1e-15 * (x > 0).to(x.dtype), lambda grad, x: 0 * grad)
    report = trace_call(residue, torch.randn(8).double())
    assert (report.findings, report.summary["inconclusive"]) == ([], 1)


def test_a_backward_that_applies_a_function_to_a_modules_weight(function):
    layer = nn.Module()
    layer.weight = nn.Parameter(torch.randn(4))
    double = function(lambda x: 2 * x, lambda grad, x: 2 * grad)
    square = function(torch.square, lambda grad, _: grad * double(layer.weight))
    with gradlint.trace(order=2) as report:
        square(layer.weight).sum().backward()
    assert not report.findings
    (evidence,) = report.summary["evidence"].values()
    assert ("second derivative", "held") in [(c["check"], c["answer"]) for c in evidence["checks"]]


@pytest.mark.parametrize(("factor", "found"), [(0.5, "factor"), (1, "GL501")])
def test_a_root_that_is_free_to_rotate(function, trace_call, factor, found):
    def forward(matrix):
        values, vectors = torch.linalg.eigh(matrix)
        return vectors * values.sqrt()

    root = torch.randn(4, 4).double()
    call = function(forward, lambda grad, matrix: factor * grad @ forward(matrix).inverse())
    matrix = root @ root.T + torch.eye(4)
    assert kinds(trace_call(call, matrix)) == [found]
    (of_square,) = kinds(trace_call(lambda x: (factor := call(x)) @ factor.T, matrix))
    assert of_square.startswith("under a loss that ignores" if found == "factor" else found)


@pytest.mark.parametrize(("factor", "found"), [(1, "factor"), (2, "GL501")])
def test_a_basis_of_a_null_space(function, trace_call, factor, found):
    def forward(matrix):
        return torch.linalg.svd(matrix).Vh[2:].mT

    def backward(grad, matrix):
        return -factor * matrix.pinverse().mT @ grad @ forward(matrix).mT

    assert kinds(trace_call(function(forward, backward), torch.randn(2, 5).double())) == [found]
