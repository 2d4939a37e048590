"""Each deliberate shape gets a note, and the same shape with a mistake in it fails."""

import pytest
import torch
from torch import nn

import gradlint


def q(x):
    return (x * 16).round() / 16


def step(x):
    return (x > 0).to(x.dtype)


def top(x):
    return x >= x.topk(4).values[:, -1:]


def lsq_forward(x, s):
    return (x / s).clamp(-7, 7).round() * s


def lsq(sign):
    def backward(g, x, s):
        z = x / s
        inside = z.abs() < 7
        slope = torch.where(inside, z.round() - z, 7 * z.sign())
        return g * inside, sign * 0.05 * (g * slope).sum()

    return lsq_forward, backward


def quantised_linear(backward):
    return lambda x, w, b: q(x) @ q(w).T + b, backward


X, LAYER, SCALED = [(16, 32)], [(16, 32), (32, 32), (32,)], [(16, 32), 0.4]
DELIBERATE = {
    "spike": (step, lambda g, x: g / (1 + (3 * x) ** 2), X),
    "narrow spike": (lambda x: step(x - 2), lambda g, x: g * ((x - 2).abs() < 0.25), X),
    "polynomial sign": (torch.sign, lambda g, x: g * (2 - 2 * x.abs()).relu(), X),
    "decreasing step": (lambda x: step(-x), lambda g, x: -g, X),
    "integer output": (lambda x: (x * 255).round(), lambda g, x: g, X),
    "top-k pass-through": (lambda x: x * top(x), lambda g, x: g, X),
    "arg-max": (lambda x: (x == x.amax(1, True)).to(x.dtype), lambda g, x: g, X),
    "learned step size": (*lsq(1), SCALED),
    "quantised layer": (
        *quantised_linear(lambda g, x, w, b: (g @ q(w), g.T @ q(x), g.sum(0))),
        LAYER,
    ),
    "unrounded operands": (*quantised_linear(lambda g, x, w, b: (g @ w, g.T @ x, g.sum(0))), LAYER),
    "binary weights": (lambda x, w: x @ w.sign().T, lambda g, x, w: (g @ w, g.T @ x), LAYER[:2]),
    "spikes into a layer": (
        lambda x, w: step(x) @ w.T,
        lambda g, x, w: (g @ w, g.T @ step(x)),
        LAYER[:2],
    ),
    "dynamic scale": (lambda x, s: (x / s).round() * s, lambda g, x, s: (g, None), SCALED),
    "stand-in": (lambda a, b: a.clone(), lambda g, a, b: (None, g), X * 2),
    "reversal of a pair": (lambda a, b: (a.clone(), b.clone()), lambda g, h, a, b: (-g, -h), X * 2),
    "clamp": (lambda x: x.clamp(-1, 1), lambda g, x: g, X),
}
MISTAKEN = {
    "none": (torch.round, lambda g, x: None, X),
    "zeros": (torch.sign, lambda g, x: 0 * g, X),
    "negated": (torch.round, lambda g, x: -g, X),
    "negated spike": (step, lambda g, x: -g / (1 + x**2), X),
    "inverted window": (torch.sign, lambda g, x: g * (x.abs() > 1), X),
    "rolled": (torch.sign, lambda g, x: g.roll(1, 0), X),
    "scaled up": (q, lambda g, x: 16 * g, X),
    "inverted top-k": (lambda x: x * top(x), lambda g, x: g * ~top(x), X),
    "negated step size": (*lsq(-1), SCALED),
    "transposed": (*quantised_linear(lambda g, x, w, b: (g @ q(w).T, g.T @ q(x), g.sum(0))), LAYER),
    "transposed result": (*quantised_linear(lambda g, x, w, b: (g @ w, x.T @ g, g.sum(0))), LAYER),
    "mean of a bias": (*quantised_linear(lambda g, x, w, b: (g @ w, g.T @ x, g.mean(0))), LAYER),
    "dead activations": (*quantised_linear(lambda g, x, w, b: (None, g.T @ x, g.sum(0))), LAYER),
    "transposed after spikes": (
        lambda x, w: step(x) @ w.T,
        lambda g, x, w: (g @ w.T, g.T @ step(x)),
        LAYER[:2],
    ),
    "swapped pair": (lambda a, b: (a.clone(), b.clone()), lambda g, h, a, b: (h, g), X * 2),
    "flipped identity": (torch.clone, lambda g, x: g.flip(0), X),
    "squared relu without its mask": (lambda x: x.relu() ** 2, lambda g, x: 2 * g * x, X),
    "wrong between the jumps": (lambda x: x * (x > 0.5), lambda g, x: g * x * (x > 0.5), X),
    "step size of the inner values": (
        lsq_forward,
        lambda g, x, s: (g, (g * (x.abs() < 1)).sum()),
        SCALED,
    ),
    "downhill clamp": (lambda x: x.clamp(-1, 1), lambda g, x: torch.where(x.abs() < 1, g, -g), X),
}


def values(shapes, seed):
    torch.manual_seed(seed)
    return [torch.tensor(s) if isinstance(s, float) else torch.randn(s) for s in shapes]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", DELIBERATE)
def test_a_deliberate_gradient_is_a_note_with_its_size(name, seed, function, trace_call):
    *methods, shapes = DELIBERATE[name]
    (finding,) = trace_call(function(*methods), *values(shapes, seed)).findings
    assert finding.severity == "note", finding.message
    assert finding.evidence["relative_gap"] > 1e-3


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", MISTAKEN)
def test_a_shape_excuses_only_what_it_explains(name, seed, function, trace_call):
    *methods, shapes = MISTAKEN[name]
    report = trace_call(function(*methods), *values(shapes, seed))
    assert report.failing()
    assert report.summary["failed"] == 1


@pytest.mark.parametrize(
    ("name", "fails"), [("spike", False), ("clamp", False), ("negated spike", True), ("none", True)]
)
def test_the_same_holds_in_a_half_only_kernel(name, fails, function, trace_call):
    forward, backward, shapes = (DELIBERATE | MISTAKEN)[name]

    def kernel(x):
        assert x.dtype is torch.bfloat16
        return forward(x)

    (finding,) = trace_call(function(kernel, backward), values(shapes, 0)[0].bfloat16()).findings
    assert (finding.severity != "note") == fails


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("formula", [lambda x: x.softmax(-1), lambda x: x.relu() ** 2])
def test_a_steep_half_only_kernel_is_no_step_function(formula, seed, function, trace_call):
    def kernel(x):
        assert x.dtype is torch.bfloat16
        with torch._C.DisableTorchFunction():
            return formula(x.float()).bfloat16()

    def first_row_doubled(g, x):
        with torch._C.DisableTorchFunction():
            gradient = torch.autograd.functional.vjp(formula, x.float(), g.float())[1]
            gradient[0] *= 2
            return gradient.bfloat16()

    x = values([(257, 130)], seed)[0].bfloat16()
    (finding,) = trace_call(function(kernel, first_row_doubled), x).failing()
    assert "first row" in finding.message


def test_an_estimator_that_is_masked_off_everywhere_is_not_dead(function, trace_call):
    sign = function(torch.sign, lambda g, x: g * (x.abs() < 1))
    assert trace_call(sign, torch.randn(8, 8).abs() + 2).failing() == []


def test_an_input_that_only_chooses_needs_no_gradient(function, trace_call):
    gate = function(lambda x, score: x * step(score), lambda g, x, score: (g * step(score), None))
    assert trace_call(gate, *torch.randn(2, 8, 8)).findings == []


class FixedPoint(torch.autograd.Function):
    """Solves z = tanh(z / 2 + x), and takes the gradient at the solution."""

    @staticmethod
    def forward(ctx, x, precision):
        z = torch.zeros_like(x)
        while ((new := (z / 2 + x).tanh()) - z).abs().max() > precision:
            z = new
        ctx.slope = 1 - new**2
        return new

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope / (1 - ctx.slope / 2), None


def test_a_loose_solver_is_a_note_whatever_its_tolerance_is_called(trace_call):
    (finding,) = trace_call(lambda x: FixedPoint.apply(x, 0.05), torch.randn(64)).findings
    assert (finding.severity, finding.evidence["kind"]) == ("note", "solver")
    assert "% from the true gradient" in finding.message


def test_a_coefficient_is_no_tolerance_whatever_it_is_called(trace_call):
    class Ridge(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, tol):
            return x + tol * x**2

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    assert trace_call(lambda x: Ridge.apply(x, 0.01), torch.randn(64)).failing()


@pytest.mark.parametrize(("factor", "fails"), [(1.0, False), (1.5, True)])
def test_a_sampler_is_held_to_its_mean(factor, fails, trace_call):
    class Normal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, root):
            ctx.root = root.detach().clone()
            ctx.draws = torch.randn(500, 2, dtype=root.dtype) @ root.T
            return ctx.draws.clone()

        @staticmethod
        def backward(ctx, grad):
            moved = grad.T @ ctx.draws @ (ctx.root @ ctx.root.T).inverse()
            return factor * (moved + moved.T) / 2 @ ctx.root

    (finding,) = trace_call(Normal.apply, torch.tensor([[1.0, 0.0], [0.5, 2.0]])).findings
    assert (finding.severity != "note") == fails


def test_a_dropout_that_forgets_its_mask_is_no_unbiased_sampler(function, trace_call):
    drop = function(lambda x: x * (torch.rand_like(x) > 0.1) / 0.9, lambda g, x: g)
    assert trace_call(drop, torch.randn(32)).failing()


@pytest.mark.parametrize(
    ("factor", "leaks", "fails"), [(1, False, False), (2, False, True), (1, True, True)]
)
def test_a_chain_is_judged_as_a_whole(factor, leaks, fails):
    class Circle(torch.autograd.Function):
        @staticmethod
        def forward(ctx, angle):
            return torch.stack([angle.cos(), angle.sin()], -1)

        @staticmethod
        def backward(ctx, grad):
            return factor * grad[..., 0]

    class Height(torch.autograd.Function):
        @staticmethod
        def forward(ctx, point):
            ctx.save_for_backward(point)
            return point[..., 1] * 3

        @staticmethod
        def backward(ctx, grad):
            along = 3 * grad * ctx.saved_tensors[0][..., 0]
            return torch.stack([along, torch.zeros_like(along)], -1)

    with gradlint.trace() as report:
        point = Circle.apply(nn.Parameter(torch.randn(6)))
        loss = Height.apply(point.view(2, 3, 2)).sin().sum()
        (loss + point.sum() if leaks else loss).backward()
    assert [f.severity != "note" for f in report.findings] == [fails, fails]


@pytest.mark.parametrize("seed", range(4))
def test_a_nearly_exact_backward_for_symmetric_input_is_a_note(seed, function, trace_call):
    def forward(matrix):
        return torch.linalg.eigvalsh(matrix + 1e-4 * matrix.diagonal().mean())

    def backward(grad, matrix):
        vectors = torch.linalg.eigh(matrix).eigenvectors
        return vectors * grad @ vectors.T

    (root,) = values([(6, 6)], seed)
    (finding,) = trace_call(lambda a: function(forward, backward)(a @ a.T), root).findings
    assert finding.evidence["kind"] == "constrained"


def test_a_clamp_just_inside_the_domain_of_acos_is_a_guard(function, trace_call):
    angle = function(
        lambda x: x.clamp(-1 + 1e-7, 1 - 1e-7).acos(),
        lambda g, x: -g * (1 - x * x).clamp(min=1e-7).rsqrt(),
    )
    report = trace_call(angle, torch.tensor([1.0, -1.0, 0.3, 0.5, 0.99999]))
    assert [each.severity for each in report.findings] == ["note"]


@pytest.mark.parametrize(("sign", "fails"), [(1, False), (-1, True), (0, True)])
def test_a_clipping_level_that_no_value_reaches_yet(function, trace_call, sign, fails):
    def forward(x, level):
        return (torch.minimum(x.relu(), level) * 15 / level).round() * level / 15

    def backward(grad, x, level):
        return grad * ((x > 0) & (x < level)), sign * (grad * (x >= level)).sum()

    level = nn.Parameter(torch.tensor(10.0))
    report = trace_call(lambda x: function(forward, backward)(x, level), torch.randn(16, 8))
    assert bool(report.failing()) == fails
