"""Shows the loop's rules the program's collectives and its DDP wrappers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradlint.runtime import internals
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record.recorder import is_capturing
from gradlint.runtime.sites import hide_own_frames
from gradlint.runtime.training.communication import Collective, CommunicationPattern, Wrapper
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.rule import LoopRule

_PATTERNS = {
    "all_reduce": CommunicationPattern.SUM,
    "broadcast": CommunicationPattern.BROADCAST,
    "all_gather": CommunicationPattern.GATHER,
    "gather": CommunicationPattern.GATHER,
    "reduce_scatter": CommunicationPattern.SCATTER,
    "all_to_all": CommunicationPattern.ALL_TO_ALL,
}


class Replication:
    def __init__(self, loop: LoopContext, rules: Sequence[LoopRule]) -> None:
        self._results, self._recorder, self._wrappers = loop.results, loop.recorder, loop.wrappers
        self._rules = rules

    def install(self, patches: Patches) -> None:
        if not dist.is_available():
            return
        # At the bottom, since older torch shows a mode none of `torch.distributed`.
        for method, name in internals.collective_methods().items():
            told = functools.partial(self._saw_collective, name)
            self._precede(patches, dist.ProcessGroup, method, told)
        for owner, method, told_of_ddp in (
            (*internals.ddp_ready_slot(), self._saw_wrapper),
            (*internals.ddp_forward_slot(), self._saw_forward),
        ):
            self._precede(patches, owner, method, told_of_ddp)

    def _precede(self, patches: Patches, owner: type, name: str, tell: Callable[..., None]) -> None:
        run, recorder = getattr(owner, name), self._recorder

        @internals.nothing_compiled_in
        def tell_if_listening(*args: Any) -> None:
            is_idle = recorder.thread.is_paused or recorder.custom_only
            if not (is_idle or internals.is_being_traced() or is_capturing()):
                recorder.finish_postponed()
                with recorder.bookkeeping():
                    tell(*args)

        @internals.never_compiled
        def tell_and_run(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                tell_if_listening(*args)
            try:
                return run(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise

        patches.set(owner, name, tell_and_run)

    def _saw_collective(self, name: str, group: dist.ProcessGroup, *args: Any) -> None:
        if self._recorder.is_off or not (ranks := internals.ranks_of(group))[1:]:
            return
        pattern, is_in_place = _PATTERNS[name], name in ("all_reduce", "broadcast")
        if name == "all_reduce" and len(args) > 1:
            operation = getattr(args[1], "reduceOp", args[1])
            if operation != dist.ReduceOp.SUM:
                is_mean = operation == dist.ReduceOp.AVG
                pattern = (
                    CommunicationPattern.MEAN if is_mean else CommunicationPattern.OTHER_REDUCTION
                )
        outputs: Sequence[Tensor] = tensors_in(args[:1])
        inputs = outputs if is_in_place else tensors_in(args[1:2])
        is_raw = not (internals.is_inside_function() or internals.in_backward())
        collective = Collective(name, pattern, ranks, inputs, outputs, is_raw)
        for rule in self._rules:
            rule.saw_collective(collective)

    def _saw_wrapper(self, ddp: DistributedDataParallel, *_: object) -> None:
        named = dict(ddp.module.named_parameters())
        ignored = frozenset(id(named[name]) for name in ddp.parameters_to_ignore if name in named)
        self._wrappers[:] = [w for w in self._wrappers if w.module() not in (None, ddp)]
        self._wrappers.append(
            Wrapper(
                weakref.ref(ddp),
                internals.ranks_of(ddp.process_group),
                frozenset(id(each) for each in named.values() if each.requires_grad) - ignored,
                ignored,
                self._recorder.sites.current().line,
            )
        )

    def _saw_forward(self, ddp: DistributedDataParallel, *_: object) -> None:
        for wrapper in self._wrappers if torch.is_grad_enabled() else ():
            if wrapper.module() is ddp:
                line = self._recorder.sites.current().line
                wrapper.forwards[bool(ddp.require_backward_grad_sync)] = line

    def note_ending(self, *, is_cut_short: bool) -> None:
        for record in self._results.jobs.values():
            record.is_cut_short = is_cut_short
