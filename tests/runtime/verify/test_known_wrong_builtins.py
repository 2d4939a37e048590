"""Each built-in that the docs list as wrong is confirmed without gradlint, and then by it."""

import pytest
import torch
import torch.nn.functional as F

DUPLICATES = torch.tensor([[[1, 1]]])


def seeded_normal(mean, deviation):
    torch.manual_seed(0)
    return torch.normal(mean, deviation)


WRONG = {
    "as_strided_scatter": (lambda x: x.as_strided_scatter(x.new_ones(2), (2,), (3,)), (4,)),
    "max_unpool1d": (lambda x: F.max_unpool1d(x, DUPLICATES, 2), (1, 1, 2)),
    "max_unpool2d": (lambda x: F.max_unpool2d(x, DUPLICATES[None], 2), (1, 1, 1, 2)),
    "max_unpool3d": (lambda x: F.max_unpool3d(x, DUPLICATES[None, None], 2), (1, 1, 1, 1, 2)),
    "normal, mean": (lambda x: seeded_normal(x, 1.0), (3,)),
    "normal, deviation": (lambda x: seeded_normal(0.0, x.exp()), (3,)),
    "pinv": (
        lambda x: torch.linalg.pinv((x + x.T + x.new_ones(3, 3).triu(1)), hermitian=True),
        (3, 3),
    ),
    "native_group_norm": (
        lambda x: torch.native_group_norm(x, None, None, 1, 6, 3, 2, 0.5)[::2],
        (1, 6, 3),
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_gradcheck_and_gradlint_agree(name, trace_call):
    call, shape = WRONG[name]
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    is_right = torch.autograd.gradcheck(call, x, raise_exception=False)
    assert bool(trace_call(call, x.detach()).failing()) is not is_right
    if torch.__version__.startswith("2.13."):
        assert not is_right
