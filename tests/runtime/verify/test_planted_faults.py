"""The checker is tested with backwards that are known to be wrong, and with their healthy twins."""

import itertools

import numpy
import pytest
import torch


def without_largest(gradient):
    return gradient.flatten().index_fill(0, gradient.abs().argmax(), 0).view_as(gradient)


FAULTS = {
    "sign": lambda g, x: -g * x.cos(),
    "factor": lambda g, x: 1.0001 * g * x.cos(),
    "transposed": lambda g, x: (g * x.cos()).T,
    "sign-of-incoming": lambda g, x: g.abs() * x.cos(),
    "ignores-incoming": lambda g, x: x.cos(),
    "zero": lambda g, x: torch.zeros_like(x),
    "none": lambda g, x: None,
    "formula": lambda g, x: without_largest(g * x.cos()),
}


@pytest.mark.parametrize("side", [3, 200])
@pytest.mark.parametrize("pattern", FAULTS)
def test_each_pattern_is_caught_and_named(pattern, side, device, function, trace_call):
    report = trace_call(
        function(torch.sin, FAULTS[pattern]), torch.randn(side, side, device=device)
    )
    (finding,) = report.failing()
    assert finding.evidence["pattern"] == pattern
    assert report.summary["failed"] == 1


def test_the_one_wrong_element_among_many_is_found(device, function, trace_call):
    def backward(grad, x):
        gradient = grad * x.cos()
        gradient[217, 83] *= 3
        return gradient

    x = torch.rand(300, 300, device=device)
    (finding,) = trace_call(function(torch.sin, backward), x).failing()
    worst = finding.evidence["worst_element"]
    assert worst["index"] == [217, 83]
    assert worst["claimed"] == pytest.approx(3 * worst["measured"], rel=1e-4)


def test_a_small_input_cannot_hide_behind_a_large_one(device, function, trace_call):
    affine = function(lambda x, b: 1e4 * x + 1e-3 * b, lambda g, x, b: (1e4 * g, 2e-3 * g.sum()))
    x, bias = torch.randn(50, 50, device=device), torch.tensor(0.0, device=device)
    (finding,) = trace_call(affine, x, bias).failing()
    assert finding.evidence["factor"] == pytest.approx(2, rel=1e-2)


def test_swapped_gradients_are_named(device, function, trace_call):
    product = function(torch.mul, lambda g, a, b: (g * a, g * b))
    (finding,) = trace_call(product, *torch.randn(2, 5, device=device)).failing()
    assert finding.evidence["pattern"] == "swapped"


def test_a_wrong_term_of_a_sum_is_not_called_swapped(function, trace_call):
    total = function(torch.add, lambda g, a, b: (g, 2 * g))
    (finding,) = trace_call(total, *torch.randn(2, 5)).failing()
    assert finding.message == "backward returns 2 times the true gradient of `inputs[1]`"


def numpy_sine(x):
    return torch.from_numpy(numpy.sin(x.detach().numpy().astype("float32"))).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_a_float32_only_kernel_gets_a_real_verdict(factor, dtype, function, trace_call):
    sine = function(numpy_sine, lambda g, x: factor * g * x.cos())
    report = trace_call(sine, torch.randn(40, 40, dtype=dtype))
    assert report.summary["verified" if factor == 1 else "failed"] == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("factor", [1.0, 1.25, -1.0])
def test_a_half_only_kernel_gets_a_real_verdict(factor, dtype, device, function, trace_call):
    def kernel(x):
        assert x.element_size() == 2
        return x.tanh()

    tanh = function(kernel, lambda g, x: factor * g * (1 - x.tanh() ** 2))
    report = trace_call(tanh, torch.randn(64, 64, dtype=dtype, device=device))
    assert report.summary["verified" if factor == 1 else "failed"] == 1


def test_a_fault_at_a_kink_is_found_nearby(device, function, trace_call):
    largest = function(torch.amax, lambda g, x: 2 * g * (x == x.max()) / (x == x.max()).sum())
    assert trace_call(largest, torch.zeros(6, device=device)).summary["failed"] == 1


SURROGATES = {
    "step": (torch.sign, lambda g, x: g * (x.abs() < 1)),
    "clamp": (lambda x: x.clamp(-0.5, 0.5), lambda g, x: g),
    "identity": (torch.clone, lambda g, x: g.clamp(-0.1, 0.1)),
    "epsilon": (lambda x: x.abs().log(), lambda g, x: g * x.sign() / (x.abs() + 1e-3)),
}


@pytest.mark.parametrize("kind", SURROGATES)
def test_a_recognised_surrogate_is_a_note(kind, device, function, trace_call):
    report = trace_call(function(*SURROGATES[kind]), torch.randn(8, 8, device=device))
    assert [(f.severity, f.evidence["kind"]) for f in report.findings] == [("note", kind)]
    assert report.summary["surrogate"] == 1


def test_a_scaled_quantiser_is_a_note(device, function, trace_call):
    binarise = function(lambda w: w.sign() * w.abs().mean(), lambda g, w: g)
    report = trace_call(binarise, torch.randn(8, 8, device=device))
    assert [finding.severity for finding in report.findings] == ["note"]


MASK = torch.arange(16) % 2
NOT_SURROGATES = {
    "flipped mask": (torch.relu, lambda g, x: g * (x < 0)),
    "forgotten dropout mask": (lambda x: x * MASK, lambda g, x: g),
    "scaled relu": (torch.relu, lambda g, x: 2 * g * (x > 0)),
    "signed root": (lambda x: x.sign() * x.abs().sqrt(), lambda g, x: g * x.abs().sqrt()),
}


@pytest.mark.parametrize("name", NOT_SURROGATES)
def test_a_mistake_that_resembles_a_surrogate_fails(name, function, trace_call):
    report = trace_call(function(*NOT_SURROGATES[name]), torch.randn(16))
    assert [finding.code for finding in report.failing()] == ["GL501"]


def test_a_gain_of_one_does_not_make_an_identity(device, function, trace_call):
    scale = function(torch.mul, lambda g, x, gain: (g * gain, 2 * g * x))
    report = trace_call(scale, torch.randn(5, device=device), torch.ones(5, device=device))
    assert report.summary["failed"] == 1


def test_a_small_diffuse_gap_gets_a_note_with_its_size(device, function, trace_call):
    sine = function(torch.sin, lambda g, x: g * (x.cos() + 2e-4 * (9 * x).sin()))
    report = trace_call(sine, torch.randn(30, 30, device=device))
    (note,) = report.findings
    assert (note.severity, note.evidence["kind"], report.summary["surrogate"]) == (
        "note",
        "approximate",
        1,
    )
    assert "0.02" in note.message


def test_a_random_backward_is_inconclusive(device, function, trace_call):
    estimator = function(torch.sin, lambda g, x: g * x.cos() * 2 * torch.rand_like(x))
    report = trace_call(estimator, torch.randn(9, device=device))
    assert (report.findings, report.summary["inconclusive"]) == ([], 1)


def test_zero_for_want_of_a_perturbation_is_not_verified(function, trace_call):
    deaf = function(lambda x: torch.ones(3), lambda g, x: torch.zeros_like(x))
    assert trace_call(deaf, torch.randn(3)).summary["inconclusive"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_large_builtin_is_verified_only_if_its_real_gradient_was_right(dtype, device, trace_call):
    def tanh_with(overwritten):
        def call(x):
            y = x.t().tanh()
            y.data[:overwritten] = 0
            return y

        return call

    x = torch.randn(400, 400, dtype=dtype, device=device)
    values = x.clone()
    assert trace_call(tanh_with(0), x).summary["verified"] == 2
    assert torch.equal(x, values)
    assert [f.code for f in trace_call(tanh_with(40), x).findings] == ["GL507"]


def test_a_large_wrong_builtin_is_caught(trace_call):
    shifts = torch.randint(-2, 2, (400, 400))
    x = torch.randn(400, 400, requires_grad=True)
    (claimed,) = torch.autograd.grad(torch.ldexp(x, shifts).sum(), x)
    is_wrong = not torch.equal(claimed, 2.0**shifts)
    assert bool(trace_call(lambda x: torch.ldexp(x, shifts), x.detach()).failing()) == is_wrong


def test_a_kernel_that_is_right_only_in_float64_fails(function, trace_call):
    sine = function(torch.sin, lambda g, x: g * x.cos() * (1 if x.dtype is torch.float64 else 1.3))
    (finding,) = trace_call(sine, torch.randn(30, 4)).failing()
    assert finding.evidence["factor"] == pytest.approx(1.3, 1e-2)


def test_a_strided_gradient_of_the_real_step_is_misread(function, trace_call):
    double = function(lambda x: 2 * x, lambda g, x: 2 * g.as_strided(g.shape, (g.shape[1], 1)))
    weights = torch.randn(4, 3)
    (finding,) = trace_call(lambda x: (double(x).t() * weights).sum(), torch.randn(3, 4)).failing()
    assert "misreads a strided incoming gradient" in finding.message
    assert finding.evidence["strides"] == [[1, 3]]


@pytest.mark.parametrize(
    ("unwritten", "codes"), [(slice(8, None), ["GL521"]), (slice(None, None, 3), [])]
)
def test_native_memory_left_at_the_end_is_told_from_noise(unwritten, codes, function, trace_call):
    runs = itertools.count(5)

    def backward(g, x):
        gradient = 2 * g
        gradient[unwritten] = 4.0 ** (next(runs) % 11)
        return gradient

    report = trace_call(function(lambda x: 2 * x, backward), torch.randn(10, 4))
    assert [each.code for each in report.failing()] == codes
    assert report.summary["verified"] == 0


@pytest.mark.parametrize("factor", [1, 0.5])
def test_a_small_output_of_a_half_kernel_cannot_hide(factor, function, trace_call):
    def forward(x):
        assert x.dtype is torch.bfloat16
        return 100 * x, x.tanh()

    pair = function(forward, lambda g, h, x: 100 * g + factor * h * (1 - x.tanh() ** 2))
    report = trace_call(pair, torch.randn(16, 16, dtype=torch.bfloat16))
    assert report.summary["verified"] == (factor == 1)


def test_a_tensor_in_a_list_is_named_by_its_place(trace_call):
    @torch.library.custom_op("planted::total", mutates_args=())
    def total(terms: list[torch.Tensor]) -> torch.Tensor:
        return terms[0] + terms[1]

    total.register_autograd(lambda ctx, g: [g, 2 * g])
    (finding,) = trace_call(lambda *terms: total(terms), *torch.randn(2, 3)).failing()
    assert finding.evidence["input"] == "terms[1]"


@pytest.mark.parametrize(
    ("factor", "cure"),
    [
        (2 / 3, "multiply the gradient by 1.5,"),
        (1e-4, "by 10000,"),
        (0.9, "divide the gradient by 0.9,"),
    ],
)
def test_a_factor_is_cured_by_a_round_number(factor, cure, function, trace_call):
    (finding,) = trace_call(
        function(torch.exp, lambda g, x: factor * g * x.exp()), torch.randn(5)
    ).findings
    assert cure in finding.help


def test_an_overflow_is_put_down_to_divergence(trace_call):
    (finding,) = trace_call(lambda x: (x @ x).square(), torch.full((2, 2), 1e30)).findings
    assert "lower the learning rate" in finding.help
