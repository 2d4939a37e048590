"""`--watch`: after the first updates, only whether the gradients are finite, and their sizes."""

from __future__ import annotations

import collections
import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlint.results.growth import CURE, explosion_in
from gradlint.results.process import Results
from gradlint.runtime import internals
from gradlint.runtime.codes import non_finite_step
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.record.engine import intercept_engine
from gradlint.runtime.record.memory import storage_of
from gradlint.runtime.record.recorder import is_capturing
from gradlint.runtime.sites import Line
from gradlint.runtime.training.history import OptimiserState
from gradlint.runtime.training.optimiser_hooks import on_steps
from gradlint.runtime.training.tracker import GradientTracker
from gradlint.runtime.training.wording import LoopFault

_SECONDS_BETWEEN_SAVES = 2.0
_ALL_SAMPLED = 100
_SAMPLE_EVERY = 13
"""Later on. A prime, so that it keeps in step with few loops' rhythms."""
_MOST_UNREAD = 64
_JUMP = 2
"""Times the largest total norm of a little earlier. Beyond it, every step is sampled."""
_AFTER_JUMP = 3


class FinitenessWatch:
    def __init__(
        self,
        results: Results,
        tracker: GradientTracker,
        here: Callable[[], Line | None],
        report: Callable[[LoopFault | None], None],
    ) -> None:
        """`report` is given the first bad step, and now and then None, to save the counts."""
        self._results, self._tracker, self._here, self._report = results, tracker, here, report
        self._last_good = results.steps
        self._saved_at = time.monotonic()
        self._has_closure = self._has_failed = self._is_sampling = False
        self._totals: dict[OptimiserState | None, collections.deque[float]] = (
            collections.defaultdict(lambda: collections.deque(maxlen=2 * _SAMPLE_EVERY))
        )
        """The latest total norms of each optimiser's gradients."""
        self._sampled_until = results.steps + _ALL_SAMPLED

    def install(self, patches: Patches) -> None:
        intercept_engine(patches, self._run_backward)
        on_steps(patches, self._before_step, self._after_step)
        patches.callback(self._tracker.sizes.read)

    def _run_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if internals.in_backward() or internals.transforms_active():
            return run(*args, **kwargs)
        sizes, step = self._tracker.sizes, self._results.steps + 1
        is_due = step <= self._sampled_until or step % _SAMPLE_EVERY == 0
        self._is_sampling = is_due and not (internals.is_being_traced() or is_capturing())
        if self._is_sampling:
            sizes.before_pass()
        result = run(*args, **kwargs)
        if self._is_sampling:
            sizes.after_pass(step)
        self._results.steps += 1
        self._results.watched += 1
        if not self._results.optimisers:
            self._check(None)
        is_save_due = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        # No check reads them after the first bad step, or while a loss scaler skips the updates.
        if not is_capturing() and (
            is_save_due or self._has_failed or len(sizes.unread) > _MOST_UNREAD
        ):
            sizes.read()
        if is_save_due:
            self._report(None)
            self._saved_at = time.monotonic()
        return result

    def _before_step(self, optimiser: Optimizer, has_closure: bool) -> None:
        state, self._has_closure = self._tracker.state_of(optimiser), has_closure
        if self._is_sampling:
            self._tracker.sizes.before_step(state)
        # A loss scaler lets a fused optimiser skip an overflowed step by itself.
        if not has_closure and not getattr(optimiser, "found_inf", None):
            self._check(state)

    def _after_step(self, optimiser: Optimizer) -> None:
        state = self._tracker.state_of(optimiser)
        if self._has_closure:
            self._check(state)
        state.steps += 1
        self._results.updates = max(self._results.updates, state.steps)
        self._tracker.sizes.after_step(state)

    def _check(self, state: OptimiserState | None) -> None:
        """Checks an optimiser's gradients, or with None all that are known."""
        leaves = state.tensors if state else self._tracker.history.leaves()
        gradients = [gradient for leaf in leaves if (gradient := leaf.grad) is not None]
        if self._has_failed or not gradients:
            return
        sizes = self._tracker.sizes
        kinds = {(type(each), each.device, each.layout) for each in gradients}
        is_uniform = kinds == {(Tensor, gradients[0].device, torch.strided)}
        totals = sizes.read([internals.sum_of_norms(gradients)] if is_uniform else [])
        # A norm can overflow where no element does, so it is only a filter.
        if not (totals and math.isfinite(totals[0][0])):
            bad = [leaf for leaf in leaves if leaf.grad is not None and not _is_finite(leaf.grad)]
            if bad:
                self._has_failed = True
                self._sample_now(leaves if sizes.scaler is None else bad)
                sizes.read()
                self._report(self._fault(bad))
                return
        if totals:
            self._follow_growth(self._totals[state], totals[0][0], leaves)
        if not internals.in_backward():
            self._last_good = self._results.steps

    def _follow_growth(
        self, totals: collections.deque[float], total: float, leaves: list[Tensor]
    ) -> None:
        """An explosion can be over in three steps, and so fall between two regular samples."""
        earlier = max(itertools.islice(totals, _SAMPLE_EVERY), default=math.inf)
        totals.append(total)
        if total > _JUMP * earlier:
            self._sampled_until = max(self._sampled_until, self._results.steps + _AFTER_JUMP)
            # By now a loss scaler may or may not have taken its factor out.
            if self._tracker.sizes.scaler is None:
                self._sample_now(leaves)

    def _sample_now(self, leaves: list[Tensor]) -> None:
        if not self._is_sampling:
            self._tracker.sizes.measure(self._results.steps + internals.in_backward(), leaves)

    def _fault(self, bad: list[Tensor]) -> LoopFault:
        last = self._results.steps + internals.in_backward()
        first = min(self._last_good + 1, last)
        flags = f"--start-step {first} --steps {last - first + 1}"
        tracing = f"with the same seed, `gradlint trace {flags}` finds the op where it is born"
        if (explosion := explosion_in(self._results.graph.sizes)) and explosion.first_bad:
            growth = explosion.first
            began = f"the gradients began to grow {growth.began.when()}, first in `{growth.layer}`"
            advice = f"{began}: {CURE}; {tracing}"
        else:
            advice = f"{tracing}; if the loss had been rising, {CURE}"
        return LoopFault(
            non_finite_step.RULE,
            f"the gradient of {{names}} holds NaN or Inf after backward pass {last}",
            self._here(),
            last,
            bad,
            evidence={"flags": flags, "optimiser_step": self._results.updates + 1},
            help=advice,
        )


def _is_finite(gradient: Tensor) -> bool:
    if gradient.layout == torch.sparse_coo:
        gradient = gradient.coalesce().values()
    gradient = getattr(gradient, "to_local", lambda: gradient)()
    return storage_of(gradient) is None or bool(gradient.isfinite().all())
