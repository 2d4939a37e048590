"""Tries what this step did not happen to do, since a later one or another model will."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from gradlint.findings import Severity
from gradlint.runtime.codes import (
    RuntimeRule,
    gradient_overwritten,
    input_overwritten,
    latent_fault,
    unused_output_fault,
)
from gradlint.runtime.numerics.closeness import first_difference, rounding_tolerance, sizes_of
from gradlint.runtime.numerics.differentiable import Gradients
from gradlint.runtime.numerics.vectors import random_vector, unflatten
from gradlint.runtime.record.call import Slot
from gradlint.runtime.record.memory import same_values
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.sites import lines_of
from gradlint.runtime.verdict import Fault

_MAX_IN_TURN = 8


class Probes:
    """Each probe compares the backward with itself, so it serves surrogates too."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._call = replay, replay.call
        outputs = replay.central_run().outputs
        vector = random_vector(sum(replay.output_sizes()), outputs[0].device, seed=20) / 16
        self._cotangents = unflatten(vector, outputs)
        self._baseline = self._vjp(self._fresh())
        self._sizes = sizes_of(self._baseline)
        self._tolerance = 4 * rounding_tolerance(self._call)

    def _fresh(self) -> list[Tensor]:
        return [cotangent.clone() for cotangent in self._cotangents]

    def _vjp(self, cotangents: Sequence[Tensor | None]) -> Gradients:
        is_shared = not self._call.callee.runs_foreign_code
        return self._replay.central_run().vjp(cotangents, retain_graph=is_shared)

    def backward_is_random(self) -> bool:
        run = self._replay.run()
        self._call.random.advance()
        pulled = run.vjp(self._fresh())
        return first_difference(pulled, self._baseline, self._sizes, self._tolerance) is not None

    def writes(self) -> Iterator[Fault]:
        """Writes that autograd was not told of, which show as changed values."""
        replay, run, cotangents = self._replay, self._replay.run(), self._fresh()
        declared = {id(output) for output in run.outputs} | set(map(id, run.results))
        watched = {
            index: tensor
            for index, tensor in run.inputs.items()
            if tensor.layout == torch.strided
            and self._call.inputs[index].is_argument
            and not (id(tensor) in declared or self._call.inputs[index].written)
        }
        for phase in ("forward", "backward"):
            if phase == "backward":
                run.vjp(cotangents)
            for index, tensor in list(watched.items()):
                if not same_values(tensor.detach(), replay.value_of(index)):
                    del watched[index]
                    yield self._input_written(index, phase)
        pairs = zip(cotangents, self._cotangents, strict=True)
        if not all(same_values(used.to_dense(), given.to_dense()) for used, given in pairs):
            yield Fault(gradient_overwritten.RULE, "backward writes into its incoming gradient")

    def _input_written(self, index: int, phase: str) -> Fault:
        name = self._call.input_name(index)
        undeclared = " without `ctx.mark_dirty`" if phase == "forward" else ""
        seen = self._call.inputs[index].snapshot.later_writes()
        lines = [w.site.line for w in seen if w.certain and w.inside is self._call.callee]
        return Fault(
            input_overwritten.RULE,
            f"{phase} overwrites its input `{name}`{undeclared}",
            {"input": name, "phase": phase},
            severity=Severity.NOTE if self._baseline.get(index) is None else None,
            line=lines[0] if lines else None,
        )

    def unused_outputs(self) -> Iterator[Fault]:
        count = len(self._cotangents)
        turns = sorted({*range(min(count, _MAX_IN_TURN) - 1), count - 1}) if count > 1 else []
        subsets = [({turn}, f"output {turn} is unused") for turn in turns]
        if count > 2:
            subsets += [(set(range(count)) - {n}, f"only output {n} is used") for n in turns]
        for unused, when in subsets:
            given = list(enumerate(self._cotangents))
            expected = self._vjp([v * 0 if n in unused else v.clone() for n, v in given])
            absent = [None if n in unused else v.clone() for n, v in given]
            yield from self._try(unused_output_fault.RULE, when, self._deferred(absent), expected)

    def layouts(self) -> Iterator[Fault]:
        if any(cotangent.layout != torch.strided for cotangent in self._cotangents):
            return
        for rearrange, when in (
            (_with_gaps, "the incoming gradient is a strided view, as after `cat` or a transpose"),
            (_expanded, "the incoming gradient is expanded, as after `sum()`"),
        ):
            cotangents = [rearrange(cotangent) for cotangent in self._cotangents]
            contiguous = [v.clone(memory_format=torch.contiguous_format) for v in cotangents]
            expected = self._vjp(contiguous)
            yield from self._try(latent_fault.RULE, when, self._deferred(cotangents), expected)

    def frozen_inputs(self) -> Iterator[Fault]:
        indices = list(self._replay.points)
        for frozen in indices[:_MAX_IN_TURN] if len(indices) > 1 else ():
            expected = {index: g for index, g in self._baseline.items() if index != frozen}
            when = f"`{self._call.input_name(frozen)}` needs no gradient"
            try:
                run = self._replay.run(frozen=[frozen])
            except ReplayError:
                continue  # A forward that refuses is loud, and says so at once.
            attempt = functools.partial(run.vjp, self._fresh())
            for fault in self._try(latent_fault.RULE, when, attempt, expected):
                # Who passes `*weights` can pass the trainable ones only, and solvers do.
                is_optional = "exception" in fault.evidence and self._is_variadic(frozen)
                if not is_optional:
                    yield fault

    def _is_variadic(self, index: int) -> bool:
        return Slot(index) in self._call.args[len(self._call.callee.parameter_names) :]

    def second_backward(self, *, may_adapt: bool) -> Iterator[Fault]:
        """`may_adapt` allows a backward that follows a schedule or running statistics."""
        run = self._replay.run()
        when = "it runs a second time, as under `retain_graph=True`"
        try:
            run.vjp(self._fresh(), retain_graph=True)
            again = run.vjp(self._fresh())
        except ReplayError as error:
            # Freeing its state early is a common way to save memory, and cannot go unnoticed.
            yield self._raised(latent_fault.RULE, when, error, Severity.NOTE)
        else:
            for fault in self._try(latent_fault.RULE, when, lambda: again, self._baseline):
                is_meant = may_adapt or self._updates_a_memory()
                yield dataclasses.replace(fault, severity=Severity.NOTE) if is_meant else fault

    def _updates_a_memory(self) -> bool:
        """Whether backward stores something of the inputs in a buffer, as a feature bank does."""
        replay = self._replay
        moved = replay.moved({i: replay.direction(i, seed=12) for i in replay.points}, 2**-4)
        try:
            here, there = replay.run(), replay.run(moved)
            buffers = [i for i in here.inputs if i not in replay.points and i in there.inputs]
            buffers = [i for i in buffers if same_values(here.inputs[i], there.inputs[i])]
            here.vjp(self._fresh())
            there.vjp(self._fresh())
        except ReplayError:
            return False
        return any(not same_values(here.inputs[i], there.inputs[i]) for i in buffers)

    def _deferred(self, cotangents: Sequence[Tensor | None]) -> Callable[[], Gradients]:
        return lambda: self._vjp(cotangents)

    def _try(
        self, rule: RuntimeRule, when: str, attempt: Callable[[], Gradients], expected: Gradients
    ) -> Iterator[Fault]:
        try:
            found = attempt()
        except ReplayError as error:
            yield self._raised(rule, when, error)
            return
        if difference := first_difference(found, expected, self._sizes, self._tolerance):
            index, gap = difference
            name = self._call.input_name(index)
            what = "no gradient" if found[index] is None else "a wrong gradient"
            evidence = {
                "input": name,
                "when": when,
                "relative_gap": gap if gap < math.inf else None,
            }
            message = f"backward returns {what} for `{name}` when {when}"
            yield Fault(rule, message, evidence, input_index=index)

    @staticmethod
    def _raised(
        rule: RuntimeRule, when: str, error: ReplayError, severity: Severity | None = None
    ) -> Fault:
        lines = lines_of(error.__cause__ or error)
        return Fault(
            rule,
            f"backward raises when {when}: {error.summary}",
            {"when": when, "exception": error.summary},
            severity=severity,
            line=lines[0] if lines else None,
        )


def _with_gaps(cotangent: Tensor) -> Tensor:
    """The same values, transposed in memory and with other numbers between them."""
    order = list(reversed(range(cotangent.dim())))
    flipped = cotangent.permute(order)
    return torch.stack([flipped, -3 * flipped], -1).select(-1, 0).permute(order)


def _expanded(cotangent: Tensor) -> Tensor:
    """One value for all. Its memory is full size, so that a kernel that misreads it survives."""
    memory = cotangent.clone(memory_format=torch.contiguous_format)
    return memory.as_strided(cotangent.shape, [0] * cotangent.dim())
