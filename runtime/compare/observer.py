"""Follows one process through its ops, backward passes and optimiser steps."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from gradlint.core.findings import Location
from gradlint.runtime import internals
from gradlint.runtime.compare import randomness
from gradlint.runtime.compare.dataflow import Dataflow, is_weight
from gradlint.runtime.compare.inventory import Inventory
from gradlint.runtime.compare.moments import norms_of, rounding_step
from gradlint.runtime.compare.places import Places
from gradlint.runtime.compare.plan import Plan
from gradlint.runtime.compare.recording import Draw, Log, Pass, Value, Write
from gradlint.runtime.compare.shards import FlatPieces
from gradlint.runtime.compare.starts import Starter
from gradlint.runtime.compare.steps import StepRecorder
from gradlint.runtime.sites import summarise

_TF32_STEP = 2.0**-10


class Supervisor(Protocol):
    def training_began(self) -> None: ...

    def stop(self) -> None:
        """Ends the program, and so never returns."""


class Observer:
    def __init__(self, plan: Plan, path: Path, supervisor: Supervisor) -> None:
        self.plan, self._path, self._supervisor = plan, path, supervisor
        self.log, self.places = Log(), Places()
        self._inventory = Inventory(self.places)
        self._dataflow = Dataflow(self.places, measures=not plan.perturbation)
        self._pieces = FlatPieces()
        self._recorder: StepRecorder | None = None
        self._starter: Starter | None = None
        self._optimisers: dict[int, Location | None] = {}
        """By id, the line that built each."""
        self._first_settings: dict[int, dict[str, Any]] = {}
        """By the id of an optimiser's group."""
        self.scheduled: Location | None = None
        self.is_updating = False
        """An optimiser has been given its gradients, and its step has not returned."""
        self.steps_seen = 0
        self._draws: list[Draw] = []
        self._signatures: set[int] = set()
        """Signatures of the random draws that a backward pass may still repeat."""
        self._checkpoints: dict[Location | None, Location | None] = {}
        """By the line of a dropout, the checkpoint around it, whose frame is gone by backward."""
        self._frozen_at: dict[int, Location | None] = {}
        self._gradient_storages: set[int | None] = set()
        self._weight_storages: set[int | None] = set()
        self._transformed_roots: list[int] = []
        self._transformed_line: Location | None = None
        self._pid = os.getpid()

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """Hides gradlint's own work from the program, and keeps its faults from ending the run."""
        try:
            with internals.unobserved(), internals.transforms_suspended():
                yield
        except Exception as error:
            if os.environ.get("GRADLINT_DEBUG"):
                raise
            if summarise(error) not in self.log.errors:
                self.log.errors.append(summarise(error))

    @property
    def _rank(self) -> int:
        if internals.is_distributed():
            return torch.distributed.get_rank()
        return int(os.environ.get("RANK", 0))

    @property
    def _steps(self) -> StepRecorder:
        """Made when training begins, since only then is the rank known."""
        if self._recorder is None:
            self._recorder = StepRecorder(
                self.plan, self._path, self._rank, self.log, self._inventory
            )
            self.log.at_backward = self.plan.at_backward or not self._optimisers
            self._pid = os.getpid()
            self._starts.finish()
            self._supervisor.training_began()
        return self._recorder

    @property
    def _starts(self) -> Starter:
        if self._starter is None:
            self._starter = Starter(self.plan.starts.get(self._rank, ()), self.plan.perturbation)
        return self._starter

    def finish(self) -> None:
        if self._recorder and self._pid == os.getpid():
            with self.bookkeeping():
                self._recorder.record_updates()
            self._recorder.folder.write("log", self.log)

    def before_op(
        self, op: str, tensors: Sequence[Tensor], rates: Sequence[float], *, is_write: bool
    ) -> list[Value] | None:
        """The values of the op's inputs; None if the op is not to be recorded."""
        draws = [randomness.draw_of(op, rate, tensors) for rate in rates]
        if internals.in_backward():
            if self.log.passes and any(draw.signature not in self._signatures for draw in draws):
                inner = self.places.current().inner
                self.log.passes[-1].redraw = self._checkpoints.get(inner) or self.places.line()
            return None
        if draws:
            place = self.places.current()
            self._checkpoints[place.inner] = place.checkpoint
        self._draws += draws
        self._signatures.update(draw.signature for draw in draws)
        if self.is_updating or not self._dataflow.has_room_for(tensors):
            return None
        weights = list(filter(is_weight, tensors))
        if is_write and weights and weights[0] is tensors[0]:
            self._dataflow.forget_weight(weights[0])
            return None
        if not is_write and (torch.is_grad_enabled() or len(weights) < len(tensors)):
            for weight in weights:
                self._starts.offer(weight)
        return [self._dataflow.value_of(tensor) for tensor in tensors]

    def after_op(
        self,
        op: str,
        tensors: Sequence[Tensor],
        inputs: list[Value] | None,
        outputs: Sequence[Tensor],
        *,
        is_random: bool,
        is_write: bool,
    ) -> None:
        if inputs is not None:
            self._dataflow.add_call(op, inputs, outputs, is_random=is_random, is_write=is_write)
            self._note_uses(tensors, outputs)
        # Data that is stored in half precision is not rounded any further.
        if internals.in_backward() or any(
            v.is_learned or v.is_differentiable for v in inputs or ()
        ):
            for output in outputs:
                self._note_precision(op, output)

    def _note_uses(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        parameters = [tensor for tensor in tensors if isinstance(tensor, Parameter)]
        if len(parameters) < len(tensors) or any(each.grad_fn is not None for each in outputs):
            for parameter in parameters:
                self._inventory.note_use(parameter)

    def _note_precision(self, op: str, output: Tensor) -> None:
        if output.is_floating_point() or output.is_complex():
            self.log.precision[str(output.dtype)[6:]] = rounding_step(output.dtype)
        if output.is_cuda and output.dtype is torch.float32 and _may_use_tf32(op):
            self.log.precision["TF32"] = _TF32_STEP

    def note_compiled(self, dtypes: Sequence[torch.dtype], *, is_random: bool) -> None:
        self.log.compiled_draws |= is_random
        self.log.compiled = self.log.compiled or self.places.line()
        self.log.precision |= {str(dtype)[6:]: rounding_step(dtype) for dtype in dtypes}

    def note_hook(self, tensor: Tensor) -> None:
        self._dataflow.note_hook(tensor)

    def note_gradient_of(self, tensor: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and not (isinstance(tensor, Parameter) or self.is_updating):
            self._dataflow.note_gradient_of(tensor, gradient)

    def note_transformed_pass(self, roots: Sequence[Tensor]) -> None:
        """Notes a `torch.func` gradient.

        It counts only if no ordinary backward precedes the step.
        """
        self._transformed_roots += [self._dataflow.value_of(root).number for root in roots]
        self._transformed_line = self.places.line()

    def note_frozen(self, tensor: Tensor) -> None:
        self._frozen_at[id(tensor)] = self.places.line()

    def note_write(self, op: str, targets: Sequence[Tensor], *, is_gradient: bool = False) -> None:
        """Before a write. Of interest are those that the loop makes to gradients and weights."""
        if not (self.log.passes and targets) or internals.in_backward():
            return
        last = self.log.passes[-1]
        storage = internals.storage_id_of(internals.local_part(targets[0]))
        if is_gradient or storage in self._gradient_storages:
            line = self.places.line()
            if not self.is_updating and all(each.line != line for each in last.gradient_writes):
                last.gradient_writes.append(Write(line, op, self._gradient_norms()))
        elif storage in self._weight_storages:
            line = self.places.line()
            if line and line not in last.weight_writes:
                last.weight_writes.append(line)

    def _gradient_norms(self) -> dict[int, float]:
        return norms_of({index: each.grad for index, each in enumerate(self._inventory.tensors)})

    def before_backward(self, roots: Sequence[Any], gradients: Sequence[Tensor | None]) -> None:
        steps = self._steps
        steps.reopen_if_accumulating()
        steps.record_updates()
        self._stop_if_done()
        numbers = [
            self._dataflow.root_of(root, gradient).number
            for root, gradient in zip(roots, gradients, strict=True)
            if isinstance(root, Tensor)
        ]
        steps.adopt(self._inventory.trainable_parameters() if self._is_first_by_hand else ())
        for key, line in self._frozen_at.items():
            if line and key in self._inventory.indices:
                self.log.frozen_at[self._inventory.indices[key]] = line
        next_value = self._dataflow.next_number()
        line, norms = self.places.line(), self._gradient_norms()
        self.log.passes.append(Pass(line, numbers, next_value, self._draws, norms))
        self._draws, self._transformed_roots = [], []

    def _stop_if_done(self) -> None:
        if self._steps.is_done():
            self.finish()
            self._supervisor.stop()

    def _add_transformed_pass(self) -> None:
        roots = self._transformed_roots
        self.before_backward((), ())
        last = self.log.passes[-1]
        last.roots, last.line, last.is_transformed = roots, self._transformed_line, True
        self.after_backward(None)

    @property
    def _is_first_by_hand(self) -> bool:
        return self.log.at_backward and not self.log.passes

    def after_backward(self, returned: Sequence[tuple[Tensor, Tensor | None]] | None) -> None:
        """`returned` pairs the inputs of `autograd.grad` with its results."""
        inventory, last = self._inventory, self.log.passes[-1]
        last.norms_after = self._gradient_norms()
        if self.log.at_backward and returned is None:
            parameters = [inventory.tensors[w.index] for w in self.log.weights if w.is_parameter]
            leaves = {id(each): each for each in (*parameters, *self._dataflow.leaves)}
            self._steps.record_pass([(each, each.grad) for each in leaves.values()], last.line)
        elif self.log.at_backward and returned:
            self._steps.record_pass(returned, last.line)
        if self.log.at_backward:
            last.writes_before_step, last.norms_at_step = 0, last.norms_after
        gradients = [each.grad for each in inventory.tensors if each.grad is not None]
        self._gradient_storages = _storages(gradients)
        self._weight_storages = _storages(inventory.tensors)
        chunk = self._dataflow.take_chunk(inventory.indices)
        self._steps.folder.write(f"chunk.{len(self.log.passes) - 1}", chunk)

    def optimiser_built(self, optimiser: Optimizer) -> None:
        if not self._optimisers:
            self._align_generators()
            self._dataflow.renew_budget()
        self._optimisers[id(optimiser)] = self.places.line()
        self._first_settings |= {id(g): _settings_of(g) for g in optimiser.param_groups}
        self._pieces.find(self.places.modules)
        tensors = self._held_in(optimiser.param_groups)
        self._inventory.note_held(tensors)
        positions = {key: position for position, key in enumerate(self._inventory.held)}
        for tensor in tensors:
            self._starts.offer(tensor, positions[id(tensor)])
            self._dataflow.forget_weight(tensor)

    def _align_generators(self) -> None:
        """Building a model in another way uses up other random numbers, and so shifts the data."""
        if state := self.plan.generators.get(self._rank):
            torch.set_rng_state(torch.tensor(list(state), dtype=torch.uint8))
        self.log.seed = torch.initial_seed()
        self.log.generator = bytes(torch.get_rng_state().tolist())

    def before_step(self, optimiser: Any, *, overflowed: bool = False) -> None:
        """Once the gradients are final, which with a closure is inside the optimiser's step."""
        steps = self._steps
        if self.log.at_backward:
            return
        self.steps_seen += 1
        is_open = self.log.passes and self.log.passes[-1].writes_before_step is None
        if self._transformed_roots and not is_open:
            self._add_transformed_pass()
        elif not self.log.passes:
            self._stop_if_done()
        self._inventory.note_held(self._held_in(optimiser.param_groups))
        steps.adopt()
        if self.log.passes and (last := self.log.passes[-1]).writes_before_step is None:
            last.writes_before_step = len(last.gradient_writes)
            last.norms_at_step = self._gradient_norms()
        # A fused optimiser is handed the loss scale, and skips a step that overflowed by itself.
        scale, found = getattr(optimiser, "grad_scale", None), getattr(optimiser, "found_inf", None)
        overflowed = overflowed or bool(found)
        line = self.places.line()
        for group in optimiser.param_groups:
            settings = _settings_of(group)
            for tensor in self._held_in([group]):
                self._note_precision("", tensor)
                steps.record_step(
                    tensor,
                    tensor.grad,
                    line,
                    scale=1.0 if scale is None else float(scale),
                    overflowed=overflowed,
                    settings=settings,
                    built=self._optimisers.get(id(optimiser)),
                    scheduled=self.scheduled,
                    first_settings=self._first_settings.get(id(group)),
                )
        if found and self.plan.guide:
            optimiser.found_inf = torch.zeros_like(found)

    def _held_in(self, groups: Sequence[dict[str, Any]]) -> list[Tensor]:
        held = (tensor for group in groups for tensor in group["params"])
        return [piece for tensor in held for piece in self._pieces.pieces_of(tensor)]


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in group.items()
        if not key.startswith("param") and isinstance(value, (bool, int, float, tuple))
    }


def _storages(tensors: Sequence[Tensor]) -> set[int | None]:
    return {internals.storage_id_of(internals.local_part(each)) for each in tensors} - {None}


def _may_use_tf32(op: str) -> bool:
    backends: Any = torch.backends
    is_cudnn = op.startswith(("conv", "lstm", "gru", "rnn", "a compiled"))
    return bool(backends.cuda.matmul.allow_tf32 or (is_cudnn and backends.cudnn.allow_tf32))
