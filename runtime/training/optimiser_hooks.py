"""Hooks the optimisers and the clipping, so that the loop can be followed."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.record.recorder import Recorder, is_capturing
from gradlint.runtime.record.stack import user_lines
from gradlint.runtime.sites import hide_own_frames
from gradlint.runtime.training.history import OptimiserState
from gradlint.runtime.training.tracker import GradientTracker


def on_steps(
    patches: Patches, before: Callable[[Optimizer, bool], None], after: Callable[[Optimizer], None]
) -> None:
    """`before` is also told whether the step has a closure. A subclass's step counts once."""
    # By the frame that runs the hooks, since a step that raises never reaches its second one.
    outermost: dict[int, int] = {}

    def begin(optimiser: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or is_capturing():
            return
        caller, known = sys._getframe(1), outermost.get(id(optimiser))
        above = traceback.walk_stack(caller.f_back) if known else ()
        if not any(id(frame) == known and frame.f_code is caller.f_code for frame, _ in above):
            outermost[id(optimiser)] = id(caller)
            before(optimiser, any(map(callable, (*args[1:], *kwargs.values()))))

    def end(optimiser: Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and outermost.get(id(optimiser)) == id(
            sys._getframe(1)
        ):
            del outermost[id(optimiser)]
            after(optimiser)

    patches.callback(register_optimizer_step_pre_hook(begin).remove)
    patches.callback(register_optimizer_step_post_hook(end).remove)


def intercept_construction(
    patches: Patches,
    recorder: Recorder,
    tracker: GradientTracker,
    on_built: Callable[[OptimiserState], None],
) -> None:
    build = Optimizer.__init__

    @functools.wraps(build)
    def build_and_note(optimiser: Optimizer, *args: Any, **kwargs: Any) -> None:
        build(optimiser, *args, **kwargs)
        if not recorder.thread.is_paused and recorder.thread.scope is None:
            with recorder.bookkeeping():
                state = tracker.state_of(optimiser)
                state.built_at, state.built_by = recorder.sites.current().line, user_lines()
                state.newer_than = recorder.detach_tracker.provenances.parameters_made
                on_built(state)

    patches.set(Optimizer, "__init__", build_and_note)


def intercept_clipping(patches: Patches, recorder: Recorder, tracker: GradientTracker) -> None:
    def noting(clip: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(clip)

        @functools.wraps(clip)
        def clip_and_note(*args: Any, **kwargs: Any) -> Any:
            is_idle = torch.compiler.is_compiling() or recorder.is_paused or recorder.custom_only
            if is_idle or is_capturing():
                return clip(*args, **kwargs)
            given, bound, *rest = signature.bind(*args, **kwargs).arguments.items()
            is_iterator = isinstance(given[1], Iterator)
            tensors = [given[1]] if isinstance(given[1], Tensor) else list(given[1])
            noted = None
            with recorder.bookkeeping():
                line = recorder.sites.current().line
                noted = tracker.before_clipping(
                    tensors, float(bound[1]), line, is_iterator=is_iterator
                )
            was_inside, tracker.thread.is_inside_torch = tracker.thread.is_inside_torch, True
            try:
                return clip(
                    (each for each in tensors) if is_iterator else tensors, bound[1], **dict(rest)
                )
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                tracker.thread.is_inside_torch = was_inside
                with recorder.bookkeeping():
                    if noted is not None:
                        tracker.after_clipping(noted)

        return clip_and_note

    for name in ("clip_grad_norm_", "clip_grad_value_"):
        wrapper = noting(getattr(torch.nn.utils, name))
        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            patches.set(owner, name, wrapper)
