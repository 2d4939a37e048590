"""Built-ins whose backward is, by design, not the plain derivative of their forward.

Where it can, an entry says what the backward is meant to be, so that the op is still verified.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from gradlint.runtime.internals.trees import replace_leaves
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.replay.sandbox import widened


class Replayed(Protocol):
    """What a convention reads of a `Replay`."""

    call: Call
    wide: torch.dtype | None
    points: dict[int, Tensor]

    def value_of(self, index: int) -> Tensor: ...


Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Adjustment = Callable[[Replayed, int, Tensor], Tensor]


def _unchanged(replay: Replayed, index: int, direction: Tensor) -> Tensor:
    return direction


def _with_wide_dtypes(replay: Replayed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    lifted: Arguments = replace_leaves(
        (args, kwargs), torch.dtype, lambda dtype: widened(dtype, replay.wide)
    )
    return lifted


@dataclass(frozen=True)
class Convention:
    constrain: Adjustment = _unchanged
    """Restricts directions to those in which the backward is meant to be right."""
    displace: Adjustment = _unchanged
    """Applies the rescaling that the backward is meant to apply."""
    arguments: Callable[[Replayed, tuple[Any, ...], dict[str, Any]], Arguments] = _with_wide_dtypes
    excuse: str | None = None
    """Why a mismatch is deliberate, for ops whose intent cannot be stated."""
    advice: str | None = None
    """What to do about a mismatch that is a known trap."""


def _hermitian(replay: Replayed, index: int, direction: Tensor) -> Tensor:
    """Symmetrises a direction, for ops that read one triangle and return a symmetric gradient."""
    call = replay.call
    if "pinv" in call.callee.name and not (call.kwargs.get("hermitian") or True in call.args[1:]):
        return direction
    return (direction + direction.mH) / 2 if direction.dim() >= 2 else direction


def _triangular_factor(replay: Replayed, index: int, direction: Tensor) -> Tensor:
    call = replay.call
    factor = (
        call.args[0] if call.callee.short_name == "cholesky_inverse" else call.argument("input2")
    )
    if factor != Slot(index):
        return direction
    return direction.triu() if call.argument("upper") else direction.tril()


def _normalised(replay: Replayed, index: int, direction: Tensor) -> Tensor:
    """CTC's backward is right only for moves that keep each frame's probabilities summing to 1."""
    log_probs = replay.points[index]
    slack = max(
        tolerances.LEAST_ROUNDING,
        2 * tolerances.ROUNDING_ULPS * torch.finfo(replay.call.coarsest_dtype).eps,
    )
    if not float(log_probs.logsumexp(-1).abs().max()) < slack:
        return direction
    return direction - (log_probs.softmax(-1) * direction).sum(-1, keepdim=True)


def _embedding_rows(replay: Replayed, index: int, direction: Tensor) -> Tensor:
    call = replay.call
    if call.argument("weight") != Slot(index):
        return direction
    padding, by_frequency = call.argument("padding_idx"), call.argument("scale_grad_by_freq")
    if by_frequency:
        tokens = replay.value_of(call.argument("input", call.argument("indices")).index)
        counts = torch.bincount(tokens.flatten().long(), minlength=len(direction))
        direction = direction / counts.clamp(min=1)[:, None]
    if padding is not None and not (padding == -1 and call.callee.name == "torch.embedding"):
        rows = torch.tensor([padding % len(direction)], device=direction.device)
        direction = direction.index_fill(0, rows, 0)
    return direction


def _without_max_norm(replay: Replayed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """The weight was renormalised in place, outside the graph; the snapshot shows the result."""
    return args, {**kwargs, "max_norm": None} if "max_norm" in kwargs else kwargs


def _same_arguments(replay: Replayed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return args, kwargs


_EMBEDDING = Convention(displace=_embedding_rows, arguments=_without_max_norm)
_STRAIGHT_THROUGH = Convention(excuse="a straight-through estimator")
_SAMPLING = Convention(excuse="an implicit reparameterisation gradient")
_GUARDED = Convention(excuse="an epsilon guard that the backward treats differently")
_PLAIN = Convention()
_FOREIGN = Convention(arguments=_same_arguments)

_CONVENTIONS = {
    **dict.fromkeys(("embedding", "embedding_bag"), _EMBEDDING),
    **dict.fromkeys(
        ("cholesky", "cholesky_ex", "eigh", "eigvalsh", "pinv"), Convention(constrain=_hermitian)
    ),
    **dict.fromkeys(("cholesky_solve", "cholesky_inverse"), Convention(_triangular_factor)),
    **dict.fromkeys(("to", "type", "type_as"), Convention(excuse="a cast that loses precision")),
    "ctc_loss": Convention(
        constrain=_normalised,
        advice="its backward is only right for the output of `log_softmax`; normalise the "
        "scores with it, and add any other term to the loss separately",
    ),
    "normal": Convention(
        advice="sample as `mean + std * torch.randn_like(mean)`, or with `Normal.rsample()`"
    ),
    **dict.fromkeys(("_standard_gamma", "_sample_dirichlet", "_Dirichlet"), _SAMPLING),
    **dict.fromkeys(("gumbel_softmax", "fused_moving_avg_obs_fake_quant"), _STRAIGHT_THROUGH),
    **dict.fromkeys(
        ("binary_cross_entropy", "cosine_similarity", "gaussian_nll_loss", "logit"), _GUARDED
    ),
}


def convention_for(call: Call) -> Convention:
    name = call.callee.short_name
    if not call.callee.is_from_torch:
        return _FOREIGN
    if "fake_quant" in name:
        return _STRAIGHT_THROUGH
    return _CONVENTIONS.get(name.removeprefix("linalg_"), _PLAIN)
