"""Runs of a replay under forward AD and under `vmap`, which use a Function's other rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.numerics.differentiable import Points
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.replay.replay import Replay, Run


def _in_place_of(
    inputs: Sequence[Tensor], function: Callable[..., Any], args: Any, kwargs: Any
) -> Callable[..., tuple[Tensor, ...]]:
    """The call as a function of these of its inputs, with only the tensors of its result."""

    def call(*others: Tensor) -> tuple[Tensor, ...]:
        table = dict(zip(map(id, inputs), others, strict=True))
        own = replace_leaves((args, kwargs), Tensor, lambda tensor: table.get(id(tensor), tensor))
        return tuple(tensors_in(function(*own[0], **own[1])))

    return call


class DualRun(Run):
    """As under `torch.func.jvp`, no input requires a gradient."""

    def __init__(self, replay: Replay, tangents: Points) -> None:
        self._given = tangents
        self._found: Sequence[Tensor | None] = ()
        super().__init__(replay, {}, frozen=range(len(replay.call.inputs)))

    @property
    def tangents(self) -> list[Tensor]:
        """The tangents of the outputs, with zeros for those that have none."""
        found = [self._found[position] for position in self._call.output_positions]
        pairs = zip(found, self.outputs, strict=True)
        return [torch.zeros_like(output) if each is None else each for each, output in pairs]

    def _invoke(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        primals = tuple(self.inputs[index] for index in self._given)
        tangents = tuple(
            given.to(primal.dtype, copy=True)
            for given, primal in zip(self._given.values(), primals, strict=True)
        )
        try:
            with internals.in_dual_level():
                duals = map(internals.make_dual, primals, tangents)
                results = _in_place_of(primals, function, args, kwargs)(*duals)
                values, self._found = zip(*map(forward_ad.unpack_dual, results), strict=True)
        except RuntimeError as error:
            # A rule that calls `torch.func.jvp` itself can only run under that transform.
            if not internals.is_nested_forward_ad(error):
                raise
            function = internals.transformable_apply(self._call.callee.definition)
            of_primals = _in_place_of(primals, function, args, kwargs)
            values, self._found = torch.func.jvp(of_primals, primals, tangents)[:2]
        return values


class BatchedRun(Run):
    """A call run under `vmap`. Its results and batched leaves have the samples along axis 0."""

    def __init__(
        self, replay: Replay, shared: Points, batches: Points, in_dims: Mapping[int, int]
    ) -> None:
        self._batches, self._in_dims = batches, in_dims
        super().__init__(replay, shared, frozen=())

    def _invoke(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._call.callee.kind is Kind.FUNCTION:
            function = internals.transformable_apply(self._call.callee.definition)
        batches = []
        for index, dim in self._in_dims.items():
            batch = self._batches[index].detach().requires_grad_(index in self.leaves)
            if index in self.leaves:
                self.leaves[index] = batch
            batches.append(batch.movedim(0, dim).clone(memory_format=torch.contiguous_format))
        of_sample = _in_place_of(list(map(self._inputs.get, self._in_dims)), function, args, kwargs)
        return torch.vmap(of_sample, tuple(self._in_dims.values()))(*batches)

    def _require_real_shapes(self) -> None:
        """Accepts any shapes, since the check of the `vmap` rule judges them."""
