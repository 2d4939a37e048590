"""Follows the copies that a raw collective makes, which have no way back to their source."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.runtime import internals
from gradlint.runtime.internals.dtypes import is_inexact
from gradlint.runtime.record import effects
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.record.provenance import Provenance

_MAKE_A_LEAF = frozenset({"requires_grad_", "requires_grad="})
_JOINING = frozenset(
    """cat stack vstack hstack setitem copy index_copy index_put index_add
    scatter slice_scatter select_scatter masked_scatter where""".split()
)
_SUMS = frozenset({"add", "iadd", "radd"})
_ONLY_SHAPE = ("new_", "type_as", "view_as", "expand_as", "reshape_as")


@dataclass(eq=False)
class Copies:
    """What one collective has delivered."""

    source: Tensor
    """What this rank put in, detached."""
    parameters: int
    """The parameters that shaped the source of the copies, as a bit mask."""
    ranks: int
    on_splice: Callable[[Tensor], None]
    """Told of a tensor that holds all the parts, with the source in place of its copy."""
    users: weakref.WeakSet[Call] = field(default_factory=weakref.WeakSet)
    is_rejoined: bool = False
    """The program put a part with a graph among them, or takes their gradient by hand."""


class CopyFollower:
    """By tensor and not by storage, since a `detach` says that the cut is meant."""

    def __init__(self) -> None:
        self._of: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def mark(self, tensors: Sequence[Tensor], copies: frozenset[Copies]) -> None:
        for tensor in tensors:
            if is_inexact(tensor):
                self._of[tensor] = copies
                if (base := internals.base_of(tensor)) is not None:
                    self._of[base] = copies

    def forget(self) -> None:
        self._of.clear()

    def after(
        self,
        callee: Callee,
        tensors: Sequence[Tensor],
        results: Sequence[Tensor],
        call: Call | None,
        provenance_of: Callable[[Tensor], Provenance],
    ) -> None:
        if not self._of or effects.is_writing_collective(callee):
            return
        name = callee.short_name
        read = frozenset[Copies]().union(*(self._of.get(each, ()) for each in tensors))
        if not read or name.endswith("_like") or name.startswith(_ONLY_SHAPE):
            return
        if name in _MAKE_A_LEAF or callee.is_custom:
            for copies in read:
                copies.is_rejoined = True
        if name in ("detach", "detach_", "data") or not torch.is_grad_enabled():
            for each in results if name == "detach_" else ():
                self._of.pop(each, None)
            return
        live = [each for each in tensors if each.requires_grad and each not in self._of]
        for copies in read if call is not None else ():
            assert call is not None
            copies.users.add(call)
            if name.strip("_") in _JOINING:
                kin = [each for each in live if provenance_of(each).live & copies.parameters]
                _note_join(copies, kin, results[0])
            elif name.strip("_") in _SUMS:  # As in `copies + (own - own.detach())`.
                copies.is_rejoined |= any(_is_straight_through(provenance_of(t)) for t in live)
        if not live:
            self.mark(results, read)
        else:
            for each in results:
                self._of.pop(each, None)


def _is_straight_through(provenance: Provenance) -> bool:
    return bool(provenance.live & provenance.lost)


def _note_join(copies: Copies, kin: Sequence[Tensor], result: Tensor) -> None:
    source = copies.source
    copies.is_rejoined |= bool(kin)
    alike = [each for each in kin if each.device == source.device]
    if result.numel() == copies.ranks * source.numel() and any(map(source.equal, alike)):
        copies.on_splice(result)
