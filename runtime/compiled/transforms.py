"""What `torch.func` transforms compute, in plain autograd."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.numerics.vectors import random_vector, real_size, shaped_like
from gradlint.runtime.record import ownership

_Function = Callable[..., Any]


def on_first_sample(
    function: _Function,
    in_dims: Any,
    _out: Any,
    _random: Any,
    _chunks: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs a `vmap` on its first sample only. The arguments are those of torch's `vmap_impl`."""
    return function(
        *internals.map_batched(in_dims, args, lambda x, dim: x.select(dim, 0)), **kwargs
    )


def differentiated(
    function: _Function,
    argnums: int | Sequence[int] | None,
    has_aux: bool,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """As `grad_and_value`. Outputs that are no scalars get a random incoming gradient."""
    positions = [argnums] if isinstance(argnums, int) else argnums or range(len(args))
    args, is_nested = list(args), torch.is_grad_enabled()
    with torch.enable_grad():
        with internals.unobserved():
            is_nested &= any(each.requires_grad for each in tensors_in((args, kwargs)))
            for position in positions:
                args[position] = replace_leaves(args[position], Tensor, _variable)
        result = function(*args, **kwargs)
        outputs = [x for x in tensors_in(result[0] if has_aux else result) if x.requires_grad]
        with internals.unobserved():
            incoming = list(map(_incoming, outputs))
        variables = tensors_in([args[position] for position in positions])
        gradients = torch.autograd.grad(
            outputs, variables, incoming, create_graph=is_nested, materialize_grads=True
        )
    return gradients, result


def _variable(tensor: Tensor) -> Tensor:
    """A tensor of its own, as one that is passed twice is differentiated in one place only."""
    alias = internals.writable_alias(
        tensor if tensor.requires_grad else tensor.clone().requires_grad_()
    )
    assert alias.grad_fn is not None
    ownership.mark_as_scaffolding(alias.grad_fn)
    return alias


def _incoming(output: Tensor) -> Tensor:
    if not output.dim():
        return torch.ones_like(output)
    return shaped_like(random_vector(real_size(output), output.device, seed=41), output)
