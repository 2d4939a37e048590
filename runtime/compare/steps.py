"""Records the gradient and the update of each step, and keeps a run on the reference's course.

Adam turns a rounding difference in a tiny gradient into a whole step, so two right programs drift
apart at once. A guided run's gradients are therefore replaced by the reference's, once they are
recorded. Its weights, optimiser state and master copies then follow the reference's by themselves,
and each gradient and each update is a test of its own.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradlint.core.findings import Location
from gradlint.core.options import MOST_PASSES
from gradlint.runtime import internals
from gradlint.runtime.compare import shards
from gradlint.runtime.compare.inventory import Inventory
from gradlint.runtime.compare.matching import Link, Matcher, Weight
from gradlint.runtime.compare.moments import Moments, moments_of, rounding_step
from gradlint.runtime.compare.plan import Plan
from gradlint.runtime.compare.recording import Log, Quantity, RankFolder, Recording, Step
from gradlint.runtime.compare.starts import perturbed

_MOST_OVERFLOWS = 20
"""A loss scaler halves its scale for each, so more than this are not the scale's doing."""


class StepRecorder:
    def __init__(self, plan: Plan, path: Path, rank: int, log: Log, inventory: Inventory) -> None:
        self._plan, self._rank, self._log, self._inventory = plan, rank, log, inventory
        self.folder = RankFolder(path / f"rank.{rank}.{os.getpid()}")
        self.folder.path.mkdir(exist_ok=True)
        self._guide = Recording(plan.guide) if plan.guide else None
        self._guide_rank = self._guide.partner_of(rank) if self._guide else 0
        self._links: dict[int, list[Link]] = defaultdict(list)
        self._open: set[int] = set()
        """The weights whose last update is not recorded yet."""
        self._left_by_pass: dict[int, tuple[Moments | None, Moments | None]] = {}
        """Without an optimiser: each weight and its gradient, as the last pass left them."""
        self._last_step_at = 0

    def is_done(self) -> bool:
        if len(self._log.passes) - self._last_step_at >= MOST_PASSES:
            return True
        longest = max(self._log.steps.values(), key=len, default=[])
        if self._guide:
            return len(longest) >= self._guide.steps
        overflows = sum(step.overflowed for step in longest)
        return len(longest) - overflows >= self._plan.steps or overflows > _MOST_OVERFLOWS

    def adopt(self, leaves: Iterable[Tensor] = ()) -> None:
        """Record the initial value of each new weight, and find its partner in the reference."""
        new = self._inventory.new_weights(leaves)
        for weight in new:
            tensor = self._inventory.tensors[weight.index]
            self.folder.save(Quantity.WEIGHTS, weight.index, 0, internals.local_part(tensor))
            if (elements := shards.elements_of(tensor)) is not None:
                self.folder.save(Quantity.ELEMENTS, weight.index, 0, elements)
        self._log.weights += new
        for link in self._links_of(new):
            self._log.links.append(link)
            self._links[link.own].append(link)

    def _links_of(self, new: list[Weight]) -> list[Link]:
        if not (new and (guide := self._guide)):
            return []
        if self._plan.links is not None:
            given = self._plan.links.get(self._rank, ())
            return [link for link in given if new[0].index <= link.own <= new[-1].index]

        def initial_in(folder: RankFolder, weight: Weight) -> Tensor:
            value = folder.load(Quantity.WEIGHTS, weight.index)
            assert value is not None
            return value

        # Without an optimiser the ranks' gradients are averaged, so they must be of replicas.
        may_be_cut = internals.is_distributed() and not self._log.at_backward
        matcher = Matcher(
            lambda weight: initial_in(self.folder, weight),
            lambda weight: initial_in(guide.folders[self._guide_rank], weight),
            self._rank,
            torch.distributed.get_world_size() if may_be_cut else 1,
        )
        taken = {link.reference for link in self._log.links}
        left = [each for each in guide.logs[self._guide_rank].weights if each.index not in taken]
        self._log.links_by_order += matcher.match(new, left, by_value=False)
        return matcher.match(new, left, by_value=True)

    def record_updates(self, indices: Iterable[int] | None = None) -> None:
        """An update lasts until the next backward pass, so it includes what the loop adds to it."""
        for index in self._open.intersection(self._open if indices is None else indices):
            weights = internals.local_part(self._inventory.tensors[index])
            self.folder.save(Quantity.WEIGHTS, index, len(self._log.steps[index]), weights)
            self._open.remove(index)

    def record_step(
        self,
        tensor: Tensor,
        gradient: Tensor | None,
        line: Location | None,
        *,
        scale: float = 1.0,
        overflowed: bool = False,
        settings: dict[str, Any] | None = None,
        built: Location | None = None,
        scheduled: Location | None = None,
        first_settings: dict[str, Any] | None = None,
    ) -> None:
        """`scale` is a loss scale that the optimiser is about to divide the gradient by."""
        index = self._inventory.indices[id(tensor)]
        self.record_updates([index])
        steps = self._log.steps.setdefault(index, [])
        passes = range(steps[-1].passes.stop if steps else 0, len(self._log.passes))
        steps.append(
            Step(passes, line, overflowed, settings or {}, built, scheduled, first_settings or {})
        )
        self._open.add(index)
        self._last_step_at = passes.stop
        if gradient is None:
            return
        if not overflowed:
            local = shards.local_gradient(tensor, gradient)
            unscaled = local if scale == 1 else local / scale
            self.folder.save(Quantity.GRADIENT, index, len(steps), unscaled)
        if self._guide_overflowed(index, len(steps)):
            tensor.grad = None  # So that the optimiser passes over it, as the reference's did.
        elif (given := self._guide_gradient(index, len(steps))) is not None:
            shards.overwrite_gradient(tensor, gradient, given if scale == 1 else given * scale)
        elif overflowed and self._guide:
            tensor.grad = None

    def _guide_overflowed(self, index: int, number: int) -> bool:
        by_weight = self._guide.logs[self._guide_rank].steps if self._guide else {}
        partners = (by_weight.get(link.reference, []) for link in self._links[index])
        return any(step.overflowed for steps in partners for step in steps[number - 1 : number])

    def _guide_gradient(self, index: int, number: int) -> Tensor | None:
        """The reference's gradient, in the layout of this rank's part of the weight."""
        if not (self._guide and self._links[index]):
            return None
        is_distributed = len(self._guide.logs) > 1 or internals.is_distributed()
        if self._log.at_backward and is_distributed:
            return None  # The ranks may have yet to add their gradients up.
        weight = self._log.weights[index]
        whole = torch.zeros(weight.shape, dtype=torch.promote_types(weight.dtype, torch.float32))
        for link in self._links[index]:
            theirs = self._guide.whole(Quantity.GRADIENT, self._guide_rank, link.reference, number)
            if theirs is not None:
                link.own_part(whole).copy_(link.reference_part(theirs))
            elif link.is_whole:
                return None
        if self._plan.perturbation:
            whole = perturbed(whole, rounding_step(weight.dtype))
        elements = self.folder.load(Quantity.ELEMENTS, index)
        return whole if elements is None else whole.flatten()[elements]

    def record_pass(
        self, gradients: Sequence[tuple[Tensor, Tensor | None]], line: Location | None
    ) -> None:
        """In a program without an optimiser, where a backward pass ends a step."""
        self._replace_stale_leaves([tensor for tensor, _ in gradients])
        self.adopt(tensor for tensor, _ in gradients)
        for tensor, gradient in gradients:
            self.record_step(tensor, gradient, line)
        self._left_by_pass = {
            self._inventory.indices[id(tensor)]: _state_of(tensor)
            for tensor, gradient in gradients
            if gradient is tensor.grad
        }

    def _replace_stale_leaves(self, current: Sequence[Tensor]) -> None:
        """A leaf that is made anew for each pass takes the place of the last one of its shape."""
        inventory, keys = self._inventory, set(map(id, current))
        stale = [
            weight
            for weight in self._log.weights
            if not weight.is_parameter and id(inventory.tensors[weight.index]) not in keys
        ]
        for leaf in (tensor for tensor in current if id(tensor) not in inventory.indices):
            if earlier := next((each for each in stale if each.shape == leaf.shape), None):
                stale.remove(earlier)
                inventory.rebind(earlier.index, leaf)

    def reopen_if_accumulating(self) -> None:
        """Take the last pass's step back if nothing has used or cleared its gradients."""
        left, self._left_by_pass = self._left_by_pass, {}
        tensors = self._inventory.tensors
        if not left or any(_state_of(tensors[index]) != state for index, state in left.items()):
            return
        for index in left:
            number = len(self._log.steps[index])
            self._last_step_at = self._log.steps[index].pop().passes.start
            self._open.discard(index)
            own = self.folder.load(Quantity.GRADIENT, index, number) if self._guide else None
            if own is not None:
                shards.overwrite_gradient(tensors[index], tensors[index].grad, own)


def _state_of(tensor: Tensor) -> tuple[Moments | None, Moments | None]:
    return moments_of(tensor), None if tensor.grad is None else moments_of(tensor.grad)
