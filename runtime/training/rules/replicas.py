"""Records each step's weights and gradients, for the supervisor to compare between ranks."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence

from torch import Tensor
from torch.nn import Parameter

from gradlint.core.conventions import EXPERTS
from gradlint.core.findings import Finding, Severity
from gradlint.results.ranks import Copy, Group, ParameterKey, RankStep, Role, Tie
from gradlint.runtime import internals
from gradlint.runtime.codes import diverging_replicas
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.record.memory import storage_of
from gradlint.runtime.sites import Line
from gradlint.runtime.training import checksums
from gradlint.runtime.training.communication import (
    Collective,
    CommunicationPattern,
    Wrapper,
    wrapper_of,
)
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Gradient, OptimiserState, Pass
from gradlint.runtime.training.roles import Surroundings
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_FIRST_STEPS = 6
_MOST_STEPS = 24
"""After the first, only those that DDP took no part in are recorded."""
_LOCAL_MARKS = {"tensor_model_parallel": True, "allreduce": False, "expert": True}
"""Attributes by which Megatron, DeepSpeed and fairseq mark a rank's own parameters."""
_COPYING = frozenset({"copy_", "_foreach_copy_", "data=", "__setitem__"})


class Cause(enum.Enum):
    BYPASS = (
        "the forward of this loss did not go through DDP",
        "call the `DistributedDataParallel` itself, not its `module`",
    )
    NO_SYNC = (
        "the last forward before the step ran under `no_sync`",
        "run the last micro-batch's forward and backward outside `no_sync`",
    )
    SECOND_PASS = (
        "DDP averages only the first backward after a forward",
        "add up the losses and call backward once, or run a forward for each",
    )
    UNSUMMED = (
        "nothing sums them over the ranks",
        "all-reduce these gradients before the step, or put the parameters inside DDP",
    )
    UNKNOWN = (
        "they differ although DDP holds them",
        "after backward, change the gradients only in ways that are the same on all ranks",
    )


class Replicas(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._ties: dict[tuple[Tie, Group], int] = {}
        """With the number of steps that had run when each was last seen."""
        self._last_steps: dict[OptimiserState, int] = {}
        self._roles: dict[Gradient, Role | None] = {}
        self._unsynced: dict[Wrapper, tuple[Cause, Pass, Line | None]] = {}
        """By DDP, why its last backward pass was not averaged."""
        self._synced: dict[Wrapper, Pass] = {}
        self._numbers: dict[OptimiserState, int] = {}
        self._open: dict[OptimiserState, RankStep] = {}
        self._is_averaging = False
        self._is_after_step = self._has_spoken_since_step = self._has_unsynced_step = False

    @property
    def wants_more_steps(self) -> bool:
        """Local SGD may yet average the weights."""
        is_early = self.loop.results.updates < _FIRST_STEPS
        return is_early and self._has_unsynced_step and not self._is_averaging

    def saw_collective(self, collective: Collective) -> None:
        pattern, tensors = collective.pattern, collective.inputs
        if collective.is_raw and self._is_after_step:
            self._has_spoken_since_step = True
            self._saw_copy(collective.outputs)
        if pattern is CommunicationPattern.ALL_TO_ALL:
            self._ties[Tie.ROUTING, collective.group] = self.history.steps
        elif not collective.is_raw or any(each.grad_fn and each.numel() > 1 for each in tensors):
            self._ties[Tie.ACTIVATIONS, collective.group] = self.history.steps
        elif pattern in (
            CommunicationPattern.SUM,
            CommunicationPattern.MEAN,
        ) and self._holds_gradients(tensors):
            self._ties[Tie.GRADIENTS, collective.group] = self.history.steps

    def saw_op(self, op: Callee, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        if op.short_name in _COPYING:
            self._saw_copy(written or tensors[:1])

    def _saw_copy(self, written: Sequence[Tensor]) -> None:
        """A copy into the weights, between a collective and the next backward, averages them."""
        if (
            self._has_spoken_since_step
            and not self._is_averaging
            and (record := self.loop.rank_record())
        ):
            leaves = (each.leaf() for each in self.history.gradients.values())
            if _share_memory(written, [each for each in leaves if each is not None]):
                self._is_averaging = record.averages_weights = True
                self.loop.monitor.changed()  # It may be the last thing that the program does.

    def _holds_gradients(self, tensors: Sequence[Tensor]) -> bool:
        leaves = (each.leaf() for each in self.history.gradients.values() if each.passes)
        gradients = [each.grad for each in leaves if each is not None and each.grad is not None]
        return _share_memory(tensors, gradients)

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        self._is_after_step = self._has_spoken_since_step = False
        if self.loop.rank_record() is None:
            return
        leaves = {each: leaf for each in source.leaves if (leaf := each.leaf()) is not None}
        holders = {each: wrapper_of(self.loop.wrappers, leaf) for each, leaf in leaves.items()}
        for wrapper in filter(None, set(holders.values())):
            self._note_pass(wrapper, source)
        new = [g for g in leaves if g.is_parameter and g not in self._roles and not holders[g]]
        uniform = checksums.are_uniform([leaves[each] for each in new])
        around = Surroundings(watch, self._key_of) if any(uniform) else None
        for each, is_uniform in zip(new, uniform, strict=True):
            self._roles[each] = around.role_of(leaves[each]) if around and is_uniform else None

    def _note_pass(self, wrapper: Wrapper, source: Pass) -> None:
        forwards, wrapper.forwards = wrapper.forwards, {}
        self._ties[Tie.GRADIENTS, wrapper.group] = self.history.steps
        if True in forwards:
            self._synced[wrapper] = source
            self._unsynced.pop(wrapper, None)
        elif forwards:
            self._unsynced[wrapper] = (Cause.NO_SYNC, source, forwards[False])
        else:
            last = self._synced.get(wrapper)
            is_second = last is not None and last.window == source.window
            cause = Cause.SECOND_PASS if is_second else Cause.BYPASS
            self._unsynced[wrapper] = (cause, source, None)

    def before_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        record = self.loop.rank_record()
        if record is None or not gradients or state in self._open:
            return
        number = self._numbers.setdefault(state, len(self._numbers))
        is_wanted = state.steps < _FIRST_STEPS or (
            self._unsynced and len(record.steps) < _MOST_STEPS
        )
        if not is_wanted:
            return
        tensors = [each for each in state.tensors if each.is_leaf]
        weights = checksums.digests_of(tensors)
        sums = checksums.read_checksums([checksums.sums_of(each.grad) for each in tensors])
        wrappers = [wrapper_of(self.loop.wrappers, each) for each in tensors]
        drafts = {each: self._finding(state, each) for each in set(wrappers)}
        ties = {tie for tie, seen in self._ties.items() if seen >= self._last_steps.get(state, 0)}
        # With nothing to accumulate, `no_sync` is how local SGD is written.
        causes = {self._unsynced[each][0] for each in wrappers if each and each in self._unsynced}
        self._has_unsynced_step |= bool(causes)
        is_lone = all(len(each.passes) == 1 for each in gradients)
        step = self._open[state] = RankStep({}, ties, is_lone and causes == {Cause.NO_SYNC})
        for tensor, weight, gradient, wrapper in zip(tensors, weights, sums, wrappers, strict=True):
            key, known = self._key_of(tensor), self.history.find(tensor)
            step.copies[key] = Copy(
                weight,
                gradient,
                tensor.dim(),
                self._roles.get(known, Role()) if known else Role(),
                self._is_declared_local(tensor),
                wrapper.group if wrapper else None,
                drafts[wrapper] if wrapper else _unless_an_expert(drafts[wrapper], key[0]),
            )
        record.steps[number, state.steps] = step

    def after_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        self._is_after_step, self._last_steps[state] = True, self.history.steps
        if (step := self._open.pop(state, None)) is not None:
            tensors = [each for each in state.tensors if each.is_leaf]
            for tensor, weight in zip(tensors, checksums.digests_of(tensors), strict=True):
                if (copy := step.copies.get(self._key_of(tensor))) is not None:
                    copy.after = weight

    def _key_of(self, parameter: Tensor) -> ParameterKey:
        return self.loop.name_of(parameter), self.loop.provenances.made_as.get(id(parameter), -1)

    def _is_declared_local(self, parameter: Tensor) -> bool:
        marks = vars(parameter)
        return (
            not isinstance(parameter, Parameter)
            or any(marks.get(mark) is value for mark, value in _LOCAL_MARKS.items())
            or any(id(parameter) in each.ignored for each in self.loop.wrappers)
        )

    def _finding(self, state: OptimiserState, wrapper: Wrapper | None) -> Finding | None:
        cause, line, related = Cause.UNSUMMED, state.stepped_at, []
        if wrapper is not None and wrapper in self._unsynced:
            cause, source, forward = self._unsynced[wrapper]
            line = source.line
            related = [
                (forward, "the forward under `no_sync`"),
                (wrapper.built_at, "DDP is built here"),
                (state.stepped_at, "applied here"),
            ]
        elif wrapper is not None:
            if internals.has_communication_hook(wrapper.module()):
                return None
            cause = Cause.UNKNOWN
        words, cure = cause.value
        fault = LoopFault(
            diverging_replicas.RULE,
            f"step {state.steps + 1} applies different gradients to the copies of {{names}}: "
            + words,
            line,
            state.steps + 1,
            related=related,
            evidence={"cause": cause.name.lower()},
            help=cure,
        )
        return self.loop.draft(fault)


def _unless_an_expert(finding: Finding | None, name: str) -> Finding | None:
    """Each rank may own its experts, so their name lowers the finding to a note."""
    if finding is None or name not in EXPERTS:
        return finding
    message = f"{finding.message} (assumed to be meant, as they are named as experts)"
    return dataclasses.replace(finding, message=message, severity=Severity.NOTE)


def _share_memory(some: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    storages = {id(each): each for each in map(storage_of, some) if each is not None}
    return any(id(storage_of(each)) in storages for each in others)
