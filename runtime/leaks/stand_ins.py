"""The ops that the second graph runs differently, or not at all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.core import ops
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.record import effects
from gradlint.runtime.record.callee import Callee

_BOOKKEEPING = frozenset(
    """register_hook register_post_accumulate_grad_hook requires_grad_ detach_ share_memory_
    record_stream item tolist __float__ __int__ data_ptr numpy __array__ __dlpack__""".split()
)
_FLAT = ops.STEPS | {"floor_divide", "floordiv", "ifloordiv", "rfloordiv", "heaviside"}
"""Ops whose result depends on their operands, though its gradient is zero or is not defined."""
_RECURRENT = frozenset("lstm gru rnn_tanh rnn_relu".split())


def computes_nothing(callee: Callee) -> bool:
    return callee.short_name in _BOOKKEEPING or callee.short_name.endswith("=")


def skip_reason(callee: Callee, args: Sequence[Any], tensors: Sequence[Tensor]) -> str | None:
    """Why running the op twice would change the program."""
    if "c10d" in callee.name or "torch.distributed" in str(getattr(callee.run, "__module__", "")):
        return f"`{callee.name}` communicates with other ranks"
    drops_out = any(isinstance(each, float) and each > 0 for each in args)
    if callee.short_name in _RECURRENT and tensors[0].is_cuda and drops_out:
        return "cuDNN's dropout cannot be repeated; set the recurrent layer's `dropout` to 0"
    return None


def run(callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = callee.short_name
    if name in ("detach", "data") and args:
        # The value still depends on it. Half, so that `x + (q - x).detach()` does not cancel.
        alias = args[0].view_as(args[0])
        if alias.requires_grad:
            alias.register_hook(lambda gradient: None if gradient is None else gradient / 2)
        return alias
    if callee.bare_name in _FLAT or kwargs.get("rounding_mode"):
        return _with_unit_slope(callee, args, kwargs)
    if name == "batch_norm":
        given = dict(zip(callee.parameter_names, args, strict=False)) | dict(kwargs)
        if given.get("training"):
            return _with_fixed_statistics(given)
    return callee.run(*args, **kwargs)


def _with_unit_slope(callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """The op's values, with a gradient to each operand. In place if the op is."""
    operands = [each for each in tensors_in((args, kwargs)) if each.requires_grad]
    # Unequal weights, so that `a // -a` does not cancel.
    zero = sum((each - each.detach()) / (1 + n) for n, each in enumerate(operands))
    plain_args, plain_kwargs = replace_leaves((args, kwargs), Tensor, lambda t: t.detach().clone())
    result: Tensor = callee.run(*plain_args, **plain_kwargs) + zero
    written = effects.written_by(callee, args, kwargs)
    return written[0].copy_(result) if written else result


def _with_fixed_statistics(given: Mapping[str, Any]) -> Tensor:
    batch, weight = given["input"], given.get("weight")
    values = batch.detach().to((batch if weight is None else weight).dtype)
    variance, mean = torch.var_mean(values, [0, *range(2, batch.dim())], correction=0)
    return torch.nn.functional.batch_norm(
        batch, mean, variance, weight, given.get("bias"), eps=given.get("eps", 1e-5)
    )
