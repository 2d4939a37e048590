"""Runs of a replay under forward AD and under `vmap`, which use a Function's other rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradlint.runtime import internals
from gradlint.runtime.numerics.differentiable import Points
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.replay.replay import Replay, Run
from gradlint.runtime.trees import replace_leaves, tensors_in


class DualRun(Run):
    """As under `torch.func.jvp`, no input requires a gradient."""

    def __init__(self, replay: Replay, tangents: Points) -> None:
        self._given = tangents
        self._found: list[Tensor | None] = []
        super().__init__(replay, {}, frozen=range(len(replay.call.inputs)))

    @property
    def tangents(self) -> list[Tensor]:
        """Of the outputs."""
        found = [self._found[position] for position in self._call.output_positions]
        pairs = zip(found, self.outputs, strict=True)
        return [torch.zeros_like(output) if each is None else each for each, output in pairs]

    def _invoke(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with internals.in_dual_level():
            duals = {}
            for index, given in self._given.items():
                primal = self.inputs[index]
                tangent = given.to(primal.dtype, copy=True)
                duals[id(primal)] = forward_ad.make_dual(primal, tangent)
            args, kwargs = replace_leaves((args, kwargs), Tensor, lambda t: duals.get(id(t), t))
            unpacked = [forward_ad.unpack_dual(t) for t in tensors_in(function(*args, **kwargs))]
            self._found = [each.tangent for each in unpacked]
            return [each.primal for each in unpacked]


class BatchedRun(Run):
    """Its results, and the leaves of its batched inputs, have the samples along their axis 0."""

    def __init__(
        self, replay: Replay, shared: Points, batches: Points, in_dims: Mapping[int, int]
    ) -> None:
        self._batches, self._in_dims = batches, in_dims
        super().__init__(replay, shared, frozen=())

    def _invoke(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._call.callee.kind is Kind.FUNCTION:
            function = internals.transformable_apply(self._call.callee.definition)
        places, batches = {}, []
        for place, (index, dim) in enumerate(self._in_dims.items()):
            batch = self._batches[index].detach().requires_grad_(index in self.leaves)
            if index in self.leaves:
                self.leaves[index] = batch
            places[id(self._inputs.get(index))] = place
            batches.append(batch.movedim(0, dim).clone(memory_format=torch.contiguous_format))

        def of_sample(*samples: Tensor) -> tuple[Tensor, ...]:
            def sample_of(tensor: Tensor) -> Tensor:
                return samples[places[id(tensor)]] if id(tensor) in places else tensor

            own_args, own_kwargs = replace_leaves((args, kwargs), Tensor, sample_of)
            return tuple(tensors_in(function(*own_args, **own_kwargs)))

        return torch.vmap(of_sample, tuple(self._in_dims.values()))(*batches)

    def _require_real_shapes(self) -> None:
        """They are the check's to judge."""
