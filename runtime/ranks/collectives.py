"""Does in a replay what each collective would do, by post and in any dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.ranks.post import Echo, Post
from gradlint.runtime.ranks.team import Ranks
from gradlint.runtime.record.skip_reasons import ReplayRefused

_UNKNOWN = "it uses `{}`, which cannot be replayed across ranks; use a plain collective"
REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


class Collectives:
    """Is given every operator of one run."""

    def __init__(self, post: Post | Echo) -> None:
        self.groups: set[Ranks] = set()
        self.has_quantised = False
        """Whether a value was rounded to a float of eight bits."""
        self._post = post
        self._awaited: list[tuple[Tensor, int, Hashable]] = []

    def __call__(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """NotImplemented for an operator that is to run as it is."""
        tensors = tensors_in((args, kwargs))
        self.has_quantised |= any(t.is_floating_point() and t.element_size() == 1 for t in tensors)
        # A ring posts its `irecv` before its `isend`, so a message is fetched when first read.
        storages = {internals.storage_id_of(each) for each in tensors} if self._awaited else ()
        if any(internals.storage_id_of(buffer) in storages for buffer, *_ in self._awaited):
            self.finish()
        if not internals.is_collective(operator) or internals.is_wait(operator):
            return NotImplemented
        name, given = _name_of(operator), internals.named_arguments(operator, args, kwargs)
        if name == "check_for_nan":
            return None
        ranks = internals.ranks_addressed(given.get("process_group", given.get("group_name")))
        self.groups.add(ranks)
        group = _Group(self._post, ranks, name, internals.reduction_of(given.get("reduce_op")))
        if operator.namespace != "c10d":
            return _functional(group, name, given, args[0])
        if name in ("send", "recv_"):
            (tensor,), channel = args[0], (ranks, given["tag"])
            if name == "send":
                self._post.send(ranks[given["dst"]], channel, tensor)
            else:
                self._awaited.append((tensor, ranks[given["src"]], channel))
        else:
            _in_place(group, name, given, args[0], args[1])
        return internals.as_finished(operator, args[0])

    def finish(self) -> None:
        awaited, self._awaited = self._awaited, []
        for buffer, rank, channel in awaited:
            _fill(buffer, self._post.receive(rank, channel, torch.zeros_like(buffer)))


def _name_of(operator: Any) -> str:
    return str(internals.schema_of(operator).name.partition("::")[2])


def _fill(buffer: Tensor, values: Tensor) -> None:
    # A collective does not count as a write that spoils a saved tensor.
    buffer.data.copy_(values.reshape(buffer.shape))


class _Group:
    def __init__(self, post: Post | Echo, ranks: Ranks, name: str, reduction: str) -> None:
        self.size, self.place = len(ranks), ranks.index(dist.get_rank())
        self._post, self._ranks, self._channel = post, ranks, (ranks, name)
        self._reduction = reduction

    def swap(self, parts: Sequence[Tensor], likes: Sequence[Tensor] | None = None) -> list[Tensor]:
        """All to all, of which the other collectives are cases."""
        for rank, part in zip(self._ranks, parts, strict=True):
            self._post.send(rank, self._channel, part)
        pairs = zip(self._ranks, likes or parts, strict=True)
        return [self._post.receive(rank, self._channel, like) for rank, like in pairs]

    def gather(self, tensor: Tensor, likes: Sequence[Tensor] | None = None) -> list[Tensor]:
        return self.swap([tensor] * self.size, likes)

    def scatter(self, root: int, parts: Sequence[Tensor], like: Tensor) -> Tensor:
        for rank, part in zip(self._ranks, parts if self.place == root else (), strict=False):
            self._post.send(rank, self._channel, part)
        return self._post.receive(self._ranks[root], self._channel, like)

    def broadcast(self, root: int, tensor: Tensor) -> Tensor:
        return self.scatter(root, [tensor] * self.size, tensor)

    def reduce_scatter(self, parts: Sequence[Tensor]) -> Tensor:
        if self._reduction not in REDUCTIONS:
            raise ReplayRefused(_UNKNOWN.format(f"ReduceOp.{self._reduction.upper()}"))
        received = self.swap(parts, [parts[self.place]] * self.size)
        shaped = [each.reshape(parts[self.place].shape) for each in received]
        total = functools.reduce(REDUCTIONS[self._reduction], shaped)
        return total / self.size if self._reduction == "avg" else total

    def reduce(self, tensor: Tensor) -> Tensor:
        return self.reduce_scatter([tensor] * self.size)

    def split(self, tensor: Tensor, sizes: Sequence[int] = ()) -> Sequence[Tensor]:
        parts: Sequence[Tensor]
        parts = (
            tensor.split_with_sizes(sizes) if sizes else tensor.flatten().tensor_split(self.size)
        )
        return parts


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in parts])


def _in_place(group: _Group, name: str, given: dict[str, Any], first: Any, second: Any) -> None:
    """The operators behind `torch.distributed`. All write to their first argument."""
    buffers, root = tensors_in(first), given.get("root_rank", -1)
    match name:
        case "allreduce_" | "allreduce_coalesced_":
            results = [group.reduce(each) for each in first]
        case "reduce_":
            results = [group.reduce(each) for each in first][: len(first) * (group.place == root)]
        case "broadcast_":
            results = [group.broadcast(root, each) for each in first]
        case "allgather_" | "gather_":
            results = group.gather(second[0], buffers)
        case "_allgather_base_" | "allgather_into_tensor_coalesced_":
            results = [_joined(group.gather(each)) for each in tensors_in(second)]
        case "reduce_scatter_":
            results = [group.reduce_scatter(parts) for parts in second]
        case "_reduce_scatter_base_" | "reduce_scatter_tensor_coalesced_":
            results = [group.reduce_scatter(group.split(each)) for each in tensors_in(second)]
        case "scatter_":
            results = [group.scatter(root, tensors_in(second), first[0])]
        case "alltoall_":
            results = group.swap(second, first)
        case "alltoall_base_":
            parts = group.split(second, given["input_split_sizes"])
            results = [_joined(group.swap(parts, group.split(first, given["output_split_sizes"])))]
        case "barrier" | "monitored_barrier_":
            results = []
        case _:
            raise ReplayRefused(_UNKNOWN.format(name))
    for buffer, result in zip(buffers, results, strict=False):
        _fill(buffer, result)


def _functional(group: _Group, name: str, given: dict[str, Any], tensor: Any) -> Any:
    if name.endswith(("_", "_out")):
        target = given.get("out", tensor)
        results = _functional(group, name.removesuffix("_out").rstrip("_"), given, tensor)
        for buffer, result in zip(tensors_in(target), tensors_in(results), strict=True):
            _fill(buffer, result)
        return target
    if name.endswith("_coalesced"):
        return [_functional(group, name.removesuffix("_coalesced"), given, t) for t in tensor]
    match name:
        case "all_reduce":
            return group.reduce(tensor).clone()
        case "broadcast":
            return group.broadcast(given["src"], tensor).clone()
        case "all_gather_into_tensor":
            return torch.cat(torch.atleast_1d(group.gather(tensor)))
        case "reduce_scatter_tensor":
            return group.reduce_scatter(tensor.tensor_split(group.size)).clone()
        case "all_to_all_single":
            parts = tensor.split_with_sizes(given["input_split_sizes"])
            likes = [tensor.new_zeros(n, *tensor.shape[1:]) for n in given["output_split_sizes"]]
            return torch.cat(group.swap(parts, likes))
        case "shard_dim_alltoall":
            parts = tensor.tensor_split(group.size, given["shard_dim"])
            return torch.cat(group.swap(parts), given["gather_dim"])
    raise ReplayRefused(_UNKNOWN.format(name))
