"""Variants that give a value to an optional argument which the real call leaves as None."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradlint.runtime.record.call import Slot
from gradlint.runtime.replay.arguments import Key, name_of
from gradlint.runtime.search.vary import options
from gradlint.runtime.search.vary.trials import Trials, have_same_outputs
from gradlint.runtime.search.vary.variant import OfOption


def series(trials: Trials) -> Iterator[Iterator[OfOption]]:
    for key, value in options.options_of(trials).items():
        if value is None and options.is_optional(trials, key):
            yield _of_first_kind_that_fits(trials, key)


def _of_first_kind_that_fits(trials: Trials, key: Key) -> Iterator[OfOption]:
    """A tensor is the last resort, as code that is meant for a number may accept one too."""
    parameter = options.parameter_of(trials.call, key)
    is_annotated = parameter is not None and parameter.annotation is not inspect.Parameter.empty
    named = re.findall(r"\w+", str(parameter.annotation)) if parameter and is_annotated else None
    for kind, values in _guesses(trials):
        if named is None or kind in named:
            variants = [_given(trials, key, each) for each in values]
            fitting = [each for each in variants if _fits(trials, each)]
            for variant in fitting:
                yield variant
                added = variant.arguments.tensors.get(index := len(trials.call.inputs))
                if added is not None and added.is_floating_point():
                    yield dataclasses.replace(
                        variant, arguments=variant.arguments.with_gradient(index)
                    )
            if fitting:
                return


def _guesses(trials: Trials) -> Iterator[tuple[str, Sequence[object]]]:
    """Values of each kind, with the word by which an annotation names that kind."""
    yield "float", [0.7]
    yield "int", [1, 0, 2]
    first = trials.real.tensors.get(trials.call.differentiable[0])
    if first is not None and first.is_floating_point():
        shapes = dict.fromkeys([first.shape, first.shape[-1:], trials.call.outputs[0].like.shape])
        counts = [torch.arange(each.numel(), device=first.device).view(each) for each in shapes]
        yield "Tensor", [(1 + each.sin() / 2).to(first.dtype) for each in counts]
        yield "Tensor", [each % 3 == 1 for each in counts]


def _given(trials: Trials, key: Key, value: object) -> OfOption:
    if not isinstance(value, Tensor):
        return options.variant_of(trials, key, value, is_guess=True)
    index = len(trials.call.inputs)
    variant = options.variant_of(trials, key, Slot(index), is_guess=True)
    kind = "a mask" if value.dtype is torch.bool else "a tensor"
    return dataclasses.replace(
        variant,
        arguments=variant.arguments.with_tensors({index: value}),
        change=f"{kind} of shape {list(value.shape)} for `{name_of(trials.call, key)}`",
    )


def _fits(trials: Trials, variant: OfOption) -> bool:
    """Whether forward and backward take the value, and it changes the output."""
    trial = trials.run_once(variant.arguments) if trials.budget.has_time else None
    if trial is None or trial.verdict or have_same_outputs(trials.call, trial.call):
        return False
    # A tensor that enlarges the output has merely been broadcast.
    is_tensor = isinstance(variant.arguments.values[variant.key], Slot)
    return not is_tensor or trial.call.outputs[0].like.shape == trials.call.outputs[0].like.shape
