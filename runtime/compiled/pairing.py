"""Runs a twin beside a real call, and tells each of what the other learns."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.compiled.twin import Twin
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record import ownership
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.record.recorder import Recorder, is_capturing
from gradlint.runtime.record.skip_reasons import ReplayRefused


class _Thread(threading.local):
    passes: int | None = None
    """The backward passes of the twin that this thread is in."""
    is_beside_twin = False


class Twins:
    def __init__(self, recorder: Recorder, count_step: Callable[[], None]) -> None:
        self.recorder, self._count_step = recorder, count_step
        self._thread = _Thread()
        self._due: dict[Twin, None] = {}

    def run(
        self,
        callee: Callee,
        plain: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        reaches: Sequence[object] = (),
    ) -> Twin | None:
        """Before the real call. None if there can be no twin; the call is then checked whole."""
        recorder = self.recorder
        if recorder.is_paused or recorder.custom_only or recorder.thread.scope is not None:
            return None
        if internals.is_being_traced() or internals.transforms_active() or is_capturing():
            return None
        recorder.finish_postponed()
        # What the real call raises too is the program's to show.
        with contextlib.suppress(Exception, ReplayRefused), self.inside():
            with recorder.lock, recorder.paused(), internals.unobserved():
                twin = Twin(recorder, callee, [*reaches, *args, *kwargs.values()])
            twin.run(plain, args, kwargs)
            twin.has_differentiated = bool(self._thread.passes)
            return twin
        return None

    @property
    def is_in_twin(self) -> bool:
        return self._thread.passes is not None

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        thread = self._thread
        outer, thread.passes = thread.passes, 0
        try:
            yield
        finally:
            thread.passes = None if outer is None else outer + thread.passes

    @property
    def is_beside_twin(self) -> bool:
        """In a real call whose twin has shown its ops."""
        return self._thread.is_beside_twin

    @contextlib.contextmanager
    def beside(self, twin: Twin | None) -> Iterator[None]:
        thread = self._thread
        outer, thread.is_beside_twin = thread.is_beside_twin, twin is not None
        try:
            yield
        finally:
            thread.is_beside_twin = outer

    def note_pass(self) -> None:
        self._thread.passes = (self._thread.passes or 0) + 1

    def pair(self, twin: Twin | None, result: object, *, shares_provenance: bool) -> None:
        results = tensors_in(result)
        if twin is None or len(results) != len(twin.outputs):
            return
        provenances = self.recorder.detach_tracker.provenances
        with self.recorder.bookkeeping():
            for index, (real, plain) in enumerate(zip(results, twin.outputs, strict=True)):
                owner, node = ownership.owner_of(real.grad_fn), real.grad_fn
                if shares_provenance and not real.requires_grad:
                    provenances.mark([real], provenances.of(plain))
                if node is None or owner is None or owner.call.callee is not twin.callee:
                    continue
                if shares_provenance:
                    provenances.assign(real, provenances.of(plain))
                if plain.requires_grad:
                    twin.call = owner.call
                    node.register_prehook(
                        functools.partial(self._receive, twin, index, real.output_nr)
                    )

    def _receive(
        self, twin: Twin, index: int, position: int, incoming: Sequence[Tensor | None]
    ) -> None:
        gradient = incoming[position]
        if gradient is None or not twin.outputs or self.recorder.is_paused:
            return
        with self.recorder.bookkeeping():
            if internals.is_ordinary(gradient):
                twin.incoming[index] = _first_sample(gradient.detach(), twin.outputs[index]).clone()
                self._due[twin] = None

    def take_due(self) -> list[Twin]:
        """Removes and returns the twins whose real calls a backward pass has reached."""
        due, self._due = list(self._due), {}
        return due

    def note_result(self, twin: Twin, result: object) -> None:
        """Gradients that no backward will pass through are themselves a step."""
        is_final = not any(each.requires_grad for each in tensors_in(result))
        if twin.has_differentiated and is_final and not self.is_in_twin:
            self._count_step()


def _first_sample(batch: Tensor, like: Tensor) -> Tensor:
    """The twin of a `vmap` is one sample."""
    samples = (batch.select(dim, 0) for dim in range(batch.dim()) if batch.dim() > like.dim())
    return next((each for each in samples if each.shape == like.shape), batch).to(like.dtype)
