"""Runs a recorded call again, on private copies of its inputs."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.numerics.differentiable import Differentiable, Gradients, Points, Undefined
from gradlint.runtime.numerics.vectors import flatten, real_size, unflatten
from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.record.memory import ValuesLost, address_of
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.replay import conventions, layout
from gradlint.runtime.replay.coverage import CoverageMeter
from gradlint.runtime.replay.domain_constraint import DomainConstraint
from gradlint.runtime.replay.isolation import guarding_operators
from gradlint.runtime.replay.sandbox import NARROWING_CASTS, Sandbox, widened
from gradlint.runtime.replay.unrounding import Unrounding
from gradlint.runtime.sites import summarise

_LARGEST_DENSIFIED = 1 << 26


class ReplayError(Undefined):
    """The replayed code raised; the original is the cause."""

    @property
    def summary(self) -> str:
        return summarise(self.__cause__) if self.__cause__ else str(self)

    @property
    def reason(self) -> str:
        """Why the call is undecided."""
        advice = "let it accept copies of its inputs, or declare `# gradlint: no-replay`"
        return f"called again, it raised {self.summary}; {advice}"


class OutsideDomain(ReplayError):
    @property
    def reason(self) -> str:
        return "an input is too near the edge of its declared domain to be moved; try other values"


UNRUNNABLE = (ReplayError, ReplayRefused, ValuesLost, MemoryError, torch.OutOfMemoryError)
"""All that may keep a call from being run again."""


def densified(value: Tensor) -> Tensor:
    if value.layout != torch.strided and value.numel() > _LARGEST_DENSIFIED:
        raise ValuesLost("a sparse input is too large to perturb; trace it with a smaller one")
    return value.to_dense()


class Replay(Differentiable):
    def __init__(
        self, call: Call, wide: torch.dtype | None, on_run: Callable[[], float] = lambda: torch.inf
    ) -> None:
        """`wide` is the dtype to compute in; None replays the call exactly as it ran.

        `on_run` is told before each run, and returns the time by which the run must end.
        """
        super().__init__()
        self.call, self.wide, self.on_run = call, wide, on_run
        self.precision = wide or call.coarsest_dtype
        self.may_hide_rounding = call.callee.is_custom
        self.convention = conventions.convention_for(call)
        self.drops_guards: Collection[str] = ()
        """Where to ignore epsilon guards: in "forward", in "backward", or in both."""
        self.unrounding: Unrounding | None = None
        self.meter: CoverageMeter | None = None
        self.filler = 0.0
        """What uninitialised memory holds."""
        self.random = call.random
        self.rewinds_random = False
        """Give backward the random state that forward began with."""
        self.needs_context = call.callee.runs_foreign_code or "strided" in call.callee.name
        self.addresses = {item.address: index for index, item in enumerate(call.inputs)}
        self.points = {index: self._point(index) for index in call.differentiable}
        self._real_points = dict(self.points)
        self.constraints = {
            index: DomainConstraint(names, self.points[index])
            for index, names in call.domains.items()
            if index in self.points
        }
        self._constants: dict[int, Tensor] = {}
        self._shared_run: Run | None = None

    def _point(self, index: int) -> Tensor:
        value = densified(self.call.inputs[index].snapshot.value())
        return value.resolve_conj().resolve_neg().to(widened(value.dtype, self.wide))

    def value_of(self, index: int) -> Tensor:
        if index in self.points:
            return self.points[index]
        if index not in self._constants:
            value = self.call.inputs[index].snapshot.value()
            self._constants[index] = value.to(widened(value.dtype, self.wide))
        return self._constants[index]

    def within(self, domains: Mapping[int, Sequence[str]]) -> Replay:
        """The same function, with these inputs confined to domains that they lie in."""
        other = self.at({})
        other.constraints = self.constraints | {
            index: DomainConstraint(names, self.points[index]) for index, names in domains.items()
        }
        return other

    def retracted(self, index: int, value: Tensor) -> Tensor:
        """What forward is given for a point, which a long move may have taken off its domain."""
        if index not in self.constraints or value is self._real_points[index]:
            return value
        if (inside := self.constraints[index].retract(value)) is None:
            raise OutsideDomain
        return inside

    def pulled_back(self, gradients: Gradients, points: Points) -> Gradients:
        return gradients | {
            index: constraint.pull_back(points[index], gradient)
            for index, constraint in self.constraints.items()
            if (gradient := gradients.get(index)) is not None
        }

    def forget(self) -> None:
        super().forget()
        self._shared_run = None

    def run(self, moved: Points | None = None, frozen: Collection[int] = ()) -> Run:
        return Run(self, moved or {}, frozen)

    def central_run(self) -> Run:
        """A run at the point. Foreign code gets a new one each time: its backward may use it up."""
        if self.call.callee.runs_foreign_code:
            return self.run()
        if self._shared_run is None:
            self._shared_run = self.run()
        return self._shared_run

    def values(self, moved: Points) -> Tensor:
        outputs = (self.run(moved) if moved else self.central_run()).outputs
        # A sparse tensor's absent elements get no gradient, by design.
        return flatten(
            [
                output if real.like.layout == torch.strided else _on_pattern(output, real.like)
                for output, real in zip(outputs, self.call.outputs, strict=True)
            ]
        )

    def vjp(self, cotangent: Tensor) -> Gradients:
        run = self.central_run()
        raw = run.vjp(unflatten(cotangent, run.outputs), retain_graph=run is self._shared_run)
        return self.pulled_back(raw, self.points)

    def output_sizes(self) -> list[int]:
        return [real_size(output.like) for output in self.call.outputs]

    def constrain(self, index: int, direction: Tensor) -> Tensor:
        like = self.call.inputs[index].snapshot.like
        if index in self.constraints:
            direction = self.constraints[index].constrain(self.points[index], direction)
        if like.layout != torch.strided:
            return direction.sparse_mask(like).to_dense()
        direction = self.convention.constrain(self, index, direction)
        # Elements that share memory can only move together.
        return layout.laid_out(direction, like) if layout.may_overlap(like) else direction

    def stray(self, index: int) -> Tensor | float:
        if index not in self.constraints or not self.constraints[index].is_left_by_rounding:
            return 0.0
        free, point = self.at({}), self.points[index]
        free.constraints = {}
        shrunk = point * (1 - torch.finfo(self.precision).eps)
        return (free.values({index: shrunk}) - self.centre()).abs().nan_to_num(0, 0, 0)

    def displacement(self, index: int, direction: Tensor) -> Tensor:
        return self.convention.displace(self, index, direction)


def _on_pattern(tensor: Tensor, sparse: Tensor) -> Tensor:
    return tensor.detach().to_dense().sparse_mask(sparse)


class Run:
    """One forward of a replay, whose backward can then be run."""

    def __init__(self, replay: Replay, moved: Points, frozen: Collection[int]) -> None:
        call = replay.call
        self._call, self._on_run = call, replay.on_run
        self._drops_guards, self._wide = replay.drops_guards, replay.wide
        self._rewinds_random, self._unrounding = replay.rewinds_random, replay.unrounding
        self._filler, self._meter = replay.filler, replay.meter
        self.operations: Counter[str] = Counter()
        """How often foreign code has called each torch function in this run."""
        self._inputs = _PrivateInputs(replay, moved, frozen)
        with torch.enable_grad():
            arguments = (call.args, call.kwargs)
            args, kwargs = replace_leaves(arguments, Slot, self._inputs.argument)
            args, kwargs = replay.convention.arguments(replay, args, kwargs)
            replay.random.restore()
            if call.objects is not None:
                call.objects.restore()
            with self.guarded("forward"), call.autocast.applied(enabled=replay.wide is None):
                exact = call.callee.exact if replay.wide is None else None
                result = self._invoke(exact or call.callee.run, args, kwargs)
        written = [self._inputs.get(i) for i, item in enumerate(call.inputs) if item.written]
        self.results = [*tensors_in(result), *written]
        self.outputs = [self.results[p] for p in call.output_positions if p < len(self.results)]
        self._require_real_shapes()
        if not call.callee.runs_foreign_code:
            self._inputs.forget_replay()

    def _invoke(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def _require_real_shapes(self) -> None:
        if [o.shape for o in self.outputs] != [o.like.shape for o in self._call.outputs]:
            raise ShapeChanged("the shape of its output depends on the values")

    @property
    def inputs(self) -> dict[int, Tensor]:
        return self._inputs.copies

    @property
    def leaves(self) -> dict[int, Tensor]:
        return self._inputs.leaves

    def vjp(
        self,
        cotangents: Sequence[Tensor | None],
        *,
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> Gradients:
        """The inputs' gradients. An output whose cotangent is None counts as unused."""
        pairs = [
            (output, cotangent)
            for output, cotangent in zip(self.outputs, cotangents, strict=True)
            if cotangent is not None and output.requires_grad
        ]
        returned: Gradients = dict.fromkeys(self._call.differentiable)
        if self._rewinds_random:
            self._call.random.restore()
        if pairs and self.leaves:
            with self.guarded("backward"):
                gradients = internals.vjp(
                    [output for output, _ in pairs],
                    [cotangent for _, cotangent in pairs],
                    list(self.leaves.values()),
                    retain_graph=retain_graph or create_graph,
                    create_graph=create_graph,
                )
            returned.update(zip(self.leaves, gradients, strict=False))
        return returned

    @contextlib.contextmanager
    def guarded(self, phase: str) -> Iterator[None]:
        deadline = self._on_run()
        guard: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self._call.callee.runs_foreign_code:
            sandbox = Sandbox(self._inputs.private_copy, self._wide, deadline)
            sandbox.drops_guards = phase in self._drops_guards
            sandbox.unrounding, sandbox.operations = self._unrounding, self.operations
            sandbox.filler, sandbox.real_dtype = self._filler, self._call.dtype
            sandbox.meter, guard = self._meter, sandbox.applied()
        elif self._call.callee.short_name in NARROWING_CASTS and phase == "forward":
            guard = Sandbox(lambda tensor: tensor, self._wide, deadline).applied()
        measuring = self._meter.following(phase) if self._meter else contextlib.nullcontext()
        try:
            with guarding_operators(self._call), guard, measuring:
                yield
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ReplayError from error


class ShapeChanged(ReplayError):
    pass


class _PrivateInputs:
    """One run's copies of the call's inputs, each made when it is first asked for."""

    def __init__(self, replay: Replay, moved: Points, frozen: Collection[int]) -> None:
        self._replay, self._moved, self._frozen = replay, moved, frozen
        self.copies: dict[int, Tensor] = {}
        self.leaves: dict[int, Tensor] = {}
        self._parameters: dict[Tensor, Tensor] = {}
        self._storages = {address[0] for address in replay.addresses if address}
        for index in replay.points:
            self.get(index)

    def forget_replay(self) -> None:
        """A run that its replay keeps must not keep the replay: a cycle would hold the tensors."""
        del self._replay

    def argument(self, slot: Slot) -> Tensor:
        tensor = self.get(slot.index)
        if slot.window is None:
            return tensor
        shape, strides, offset = slot.window
        return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)

    def get(self, index: int) -> Tensor:
        if index not in self.copies:
            self.copies[index] = self._copy(index)
        return self.copies[index]

    def _copy(self, index: int) -> Tensor:
        replay = self._replay
        item = replay.call.inputs[index]
        value = self._moved[index] if index in self._moved else replay.value_of(index)
        value = replay.retracted(index, value)
        like = item.snapshot.like
        # Built-ins update the statistics in their constant inputs without saying so.
        is_read_only = item.differentiable and not (item.written or replay.needs_context)
        is_free = index in self._moved and not replay.needs_context
        is_strided = like.layout == torch.strided
        if is_strided and (is_read_only or is_free) and value.stride() == like.stride():
            copy = value.detach()
        elif replay.needs_context:
            copy = layout.laid_out(value, item.snapshot.value(), with_context=True)
        else:
            copy = layout.laid_out(value, like)
        if index in self._frozen or not item.requires_grad:
            return copy
        copy.requires_grad_()
        if item.differentiable:
            self.leaves[index] = copy
        may_be_written = item.written or (replay.call.callee.runs_foreign_code and not item.is_leaf)
        if not (may_be_written and is_strided):
            return copy
        with torch.enable_grad():
            return layout.as_intermediate(copy)

    def private_copy(self, tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and internals.storage_id_of(tensor) not in self._storages:
            return tensor
        # A copy made under a transform would be one of its wrappers.
        with internals.unobserved(), internals.transforms_suspended():
            address = address_of(tensor)
            if address is not None and address in self._replay.addresses:
                return self.get(self._replay.addresses[address])
            # A weight that the real call did not read must not gain a gradient either.
            if isinstance(tensor, torch.nn.Parameter) and address is not None:
                if tensor not in self._parameters:
                    copy = tensor.detach().to(widened(tensor.dtype, self._replay.wide), copy=True)
                    self._parameters[tensor] = copy.requires_grad_(tensor.requires_grad)
                return self._parameters[tensor]
        return tensor
