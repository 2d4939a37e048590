"""Finds the smallest and plainest arguments on which a call's fault still shows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from gradlint.runtime.codes import function_misuse, non_finite_gradient, output_kept_alive
from gradlint.runtime.evidence import Fault
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.arguments import Arguments
from gradlint.runtime.replay.layout import laid_out
from gradlint.runtime.replay.replay import UNRUNNABLE
from gradlint.runtime.reporting.witness import Example, seeded_like
from gradlint.runtime.search.vary.budget import Budget
from gradlint.runtime.search.vary.native import runs_native_code
from gradlint.runtime.search.vary.shrinking import shrunk
from gradlint.runtime.search.vary.sizes import groups_of
from gradlint.runtime.search.vary.trials import Judge, Trials

_SECONDS = 2.0
_FEW = 48
"""A tensor with more elements is drawn from a seed, if the fault allows."""
_OF_ANY_CALL = (function_misuse.RULE, output_kept_alive.RULE)
"""Faults that no replay shows, and that do not depend on the values."""


def example_of(
    fault: Fault, call: Call, judge: Judge, on_run: Callable[[], float], *, may_crash: bool = False
) -> Example | None:
    """None if the fault does not show in this call alone."""
    with contextlib.suppress(*UNRUNNABLE):
        trials = Trials(call, judge, budget := Budget(_SECONDS, on_run))
        if fault.rule in _OF_ANY_CALL:
            large = _large(trials.real)
            return Example(trials.real, frozenset(large))
        if not _shows(trials, fault, trials.real):
            return None
        budget.renew()
        arguments = trials.real
        if fault.variant is None and (may_crash or not runs_native_code(call, on_run)):
            groups = groups_of(call, arguments)
            arguments = shrunk(
                arguments, groups, lambda each, *_: budget.has_time and _shows(trials, fault, each)
            )
        budget.renew()
        return _plainest(trials, fault, arguments)
    return None


def _shows(trials: Trials, fault: Fault, arguments: Arguments) -> bool:
    if (trial := trials.run(arguments)) is None or trial.verdict is None:
        return False
    if fault.rule is non_finite_gradient.RULE:
        return trial.verdict.reason == non_finite_gradient.RULE.name
    if "exception" in fault.evidence and trial.fault and "exception" in trial.fault.evidence:
        return True
    return any(each.fails and each.rule is fault.rule for each in trial.verdict.faults)


def _large(arguments: Arguments) -> dict[int, Tensor]:
    tensors = {index: arguments.tensors[index] for index in sorted(arguments.passed())}
    return {index: t for index, t in tensors.items() if t.is_floating_point() and t.numel() > _FEW}


def _plainest(trials: Trials, fault: Fault, arguments: Arguments) -> Example:
    """Seeded where it is large, and rounded to a few digits where it is small."""
    tensors, large = arguments.tensors, _large(arguments)
    if any(tensor.layout != torch.strided for tensor in tensors.values()):
        return Example(arguments)
    rounded = {
        i: _like(t.double().round(decimals=2), t)
        for i, t in tensors.items()
        if t.is_floating_point()
    }
    seeded = {index: _like(values, large[index]) for index, values in seeded_like(large).items()}
    for changes in [rounded | seeded, *[seeded, rounded] * bool(seeded)]:
        if _shows(trials, fault, plain := arguments.with_tensors(changes)):
            is_seeded = changes is not rounded
            return Example(plain, frozenset(seeded if is_seeded else ()))
    return Example(arguments)


def _like(values: Tensor, like: Tensor) -> Tensor:
    return laid_out(values.to(like.device, like.dtype), like, with_context=True)
