import pytest
import torch

from gradlint.core.domains import NAMES
from gradlint.runtime.domains import move_into, resolve, restrict

TOGETHER = [
    ("positive", "symmetric"),
    ("positive", "sums-to-one"),
    ("positive", "triangular"),
    ("symmetric", "sums-to-one"),
    ("lower-triangular", "unit-norm"),
]


@pytest.mark.parametrize("names", [*((name,) for name in NAMES), *TOGETHER], ids="+".join)
def test_tensors_move_into_a_domain_and_directions_stay_in_it(names):
    torch.manual_seed(0)
    outside, direction = torch.randn(2, 2, 4, 4, dtype=torch.float64)
    assert resolve(names, outside) is None
    point = move_into(names, outside)
    inward = restrict(resolve(names, point), point, direction)
    assert inward.norm() > 1
    assert resolve(names, point + 1e-6 * inward, tolerance=1e-9)
    assert move_into(names, outside.half()).dtype == torch.float16


def test_a_shape_that_does_not_fit_is_outside():
    assert move_into(["symmetric"], torch.ones(2, 3)) is None
    assert resolve(["triangular"], torch.zeros(3)) is None
