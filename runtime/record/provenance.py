"""Follows which parameters a value came from, and where their way back was cut."""

from __future__ import annotations

import enum
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Parameter

from gradlint.runtime import internals
from gradlint.runtime.record.memory import storage_of
from gradlint.runtime.record.stack import user_lines
from gradlint.runtime.sites import Line


class Provenance(NamedTuple):
    """Sets of parameters and of cuts, as the bits of integers: a union costs next to nothing."""

    live: int = 0
    """The parameters that a gradient of this value would reach."""
    lost: int = 0
    """The parameters that shaped the value by a way that was cut."""
    cuts: int = 0
    last_cuts: int = 0
    """For a value with no live parameter, the cuts that took the last ones."""


NO_PROVENANCE = Provenance()


def joined(provenances: Iterable[Provenance]) -> Provenance:
    live = lost = cuts = last_cuts = 0
    for each in provenances:
        live, lost = live | each.live, lost | each.lost
        cuts, last_cuts = cuts | each.cuts, last_cuts | each.last_cuts
    return Provenance(live, lost, cuts, 0 if live else last_cuts)


def bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class How(enum.Enum):
    DETACH = "`{op}` cuts the graph"
    DATA = "`.data` leaves the graph"
    ESCAPE = "`{op}` takes the value out of the graph"
    REWRAP = "`{op}` starts a new leaf"
    NO_GRAD = "gradients are disabled here"
    SAMPLE = "a distribution's `sample` is not differentiable"
    NO_GRAPH = "`{op}` returns constants without `create_graph=True`"
    ASSIGNED = "only the values are copied into this parameter"
    DISCRETE = "`{op}` gives a discrete result"
    NO_DERIVATIVE = "`{op}` has no derivative"
    COLLECTIVE = "`{op}` returns copies without a graph"
    FLAT = "the derivative of `{op}` is zero"
    CHECKPOINT = "no input of this reentrant checkpoint requires a gradient"
    NESTED = "autograd does not see the tensors inside a container passed to `{op}`"
    CONTAINER = "a reentrant checkpoint sees no tensors in a returned list or dict"
    CAPTURED = "`{op}` reads it without being passed it"


@dataclass(eq=False)
class Cut:
    how: How
    operation: str
    line: Line | None
    culprit: object = None
    """The custom Function whose definition makes the cut."""
    stack: tuple[Line, ...] = ()
    """The user's lines that led to it when it was first made."""
    has_rsample: bool = False
    """For a cut by `sample`: the distribution also offers a differentiable sample."""
    parameters: int = 0
    source_was_trained: bool = False
    """The value that was cut also reached a loss whole, as a logged loss does."""

    def describe(self) -> str:
        return self.how.value.format(op=self.operation)


class Capture(NamedTuple):
    """Parameters that a custom Function read without being passed them."""

    cut: Cut
    """Takes effect if the Function's backward leaves them without a gradient."""
    parameters: int


class ProvenanceTable:
    def __init__(self, provenance_of_node: Callable[[Node], Provenance | None]) -> None:
        self.parameters: dict[int, Parameter] = {}
        """The parameters that have run, by their bit in the masks."""
        self.cuts: list[Cut] = []
        self.escapes: dict[tuple[Line, str], Provenance] = {}
        """The values that left torch, by line and op."""
        self.made_at: dict[int, Line | None] = {}
        """The line that made each parameter, by its id."""
        self.made_as: dict[int, int] = {}
        """The order in which parameters were made, by id."""
        self.parameters_made = 0
        self.initialised: set[int] = set()
        """The ids of the parameters that a layer made for itself during the trace."""
        self.updated_by_hand = 0
        """The parameters that the program wrote to after they ran, as it does to an EMA model."""
        self.assigned: dict[int, Provenance] = {}
        """What was copied into a parameter past autograd, by the parameter's mask."""
        self.captures: weakref.WeakKeyDictionary[object, Capture] = weakref.WeakKeyDictionary()
        """By call."""
        self._provenance_of_node = provenance_of_node
        self._bits: dict[int, int] = {}
        self._next_bit = 0
        self.has_assigned = False
        self._cut_bits: dict[tuple[How, Line | None], int] = {}
        # By storage, so that views and rewraps that no mode is shown keep the provenance.
        self._of_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, Provenance]
        self._of_storage = weakref.WeakKeyDictionary()
        self._rewrapped: dict[int, Provenance] = {}

    def bit_of(self, parameter: Parameter) -> int:
        """As a mask; zero if it has not run."""
        return 1 << self._bits[id(parameter)] if id(parameter) in self._bits else 0

    def of(self, tensor: Tensor) -> Provenance:
        if isinstance(tensor, Parameter):
            return self._of_parameter(tensor)
        if (node := tensor.grad_fn) is not None:
            if self.has_assigned and (own := internals.metadata_of(node).get(_OWN_KEY)):
                return own.get(tensor.output_nr) or self.of_node(node)
            return self.of_node(node)
        storage = storage_of(tensor) if self._of_storage else None
        return NO_PROVENANCE if storage is None else self._of_storage.get(storage, NO_PROVENANCE)

    def assign(self, result: Tensor, provenance: Provenance) -> None:
        """For one result of a call whose others have other provenances."""
        self.has_assigned = True
        internals.metadata_of(result.grad_fn).setdefault(_OWN_KEY, {})[result.output_nr] = (
            provenance
        )

    def _of_parameter(self, parameter: Parameter) -> Provenance:
        if id(parameter) in self._rewrapped:
            return self._rewrapped[id(parameter)]
        if not parameter.requires_grad or not internals.is_ordinary(parameter):
            return NO_PROVENANCE
        if id(parameter) not in self._bits:
            self._bits[id(parameter)], self.parameters[self._next_bit] = self._next_bit, parameter
            self._next_bit += 1
        bit = 1 << self._bits[id(parameter)]
        if bit in self.assigned:
            return self.assigned[bit]._replace(live=bit, last_cuts=0)
        return Provenance(live=bit)

    def parameter_behind(self, tensor: Tensor) -> int:
        """The mask of the parameter that this tensor is, or is the `.data` of; else zero."""
        if isinstance(tensor, Parameter):
            return self.of(tensor).live & self.bit_of(tensor)
        storage = storage_of(tensor) if self._of_storage else None
        lost = 0 if storage is None else self._of_storage.get(storage, NO_PROVENANCE).lost
        owner = self.parameters.get(lost.bit_length() - 1) if lost.bit_count() == 1 else None
        return lost if owner is not None and storage_of(owner) is storage else 0

    def of_node(self, root: Node) -> Provenance:
        if (known := self._provenance_of_node(root)) is not None:
            return known
        found, seen, pending = [], {root}, [root]
        while pending:
            node = pending.pop()
            if internals.is_accumulator(node):
                found.append(self.of(internals.accumulated_leaf(node)))
            elif (known := self._provenance_of_node(node)) is not None:
                found.append(known)
            else:
                following = {each for each, _ in node.next_functions if each is not None} - seen
                seen |= following
                pending += following
        provenance = internals.metadata_of(root)[UNOWNED_KEY] = joined(found)
        return provenance

    def cut(
        self,
        provenance: Provenance,
        how: How,
        operation: str,
        line: Line | None,
        culprit: object = None,
    ) -> Provenance:
        if (how, line) not in self._cut_bits:
            self._cut_bits[how, line] = len(self.cuts)
            self.cuts.append(Cut(how, operation, line, culprit, user_lines()))
        bit = self._cut_bits[how, line]
        self.cuts[bit].parameters |= provenance.live
        return Provenance(
            0, provenance.lost | provenance.live, provenance.cuts | 1 << bit, 1 << bit
        )

    def mark(self, tensors: Sequence[Tensor], provenance: Provenance) -> None:
        """Give a provenance to tensors that are outside the graph."""
        for storage in map(storage_of, tensors):
            if storage is not None and provenance.lost:
                self._of_storage[storage] = provenance
            elif storage is not None:
                self._of_storage.pop(storage, None)

    def note_parameter(self, parameter: Parameter, rewraps: Provenance, line: Line | None) -> None:
        self.made_at[id(parameter)], self.made_as[id(parameter)] = line, self.parameters_made
        self.parameters_made += 1
        self._rewrapped.pop(id(parameter), None)
        if rewraps.live:
            rewraps = self.cut(rewraps, How.REWRAP, "nn.Parameter", line)
        if rewraps.lost:
            self._rewrapped[id(parameter)] = rewraps

    def forget_discarded(self, holders: Callable[[Tensor], int]) -> None:
        """Let go of parameters that only the tracer still holds.

        It cannot hold them weakly: `swap_tensors` refuses a tensor with weak references.
        `holders` counts the tracer's other references.
        """
        for bit in list(self.parameters):
            if sys.getrefcount(self.parameters[bit]) <= 2 + holders(self.parameters[bit]):
                del self._bits[id(self.parameters.pop(bit))]


UNOWNED_KEY = "gradlint lineage"
_OWN_KEY = "gradlint lineages of results"
