"""A second graph of one module call, built op by op on copies.

The program's own graph will not do: it lacks inputs that need no gradient, ends at a `detach`,
and carries the program's hooks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.runtime import internals
from gradlint.runtime.internals.dtypes import is_inexact
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.leaks import stand_ins
from gradlint.runtime.leaks.origins import InputOrigin, origin_after_assignment, origins_of_results
from gradlint.runtime.record import effects
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.record.random_state import RandomState
from gradlint.runtime.sites import Site


class ShadowInput(NamedTuple):
    leaf: Tensor
    origin: InputOrigin


@dataclass(frozen=True, eq=False)
class Activation:
    """A result of an op, as it was then: a later write gives the tensor another edge."""

    edge: GradientEdge
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    op: str = ""
    site: Site | None = None
    reads: tuple[GradientEdge, ...] = ()

    @classmethod
    def of(cls, tensor: Tensor, *making: Any) -> Activation:
        return cls(get_gradient_edge(tensor), tensor.shape, tensor.dtype, tensor.device, *making)


class Shadow:
    def __init__(self) -> None:
        self.sources: list[ShadowInput] = []
        self.activations: list[Activation] = []
        """In the order in which they were made."""
        self.blind_spot: str | None = None
        """Why the absence of a leak would prove nothing."""
        self._twins = WeakIdKeyDictionary()
        self._origins = WeakIdKeyDictionary()

    def add_input(self, name: str, tensor: Tensor) -> None:
        origin = InputOrigin(name, tuple(tensor.shape), not is_inexact(tensor))
        if origin.is_integer:
            self._origins[tensor] = origin
        elif tensor not in self._twins:
            self._start_at(tensor, origin)

    def _start_at(self, tensor: Tensor, origin: InputOrigin) -> None:
        leaf = tensor.detach().clone().requires_grad_()
        self.sources.append(ShadowInput(leaf, origin))
        self._twins[tensor] = twin = leaf.clone()  # A leaf could not be written to.
        self.activations.append(Activation.of(twin))

    def twin_of(self, tensor: Tensor) -> Tensor | None:
        twin: Tensor | None = self._twins.get(tensor)
        if twin is None and (base := internals.base_of(tensor)) is not None:
            # A view that was taken before anything from the input was written to its base.
            whole = self._twins.get(base)
            if whole is not None and (whole.stride(), whole.dtype) == (base.stride(), tensor.dtype):
                offset = tensor.storage_offset() - base.storage_offset() + whole.storage_offset()
                twin = whole.as_strided(tensor.shape, tensor.stride(), offset)
        return twin

    def follows(self, tensors: Sequence[Tensor]) -> bool:
        return any(self.twin_of(tensor) is not None for tensor in tensors)

    def mirror(
        self, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any], site: Site
    ) -> list[Tensor] | None:
        """Run the op on the twins, before the real one can change what it reads."""
        tensors = tensors_in((args, kwargs))
        if not self.follows(tensors) or stand_ins.computes_nothing(callee):
            return None
        if skip_reason := stand_ins.skip_reason(callee, args, tensors):
            self.blind_spot = skip_reason
            return None
        written = effects.written_by(callee, args, kwargs)
        for tensor in written:
            if is_inexact(tensor) and self.twin_of(tensor) is None:
                base = internals.base_of(tensor)
                for each in (tensor,) if base is None else (base, tensor):
                    if self.twin_of(each) is None:
                        self._twins[each] = each.detach().clone()
        given = {id(tensor): self._argument(tensor, written) for tensor in tensors}
        reads = tuple(get_gradient_edge(each) for each in given.values() if each.requires_grad)
        twin_args, twin_kwargs = replace_leaves((args, kwargs), Tensor, lambda t: given[id(t)])
        generators = [each for each in kwargs.values() if isinstance(each, torch.Generator)]
        random = RandomState.capture({tensor.device for tensor in tensors}, generators)
        try:
            results = tensors_in(stand_ins.run(callee, twin_args, twin_kwargs))
        finally:
            random.restore()
        made = {id(each): each for each in (*results, *(given[id(each)] for each in written))}
        self.activations += [
            Activation.of(each, callee.name, site, reads)
            for each in made.values()
            if each.requires_grad and get_gradient_edge(each) not in reads
        ]
        return results

    def _argument(self, tensor: Tensor, written: Sequence[Tensor]) -> Tensor:
        if (twin := self.twin_of(tensor)) is not None:
            return twin
        # Ops write to buffers without saying so, as to running statistics.
        is_safe = isinstance(tensor, torch.nn.Parameter) and not written
        return tensor.detach() if is_safe else tensor.detach().clone()

    def adopt(
        self,
        callee: Callee,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: object,
        twins: Sequence[Tensor] | None,
    ) -> None:
        """Pair the real op's results with their twins, or start at them."""
        results = tensors_in(result)
        if twins is not None:
            for real, twin in zip(results, twins, strict=True):
                if twin.requires_grad:
                    self._twins[real] = twin
            return
        if callee.short_name == "__setitem__" and not is_inexact(args[0]):
            target, index, value = args
            if isinstance(value, Tensor) and value in self._origins:
                origin_of = self._origins.get
                self._origins[target] = origin_after_assignment(target, index, value, origin_of)
        read = next((each for each in tensors_in((args, kwargs)) if each in self._origins), None)
        if read is None or not results or callee.short_name.endswith("_like"):
            return
        origins = origins_of_results(callee, args, kwargs, read, results, self._origins.get)
        for real, origin in zip(results, origins, strict=True):
            if origin is None or real.dtype is torch.bool:
                continue
            if is_inexact(real):
                self._start_at(real, origin)
            else:
                self._origins[real] = origin
