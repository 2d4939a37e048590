"""Is the gradient still right when the incoming one is not contiguous?"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from gradlint.runtime.codes import latent_fault
from gradlint.runtime.evidence import Evidence, failed, held, not_asked
from gradlint.runtime.verify.checks.context import Check, CheckContext


def _run(context: CheckContext) -> Iterator[Evidence]:
    probe = context.probe
    if any(cotangent.layout != torch.strided for cotangent in probe.cotangents):
        yield not_asked("its output is sparse")
        return
    for rearrange, when in (
        (_with_gaps, "the incoming gradient is a strided view, as after `cat` or a transpose"),
        (_expanded, "the incoming gradient is expanded, as after `sum()`"),
    ):
        cotangents = [rearrange(cotangent) for cotangent in probe.cotangents]
        expected = probe.vjp([v.clone(memory_format=torch.contiguous_format) for v in cotangents])
        backward = functools.partial(probe.vjp, cotangents)
        if fault := probe.attempt(latent_fault.RULE, when, backward, expected):
            yield failed(fault)
            return
    yield held()


def _with_gaps(cotangent: Tensor) -> Tensor:
    """The same values, transposed in memory and with other numbers between them."""
    order = list(reversed(range(cotangent.dim())))
    flipped = cotangent.permute(order)
    return torch.stack([flipped, -3 * flipped], -1).select(-1, 0).permute(order)


def _expanded(cotangent: Tensor) -> Tensor:
    """One value for all. Its memory is full size, so that a kernel that misreads it survives."""
    memory = cotangent.clone(memory_format=torch.contiguous_format)
    return memory.as_strided(cotangent.shape, [0] * cotangent.dim())


CHECK = Check(
    "layouts",
    _run,
    lambda context: context.is_first_third_party_call,
    finds_latent_faults=True,
    order=100,
)
