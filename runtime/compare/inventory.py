"""Finds a running program's weights, and names them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module, Parameter

from gradlint.runtime import internals
from gradlint.runtime.compare.matching import Weight, are_equal
from gradlint.runtime.compare.moments import moments_of
from gradlint.runtime.compare.places import Places
from gradlint.runtime.compare.shards import is_shard, slot_of, whole_shape

_WRAPPERS = frozenset(
    "module _orig_mod _checkpoint_wrapped_module _fsdp_wrapped_module _forward_module".split()
)


class _Named(NamedTuple):
    tensor: Tensor
    owner: str
    """The class of the outermost module."""
    path: str


class Inventory:
    def __init__(self, places: Places) -> None:
        self._places = places
        self.tensors: list[Tensor] = []
        """By the index of their `Weight`."""
        self.indices: dict[int, int] = {}
        """By the id of the tensor."""
        self.held: dict[int, Tensor] = {}
        """What the optimisers hold, in order, by id."""
        self._used: dict[int, Tensor] = {}
        self._named: dict[int, _Named] = {}
        self._copies: set[int] = set()
        """The ids of the parameters for which an optimiser holds a master copy."""
        self._names: Counter[str] = Counter()

    def note_use(self, tensor: Tensor) -> None:
        self._used.setdefault(id(tensor), tensor)

    def note_held(self, tensors: Iterable[Tensor]) -> None:
        new = {id(tensor): tensor for tensor in tensors if id(tensor) not in self.held}
        self.held |= new
        # FSDP's modules show their shards now, but other tensors between forward and backward.
        if any(is_shard(new[key]) for key in new if key not in self._named):
            self._read_names()

    def rebind(self, index: int, tensor: Tensor) -> None:
        """For a leaf that the program makes anew for each backward pass."""
        del self.indices[id(self.tensors[index])]
        self.tensors[index], self.indices[id(tensor)] = tensor, index

    def new_weights(self, leaves: Iterable[Tensor] = ()) -> list[Weight]:
        """The weights that have been held or used since the last call, and the given leaves."""
        wanted = {**self.held, **self._used, **{id(leaf): leaf for leaf in leaves}}
        if any(map(is_shard, self.held.values())):
            wanted = self.held  # What forward uses are copies, which FSDP gathers and frees.
        new = {k: t for k, t in wanted.items() if k not in self.indices and k not in self._copies}
        if not new:
            return []
        self._read_names()
        stands_for = dict(self._masters(new))
        self._copies.update(stands_for.values())
        places = {key: place for place, key in enumerate(self._named)}
        uses = {key: place for place, key in enumerate(self._used)}
        positions = {key: place for place, key in enumerate(self.held)}
        weights = []
        for key in sorted(new, key=lambda k: places.get(stands_for.get(k) or k, len(places))):
            if key not in self._copies:
                named = stands_for.get(key, key)
                weights.append(self._add(new[key], named, uses.get(named), positions.get(key)))
        return weights

    def trainable_parameters(self) -> list[Tensor]:
        self._read_names()
        return [named.tensor for named in self._named.values() if named.tensor.requires_grad]

    def _add(self, tensor: Tensor, key: int, first_use: int | None, position: int | None) -> Weight:
        index, named = len(self.tensors), self._named.get(key)
        self.tensors.append(tensor)
        self.indices[id(tensor)] = self.indices[key] = index
        name = f"{named.owner}.{named.path}" if named else f"tensor{list(tensor.shape)}"
        self._names[name] += 1
        local = internals.local_part(tensor).detach().flatten()
        return Weight(
            index=index,
            name=name if self._names[name] == 1 else f"{name} #{self._names[name]}",
            path=named.path if named else "",
            shape=whole_shape(tensor),
            dtype=tensor.dtype,
            first_use=first_use,
            position=position,
            initial=moments_of(tensor),
            is_constant=bool((local == local[:1]).all()),
            is_sharded=is_shard(tensor),
            is_parameter=isinstance(tensor, Parameter) or position is not None,
        )

    def _masters(self, new: dict[int, Tensor]) -> Iterator[tuple[int, int]]:
        """The id of each master copy that an optimiser holds, and that of its parameter.

        That parameter may not have been used yet, as when no sample was routed to an expert.
        """
        unused = {
            key: named.tensor
            for key, named in self._named.items()
            if named.tensor.requires_grad and key not in new and key not in self.indices
        }
        used = {key: new[key] for key in self._named if key in new}
        copies = {key: each for key, each in (used | unused).items() if key not in self.held}
        for key, master in new.items():
            if key in self.held and key not in self._named and key not in self._used:
                for copy, tensor in copies.items():
                    if tensor.shape == master.shape and are_equal(tensor.cpu(), master.cpu()):
                        del copies[copy]
                        yield key, copy
                        break

    def _read_names(self) -> None:
        """A parameter takes its name from the module with the most parameters that holds it."""
        pieces = defaultdict(list)
        for tensor in self.held.values():
            if slot := slot_of(tensor):
                pieces[id(slot.module)].append((slot.name, tensor))
        holdings = [(module, _parameters_in(module, pieces)) for module in self._places.modules]
        owners: dict[int, object] = {}
        for module, parameters in sorted(holdings, key=lambda holding: -len(holding[1])):
            for tensor in parameters.values():
                owners.setdefault(id(tensor), module)
        self._named = {key: named for key, named in self._named.items() if is_shard(named.tensor)}
        taken = {named[1:] for named in self._named.values()}
        for module, parameters in holdings:
            for path, tensor in parameters.items():
                named = _Named(tensor, type(module).__name__, path)
                if owners[id(tensor)] is module and (is_shard(tensor) or named[1:] not in taken):
                    self._named.setdefault(id(tensor), named)


def _parameters_in(root: Module, pieces: dict[int, list[tuple[str, Tensor]]]) -> dict[str, Tensor]:
    """By path. `pieces` are those of flat parameters, by the id of the module that owned them."""
    found: dict[str, Tensor] = {}
    for prefix, module in root.named_modules():
        parts = [part for part in prefix.split(".") if part and part not in _WRAPPERS]
        for name, tensor in pieces.get(id(module)) or module.named_parameters(recurse=False):
            if name != "_flat_param":
                found[".".join((*parts, name))] = tensor
    return found
