"""Checks the rules of Functions that run under `torch.func` or forward AD, as they are called.

No backward need ever reach such a call, so it is made once more, on one plain sample.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.internals.dtypes import is_inexact
from gradlint.runtime.internals.trees import options_in, replace_leaves, tensors_in
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.record.recorder import Recorder
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.record.transform_rules import Use, has_vmap_rule, jvp_rule
from gradlint.runtime.replay.dry_run import dry_run
from gradlint.runtime.replay.isolation import neutral_settings
from gradlint.runtime.replay.replay import ReplayError
from gradlint.runtime.tracer.scheduler import CallScheduler

_CALLS_PER_FUNCTION = 4


class TransformedCalls:
    def __init__(self, recorder: Recorder, scheduler: CallScheduler) -> None:
        self._recorder, self._scheduler = recorder, scheduler
        self._seen: dict[object, set[object]] = collections.defaultdict(set)

    def check(self, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        is_transformed = internals.transforms_active() or internals.is_in_dual_level()
        if not is_transformed or callee.is_from_torch or internals.in_backward():
            return
        if jvp_rule(callee) is None and not has_vmap_rule(callee):
            return
        tensors = list({id(each): each for each in tensors_in((args, kwargs))}.values())
        try:
            with self._recorder.paused():
                use = _use_of(tensors)
                if self._is_new(callee, tensors, use, (args, kwargs)):
                    with internals.without_transforms(), neutral_settings():
                        self._check(callee, tensors, use, (tuple(args), dict(kwargs)))
        except Exception as error:
            self._scheduler.internal_error(error)

    def _is_new(self, callee: Callee, tensors: Sequence[Tensor], use: Use, given: Any) -> bool:
        seen = self._seen[callee.name, getattr(callee.definition, "__module__", None)]
        options = tuple(each for each in options_in(given) if not isinstance(each, float))
        shapes = tuple(each.shape for each in tensors)
        key = (shapes, options, use.with_tangent, tuple(use.in_dims.items()))
        if key in seen or len(seen) >= _CALLS_PER_FUNCTION or not (use.with_tangent or use.in_dims):
            return False
        seen.add(key)
        return True

    def _check(self, callee: Callee, tensors: Sequence[Tensor], use: Use, given: Any) -> None:
        if not self._scheduler.may_replay(callee, site := self._recorder.sites.current()):
            return
        moving = use.with_tangent | use.with_gradient | use.in_dims.keys()
        samples = {id(t): _sample_of(t, index in moving) for index, t in enumerate(tensors)}
        args, kwargs = replace_leaves(given, Tensor, lambda tensor: samples[id(tensor)])
        call: Call | None = None
        # What the program's own call raises is the program's to show.
        with contextlib.suppress(ReplayError, ReplayRefused):
            call = dry_run(callee, site, args, kwargs)
        if call is not None:
            self._scheduler.review_rules(call, use)


def _use_of(tensors: Sequence[Tensor]) -> Use:
    layers = dict(enumerate(map(internals.layers_of, tensors)))
    batches = {index: internals.innermost_batch(each) for index, each in enumerate(tensors)}
    level = max((batch[0] for batch in batches.values() if batch), default=None)
    return Use(
        frozenset(i for i, each in enumerate(tensors) if internals.has_tangent(each)),
        frozenset(i for i, each in layers.items() if any(layer.requires_grad for layer in each)),
        {index: batch[1] for index, batch in batches.items() if batch and batch[0] == level},
    )


def _sample_of(tensor: Tensor, is_moving: bool) -> Tensor:
    sample = internals.unwrapped(tensor).detach().clone()
    if not (is_moving and is_inexact(sample)):
        return sample
    # A result of the graph, unlike a leaf, may be written to.
    with torch.enable_grad():
        return sample.requires_grad_().clone()
