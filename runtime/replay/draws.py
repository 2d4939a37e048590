"""Makes random operators draw from a replay's own generators, and not the process's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record.skip_reasons import ReplayRefused

_LIKE = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}
_RATES = ("p", "dropout", "dropout_p")
_NO_GENERATOR = (
    "it draws from a generator that another thread or a cuDNN RNN uses too, and takes no other; "
    "trace a run without that thread, or with dropout off"
)


def run_with(
    generators: Mapping[torch.device, torch.Generator],
    operator: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return operator(*args, **kwargs)
    tensors = tensors_in(args)
    device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
    generator = next(
        (
            g
            for d, g in generators.items()
            if d.type == device.type and device.index in (d.index, None)
        ),
        None,
    )
    names = _names(operator)
    given = dict(zip(names, args, strict=False)) | kwargs
    if generator is None or given.get("generator") is not None:
        return operator(*args, **kwargs)
    if (fill := _LIKE.get(operator.overloadpacket.__name__)) is not None:
        like = torch.empty_like(args[0], **{k: v for k, v in kwargs.items() if k != "generator"})
        return getattr(like, fill)(*args[1:], generator=generator)
    packet = operator.overloadpacket
    for overload in (operator, *(getattr(packet, name) for name in packet.overloads())):
        if set(_names(overload)) == {*names, "generator"}:
            before = args[: _names(overload).index("generator")]
            return overload(*before, **{**kwargs, "generator": generator})
    # Attention and recurrent kernels count as random, though without dropout they draw nothing.
    has_rate = any(name in names for name in _RATES)
    draws = any(given.get(name) for name in _RATES) and given.get("train") is not False
    if draws or not (has_rate or "rnn" in packet.__name__):
        raise ReplayRefused(_NO_GENERATOR)
    return operator(*args, **kwargs)


def _names(operator: Any) -> list[str]:
    return [argument.name for argument in internals.schema_of(operator).arguments]
