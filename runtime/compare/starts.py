"""Gives a run other initial weights: the reference's, or its own moved by a rounding step."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.compare.matching import Link, Weight, are_equal
from gradlint.runtime.compare.moments import Moments, moments_of
from gradlint.runtime.compare.plan import Start
from gradlint.runtime.compare.recording import Quantity, Recording, load_tensor


def perturbed(tensor: Tensor, share: float) -> Tensor:
    """Each element is moved up or down. Equal tensors are moved alike, on every rank."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(moments_of(tensor)).encode()))
    signs = torch.randint(2, tensor.shape, generator=generator, dtype=torch.int8, device="cpu")
    return (tensor * signs.mul_(2).sub_(1)).mul_(share).add_(tensor)


class Starter:
    """Inside a run. A weight is replaced when an optimiser or an op is about to take it."""

    def __init__(self, starts: Sequence[Start], perturbation: float) -> None:
        self._files = {(start.natural, start.position): start.file for start in starts}
        self._perturbation = perturbation
        self._replaced: dict[int, Moments | None] = {}

    def offer(self, tensor: Tensor, position: int | None = None) -> None:
        if not self._files or (moments := moments_of(tensor)) is None:
            return
        file = self._files.get((moments, position)) or self._files.get((moments, None))
        if file and self._replaced.get(id(tensor)) != moments:
            local = internals.local_part(tensor).data
            start = load_tensor(file).view(local.shape)
            local.copy_(perturbed(start, self._perturbation) if self._perturbation else start)
            self._replaced[id(tensor)] = moments_of(tensor)

    def finish(self) -> None:
        self._files.clear()


def unequal_starts(
    reference: Recording, run: Recording, links: Mapping[int, Sequence[Link]] | None = None
) -> Iterator[tuple[int, Link]]:
    """The links, each with its rank, whose two sides started from different values."""
    for rank, log in run.logs.items():
        for link in links[rank] if links else log.links:
            own = run.whole(Quantity.WEIGHTS, rank, link.own, 0)
            other = reference.whole(Quantity.WEIGHTS, reference.partner_of(rank), link.reference, 0)
            assert own is not None and other is not None
            if not are_equal(link.own_part(own), link.reference_part(other)):
                yield rank, link


def aligned_starts(
    reference: Recording, natural: Recording, by_rank: Mapping[int, Sequence[Link]]
) -> dict[int, list[Start]]:
    """The reference's initial weights, for the program that made the `natural` recording."""
    changed: dict[tuple[int, int], list[Link]] = defaultdict(list)
    for rank, link in unequal_starts(reference, natural, by_rank):
        other = reference.logs[reference.partner_of(rank)].weights[link.reference]
        # Zeros in place of ones are seldom an accident: the layer computes `1 + weight`.
        if not (other.is_constant and natural.logs[rank].weights[link.own].is_constant):
            changed[rank, link.own].append(link)
    targets: dict[int, dict[int, Moments | None]] = defaultdict(dict)
    for (rank, index), links in changed.items():
        folder, target = natural.folders[rank], natural.whole(Quantity.WEIGHTS, rank, index, 0)
        for link in links:
            value = reference.whole(Quantity.WEIGHTS, reference.partner_of(rank), link.reference, 0)
            assert target is not None and value is not None
            link.own_part(target).copy_(link.reference_part(value))
        assert target is not None
        if (elements := folder.load(Quantity.ELEMENTS, index)) is not None:
            target = target.flatten()[elements]
        folder.save(Quantity.TARGET, index, 0, target)
        targets[rank][index] = moments_of(target)
    return {
        rank: list(_starts(natural, rank, by_index, natural, Quantity.TARGET))
        for rank, by_index in targets.items()
    }


def repeated_starts(natural: Recording, run: Recording) -> dict[int, list[Start]]:
    """The weights that `run` started from, for another run of the same program."""
    starts = {}
    for rank, log in run.logs.items():
        known = natural.logs[rank].weights
        targets = {weight.index: weight.initial for weight in log.weights[: len(known)]}
        starts[rank] = list(_starts(natural, rank, targets, run, Quantity.WEIGHTS))
    return starts


def _starts(
    natural: Recording,
    rank: int,
    targets: dict[int, Moments | None],
    source: Recording,
    quantity: Quantity,
) -> Iterator[Start]:
    weights = natural.logs[rank].weights
    outcomes = defaultdict(set)
    for weight in weights:
        outcomes[weight.initial].add(targets.get(weight.index, weight.initial))

    def is_ambiguous(weight: Weight) -> bool:
        is_changed = targets[weight.index] != weight.initial
        return len(outcomes[weight.initial]) > 1 or (weight.is_constant and is_changed)

    for weight in (weights[index] for index in targets):
        position = weight.position if is_ambiguous(weight) else None
        if weight.initial and (position is not None or not is_ambiguous(weight)):
            yield Start(weight.initial, position, source.folders[rank].file(quantity, weight.index))
