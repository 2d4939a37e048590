"""Says how a call came to make a NaN or Inf, with the offending values and the usual cure."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.runtime.codes import non_finite_gradient
from gradlint.runtime.evidence import Fault
from gradlint.runtime.explain.elements import unravel
from gradlint.runtime.explain.nan_origin import holds
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.replay import Replay, ReplayError

_WHERE_TRAP = (
    "masking the result with `where` or an index does not help, since 0 times NaN or Inf is NaN; "
    "replace the bad values in the input, before this op"
)
_OVERFLOW = "compute this op in float32 or bfloat16, or rescale its input"
_DIVERGED = (
    "it overflows; if the values grew over the steps, lower the learning rate or clip the gradients"
)
_MASKED_ROW = "a row with every key masked has no softmax; leave one key visible, or skip the row"
_AT_ZERO = "its derivative is infinite at 0; add an epsilon, or clamp the input away from 0"
_CURES = {
    **dict.fromkeys(("sqrt", "rsqrt", "pow", "std", "norm", "vector_norm", "hypot"), _AT_ZERO),
    **dict.fromkeys(
        ("log", "log2", "log10", "log1p", "xlogy"),
        "clamp the input above 0, or use a fused op such as `log_softmax` or `logsigmoid`",
    ),
    **dict.fromkeys(("div", "truediv", "rdiv", "reciprocal"), "keep the divisor away from 0"),
    **dict.fromkeys(
        ("acos", "asin", "atanh", "acosh"), "clamp the input to just inside its domain"
    ),
    **dict.fromkeys(
        ("svd", "eigh", "eig"),
        "its backward divides by the gaps between the values, and two are equal; "
        "perturb the matrix, or use an iteration such as Newton-Schulz",
    ),
    **dict.fromkeys(
        (
            "softmax",
            "log_softmax",
            "logsumexp",
            "scaled_dot_product_attention",
            "multi_head_attention_forward",
        ),
        _MASKED_ROW,
    ),
    "exp": "it overflows; subtract the maximum first, or use `logsumexp` or `softplus`",
}


def explain_origin(
    call: Call, flow: ObservedGradients | None, *, is_loss_scaled: bool
) -> Fault | None:
    """None for an overflow that a loss scaler provokes on purpose."""
    incoming = [snapshot.value() for snapshot in flow.incoming.values()] if flow else []
    in_forward = _first_broken(
        [output.value() for output in call.outputs if not output.like.is_meta]
    )
    is_overflow = _is_finite_in_float64(call)
    may_overflow = call.callee.runs_foreign_code and call.coarsest_dtype is torch.float16
    if is_loss_scaled and in_forward is None and (is_overflow or may_overflow):
        return None
    # No node sent this call a bad gradient, so one that it received was spoilt on the way.
    if call.hooked_at is not None and in_forward is None and _first_broken(incoming):
        message = "this hook turns a finite gradient into NaN or Inf"
        advice = "guard what it divides by, since a gradient can be all zeros"
        return Fault(non_finite_gradient.RULE, message, help=advice, line=call.hooked_at)
    sent = [part.value() for parts in flow.outgoing.values() for part in parts] if flow else []
    broken = in_forward or _first_broken(sent) or _first_broken(_replayed(call, None, flow))
    kind = "NaN" if broken is None or broken[0][broken[1]].isnan() else "Inf"
    name = call.callee.bare_name.removeprefix("linalg_")
    # Where an output depends on a whole row or matrix, one element of the input tells nothing.
    is_local = _CURES.get(name) is not _MASKED_ROW and "linalg" not in call.callee.name
    values = _values_at(call, *broken) if broken and is_local else {}
    given = [
        call.input_name(i)
        for i, item in enumerate(call.inputs)
        if holds(item.snapshot, Tensor.isnan)
    ]
    actor = "this Function" if call.callee.is_custom else f"`{call.callee.name}`"
    if given:
        message = f"{actor} is given NaN in `{given[0]}`, and its backward passes it on"
    elif in_forward:
        message = f"{actor} computes {kind} in forward, and it reaches the gradients"
    else:
        message = f"{kind} is born in the backward of {actor}"
    if values and not given:
        message += ", where " + " and ".join(
            f"`{name}` is {value}" for name, value in values.items()
        )
    is_masked_later = broken is not None and any(
        v.shape == broken[0].shape and v.layout == torch.strided and v[broken[1]] == 0
        for v in incoming
    )
    cure = _CURES.get(name) if not given else "replace the missing values before this op"
    if is_overflow and call.coarsest_dtype is torch.float16:
        message, cure = f"{message}: float16 overflows", _OVERFLOW
    elif is_masked_later and cure is not _MASKED_ROW and not call.callee.is_custom:
        cure = _WHERE_TRAP
    elif is_overflow and cure is None:
        cure = _DIVERGED
    evidence = {"kind": kind, "values": values, "in_forward": in_forward is not None}
    if broken:
        evidence |= {"index": list(broken[1]), "count": int((~broken[0].isfinite()).sum())}
    return Fault(non_finite_gradient.RULE, message, evidence, help=cure)


def _first_broken(tensors: Sequence[Tensor | None]) -> tuple[Tensor, tuple[int, ...]] | None:
    """A tensor with a NaN or else an Inf, and where the first one is."""
    dense = [tensor.detach().to_dense() for tensor in tensors if tensor is not None]
    for test in (Tensor.isnan, Tensor.isinf):
        for tensor in dense:
            if (found := test(tensor).flatten()).any():
                return tensor, unravel(int(found.byte().argmax()), tensor.shape)
    return None


def _values_at(call: Call, broken: Tensor, index: tuple[int, ...]) -> dict[str, str]:
    """The inputs' elements at the broken one's position, for those of its shape."""
    return {
        call.input_name(position): f"{item.snapshot.value()[index].item():.4g}"
        for position, item in enumerate(call.inputs[:3])
        if item.is_argument
        and item.snapshot.like.shape == broken.shape
        and item.snapshot.like.layout == torch.strided
        and not item.snapshot.like.is_meta
    }


def _is_finite_in_float64(call: Call) -> bool:
    gradients = _replayed(call, torch.float64)
    return bool(gradients) and _first_broken(gradients) is None


def _replayed(
    call: Call, wide: torch.dtype | None, flow: ObservedGradients | None = None
) -> list[Tensor | None]:
    """A built-in's outputs and gradients, for the flow's incoming gradients, or else for ones."""
    if call.callee.runs_foreign_code or call.skip_reason is not None:
        return []
    with contextlib.suppress(ReplayError, ReplayRefused), leaving_no_trace(call):
        run = Replay(call, wide).run()
        real = flow.incoming if flow else {}
        incoming = [
            real[index].value() if index in real else torch.ones_like(output)
            for index, output in enumerate(run.outputs)
        ]
        return [*run.outputs, *run.vjp(incoming).values()]
    return []
