"""Tells from the graph around a gain or a bias whether it could be a shard of a larger one."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor

from gradlint.results.ranks import ParameterKey, Role
from gradlint.runtime import internals
from gradlint.runtime.record import ownership
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.call import Call

_MOST_CALLS = 64
_NORMS = frozenset({"layer_norm", "rms_norm"})
_ROOTS = _NORMS | {"rsqrt", "sqrt", "norm", "normalize", "std"}
_CASTS = frozenset({"to", "float", "type_as", "add", "radd"})


class Surroundings:
    """The calls of one backward pass, as a graph."""

    def __init__(self, watch: BackwardObserver, key_of: Callable[[Tensor], ParameterKey]) -> None:
        self._key_of = key_of
        self._makers: dict[Call, list[Call]] = collections.defaultdict(list)
        self._users: dict[Call, list[Call]] = collections.defaultdict(list)
        self._matrices: dict[Call, list[Tensor]] = collections.defaultdict(list)
        self._readers: dict[int, Call] = {}
        for link in watch.links():
            if link.user is not None:
                self._makers[link.user].append(link.maker)
                self._users[link.maker].append(link.user)
        for execution in watch.executions:
            owner = ownership.owner_of(execution.node)
            for node, _ in execution.node.next_functions if owner else ():
                if owner and node is not None and internals.is_accumulator(node):
                    leaf = internals.accumulated_leaf(node)
                    self._readers[id(leaf)] = owner.call
                    self._matrices[owner.call] += [leaf] * (leaf.dim() > 1)

    def role_of(self, parameter: Tensor) -> Role:
        call = self._readers.get(id(parameter))
        # As in `(1 + gain.float()) * x`.
        while call and call.callee.bare_name in _CASTS and _size(call) == parameter.numel():
            call = next(iter(self._users[call]), None)
        if call is None or parameter.dim() != 1 or not call.outputs:
            return Role()
        before, after = [*self._reach(call, self._makers)], [*self._reach(call, self._users)]
        shape = call.outputs[0].like.shape
        is_last_axis = shape[-1:] == parameter.shape and len(parameter) > 1
        name, earlier = call.callee.bare_name, {each.callee.bare_name for each in before}
        is_in_norm = name in _NORMS or (name in ("mul", "rmul") and not _ROOTS.isdisjoint(earlier))
        producers = [(each, matrix) for each in before for matrix in self._matrices[each]]
        is_shared = bool(producers) and all(
            _size(each) == shape.numel() and _holds_several(each, matrix, len(parameter))
            for each, matrix in producers
        )
        matrices = [matrix for each in (*before, *after) for matrix in self._matrices[each]]
        return Role(
            frozenset(map(self._key_of, matrices)),
            is_in_norm and is_last_axis,
            is_shared and is_last_axis,
        )

    def _reach(self, start: Call, edges: Mapping[Call, Sequence[Call]]) -> Iterator[Call]:
        """As far as the first matrices, and not through a Function, which may communicate."""
        seen, pending = {start}, collections.deque([start])
        while pending and len(seen) < _MOST_CALLS:
            yield (call := pending.popleft())
            # A matrix may come through a transpose or a cast of its own.
            sources = [each for each in self._makers[call] if self._is_weight(each)]
            yield from sources
            if not (self._matrices[call] or sources or call.callee.is_custom):
                pending += [each for each in edges[call] if each not in seen]
                seen.update(edges[call])

    def _is_weight(self, call: Call) -> bool:
        return len(call.inputs) == 1 and bool(self._matrices[call])


def _holds_several(producer: Call, matrix: Tensor, width: int) -> bool:
    """Whether the features that the matrix makes are more than one head of this width."""
    if matrix.dim() > 2:
        return producer.callee.bare_name in ("matmul", "bmm", "einsum") and len(matrix) > 1
    shape = producer.outputs[0].like.shape
    return bool(shape) and shape[-1] in matrix.shape and shape[-1] > width and not shape[-1] % width


def _size(call: Call) -> int:
    return call.outputs[0].like.numel() if call.outputs else 0
