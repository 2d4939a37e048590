"""A deliberate shape must explain the whole backward."""

import pytest
import torch


def quantised(x):
    scale = x.abs().max() / 127
    return (x / scale).round() * scale, scale


def in_float8(x):
    return x.to(torch.float8_e4m3fn).to(x.dtype)


def masks_a_copy(g, x):
    g.clone()[x < 0] = 0
    return g


# Forward, a backward that is meant, and one with a mistake.
SHAPES = {
    "a dropped mask": (torch.relu, lambda g, x: g, masks_a_copy),
    "a mask that is never false": (
        torch.sign,
        lambda g, x: g * ((x > -1) & (x < 1)),
        lambda g, x: g * ((x > -1) | (x < 1)),
    ),
    "an input for a gradient": (torch.clone, lambda g, x: g + 0.1 * x, lambda g, x: x),
    "a scale applied twice": (
        lambda x: quantised(x)[0],
        lambda g, x: 0.5 * g,
        lambda g, x: g * quantised(x)[1],
    ),
    "float8": (in_float8, lambda g, x: g, lambda g, x: -g),
}


@pytest.mark.parametrize(("forward", "meant", "mistaken"), SHAPES.values(), ids=SHAPES)
def test_only_the_meant_backward_is_a_note(function, trace_call, forward, meant, mistaken):
    report = trace_call(function(forward, meant), torch.randn(8, 8))
    assert [each.code for each in report.findings] == ["GL514"]
    assert trace_call(function(forward, mistaken), torch.randn(8, 8)).failing()


def test_a_rare_jump_does_not_make_a_smooth_forward_a_step_function(function, trace_call):
    """Forward picks one of two opposite unit vectors, as a solver for eigenvectors does."""

    def side(x):
        return torch.where(x[:, :1] > 0, 1.0, -1.0)

    def forward(x):
        return side(x) * x / x.norm(dim=-1, keepdim=True)

    def backward(g, x):
        return side(x) * (g - forward(x) * (g * forward(x)).sum(-1, keepdim=True))

    assert trace_call(function(forward, backward), 3 * torch.randn(8, 4)).failing()


def test_a_binariser_that_takes_its_scale_from_the_data_is_a_step_function(function, trace_call):
    binarise = function(
        lambda x: torch.where(x > 0, 1.0, -1.0) * x.abs().mean(-1, keepdim=True),
        lambda g, x: g * (2 - 2 * x.abs()).clamp(min=0),
    )
    assert [each.code for each in trace_call(binarise, torch.randn(8, 4)).findings] == ["GL514"]


def test_a_hinge_needs_its_margin(function, trace_call):
    hinge = function(lambda x, y: (1 - x * y).clamp(min=0), lambda g, x, y: (-g * y, None))
    labels = torch.randn(32).sign()
    assert trace_call(lambda x: hinge(x, labels), 3 * torch.randn(32)).failing()


def test_normalising_one_element_does_not_fail(function, trace_call):
    def backward(g, x):
        size = x.norm(dim=-1, keepdim=True) + 1e-8
        return (g - x / size * (g * x / size).sum(-1, keepdim=True)) / size

    normalise = function(lambda x: x / (x.norm(dim=-1, keepdim=True) + 1e-8), backward)
    assert not trace_call(normalise, torch.randn(5, 1)).failing()
