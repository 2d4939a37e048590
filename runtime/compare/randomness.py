"""Recognises the ops that draw random numbers, and switches dropout off."""

from __future__ import annotations

import random
import zlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradlint.core.import_hooks import when_imported
from gradlint.runtime.compare.recording import Draw, Recording
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record.random_state import RandomState

RANDOM_OPS = frozenset(
    """rand randn randint randperm rand_like randn_like randint_like normal normal_ uniform_ random_
    bernoulli bernoulli_ multinomial poisson binomial exponential_ geometric_ cauchy_ log_normal_
    gumbel_softmax rrelu rrelu_ _standard_gamma _sample_dirichlet""".split()
)
_DROPOUTS = """dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_dropout
    feature_alpha_dropout"""
_RATES: dict[str, tuple[int, str, int | None]] = {
    **dict.fromkeys(_DROPOUTS.split(), (1, "p", 2)),
    "scaled_dot_product_attention": (4, "dropout_p", None),
    "multi_head_attention_forward": (10, "dropout_p", 13),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), (5, "dropout", 6)),
}
"""By op: the position and the keyword of its dropout rate, and the position of its `training`."""


def seed_everything() -> None:
    """Before the program starts, so that one without seeds of its own repeats itself."""

    def seed_numpy(module: ModuleType) -> None:
        module.seed(0)

    torch.manual_seed(0)
    random.seed(0)
    when_imported("numpy.random", seed_numpy)


def _rate_slot(name: str, args: Sequence[Any]) -> tuple[int, str, int | None] | None:
    slot = _RATES.get(name)
    if slot and slot[1] == "dropout" and len(args) > 5 and not isinstance(args[5], float):
        return 6, "dropout", 7  # The overload for packed sequences has one more argument in front.
    return slot


def dropout_rate(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> float:
    """Zero unless the call drops something."""
    if (slot := _rate_slot(name, args)) is None:
        return 0.0
    position, keyword, flag = slot
    rate = args[position] if position < len(args) else kwargs.get(keyword, 0.0)
    is_training = args[flag] if flag and flag < len(args) else kwargs.get("training", True)
    return float(rate) if is_training and isinstance(rate, (int, float)) else 0.0


def draw_of(name: str, rate: float, args: Sequence[Any]) -> Draw:
    """Before the call. On some devices the mask also depends on the dtype and the layout."""
    first = tensors_in(args)[:1]
    states = RandomState.capture(tensor.device for tensor in first).devices
    facts: list[object] = [
        name,
        [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in first],
    ]
    facts += [zlib.crc32(bytes(states[device].tolist())) for device in sorted(states, key=str)]
    return Draw(rate, zlib.crc32(repr(facts).encode()))


def masks_differ(reference: Recording, candidate: Recording) -> bool:
    """Whether both use dropout, at the same rates, and only their masks differ.

    Another rate, or no dropout at all, is a real difference, which switching it off would hide. So
    is a checkpoint that draws new masks in backward, which also shifts those of later passes.
    """
    is_shifted = any(each.redraw for run in (reference, candidate) for each in run.first.passes)
    one, other = (
        [
            [draw for each in log.passes[: 1 if is_shifted else None] for draw in each.draws]
            for log in run.logs.values()
        ]
        for run in (reference, candidate)
    )
    rates = [{draw.rate for draws in side for draw in draws} for side in (one, other)]
    return bool(rates[0]) and rates[0] == rates[1] and one != other


def shifted_generators(reference: Recording, candidate: Recording) -> dict[int, bytes]:
    """The reference's states, for the ranks that took another number of draws from its seed."""
    if reference.logs.keys() != candidate.logs.keys():
        return {}
    pairs = ((rank, reference.logs[rank], own) for rank, own in candidate.logs.items())
    return {
        rank: theirs.generator
        for rank, theirs, own in pairs
        if own.generator and own.seed == theirs.seed and own.generator != theirs.generator
    }


class WithoutDropout(TorchFunctionMode):
    """Simple enough for dynamo to trace, so it also acts inside compiled code."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (slot := _rate_slot(getattr(func, "__name__", ""), args)) is not None:
            position, keyword, _ = slot
            if position < len(args):
                args = (*args[:position], 0.0, *args[position + 1 :])
            else:
                kwargs = {**kwargs, keyword: 0.0}
        return func(*args, **kwargs)
