"""Are a call's outputs and gradients those of a plain implementation, within its rounding?"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.runtime.codes import reference_mismatch
from gradlint.runtime.evidence import REFERENCE, Evidence, Fault, Verdict, failed, held, undecided
from gradlint.runtime.explain.wording import percent
from gradlint.runtime.internals.dtypes import is_inexact, is_narrow
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import magnitude
from gradlint.runtime.numerics.slices import Excess, without_gathered_rounding, worst_slice
from gradlint.runtime.numerics.vectors import in_float64, random_vector, real_size, shaped_like
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.replay import Replay, ReplayError, Run
from gradlint.runtime.replay.rounding import rounding_dtype

_NUDGES = ((50, 1), (50, -1), (51, 1), (51, -1))
"""Seeds and signs. One of each pair carries an input over a kink that rounding could cross."""
_TOO_COARSE = (
    "the reference itself is off by too much in this dtype to hold {} against it; "
    "try better conditioned inputs, or a wider dtype"
)


class ReferenceRaised(Exception):
    """The message is that of the reference's own error."""


@dataclass(frozen=True)
class _Result:
    outputs: list[Tensor]
    gradients: dict[int, Tensor]


@dataclass(frozen=True)
class Reference:
    callee: Callee
    on_run: Callable[[], float]
    rtol: float | None = None

    def judge(self, call: Call) -> Verdict:
        """Raises `ReferenceRaised` if the reference does not take the call's arguments."""
        plain = dataclasses.replace(call, callee=self.callee, outputs=[], output_positions=[])
        with leaving_no_trace(call):
            return Verdict.of(*self._evidence(call, plain), check=REFERENCE)

    def _evidence(self, call: Call, plain: Call) -> Iterator[Evidence]:
        run, wide = Replay(call, None, self.on_run).run(), Replay(plain, torch.float64, self.on_run)
        try:
            wide_run = wide.run()
            if problem := _structural_difference(run.results, wide_run.results):
                yield failed(Fault(reference_mismatch.RULE, problem, {"phase": "forward"}))
                return
            incoming = _incoming(run.results, wide_run.results)
            truth = _result(wide_run, incoming)
        except ReplayError as error:
            raise ReferenceRaised(error.summary) from error.__cause__
        found, rounded = _result(run, incoming), []
        with contextlib.suppress(ReplayError):
            rounded.append(_result(Replay(plain, None, self.on_run).run(), incoming))
        evidence = list(self._compared(call, run, found, truth, rounded))
        if any(each.fails for each in evidence):
            rounded += _nudged(call, wide, incoming)
            evidence = list(self._compared(call, run, found, truth, rounded))
        yield from evidence

    def _compared(
        self, call: Call, run: Run, found: _Result, truth: _Result, rounded: Sequence[_Result]
    ) -> Iterator[Evidence]:
        unit = max(_unit_of(call), (self.rtol or 0.0) / tolerances.REFERENCE_MARGIN)
        is_half = is_narrow(call.coarsest_dtype)
        for n, (output, true) in enumerate(zip(found.outputs, truth.outputs, strict=True)):
            name = f"output {n}" if len(truth.outputs) > 1 else "the output"
            # Which of two equal values an index points to is open, and half precision has many.
            is_index = not is_inexact(run.results[n])
            if true.numel() and not (is_index and is_half):
                excess = worst_slice(output, true, [each.outputs[n] for each in rounded], unit)
                yield _interpreted(call, excess, name, None)
        largest = max((_rms(each) for each in truth.gradients.values()), default=0.0)
        for index, true in truth.gradients.items():
            if true.numel():
                # A gradient that cancels altogether keeps the rounding of its terms.
                is_dust = _rms(true) <= max(tolerances.DUST * largest, tolerances.FLOAT64_DUST)
                least = max(largest, 1.0) if is_dust else 0.0
                others = [each.gradients[index] for each in rounded]
                gradient = without_gathered_rounding(found.gradients[index], true, unit)
                excess = worst_slice(gradient, true, others, unit, least)
                name = f"the gradient of `{call.input_name(index)}`"
                yield _interpreted(call, excess, name, index)


def _nudged(call: Call, wide: Replay, incoming: Sequence[Tensor | None]) -> Iterator[_Result]:
    """The reference on inputs that are off by one rounding.

    That stands for the steps which it takes at once or in a wider dtype, and a kernel need not.
    """
    rounding = torch.finfo(call.coarsest_dtype).eps / 2
    for seed, sign in _NUDGES:
        moved = {
            index: point * (1 + sign * rounding * _noise(point.real, seed + 2 * index))
            for index, point in wide.points.items()
        }
        with contextlib.suppress(ReplayError):
            yield _result(wide.run(moved), incoming)


def _noise(like: Tensor, seed: int) -> Tensor:
    return shaped_like(random_vector(real_size(like), like.device, seed), like)


def _rms(tensor: Tensor) -> float:
    return magnitude(tensor) / math.sqrt(tensor.numel() or 1)


def _unit_of(call: Call) -> float:
    dtype = rounding_dtype(call)
    return tolerances.LEAST_REFERENCE_ERROR.get(dtype, torch.finfo(dtype).eps / 2)


def _structural_difference(found: Sequence[Tensor], true: Sequence[Tensor]) -> str | None:
    """A kernel may return more than its reference, such as statistics for its backward."""
    if len(found) < len(true) or not true:
        return f"the call returns {len(found)} tensors, and the reference {len(true)}"
    for n, (first, second) in enumerate(zip(found, true, strict=False)):
        if first.shape != second.shape:
            shapes = f"{list(first.shape)}, and the reference's {list(second.shape)}"
            return f"{f'output {n}' if len(true) > 1 else 'the output'} has the shape {shapes}"
    return None


def _incoming(found: Sequence[Tensor], true: Sequence[Tensor]) -> list[Tensor | None]:
    """In the call's own dtype, so that both sides are given the very same numbers."""
    return [
        _noise(output, seed=60 + n) if output.requires_grad else None
        for n, output in enumerate(found[: len(true)])
    ]


def _result(run: Run, incoming: Sequence[Tensor | None]) -> _Result:
    run.outputs = run.results[: len(incoming)]
    outputs = [in_float64(output).clone() for output in run.outputs]
    pairs = zip(incoming, run.outputs, strict=True)
    gradients = run.vjp([None if v is None else v.to(o.dtype, copy=True) for v, o in pairs])
    zeros = {index: torch.zeros_like(in_float64(leaf)) for index, leaf in run.leaves.items()}
    return _Result(
        outputs, zeros | {i: in_float64(g) for i, g in gradients.items() if g is not None}
    )


def _interpreted(call: Call, excess: Excess, name: str, index: int | None) -> Evidence:
    if excess.ratio <= 1:
        is_telling = excess.allowed <= tolerances.COARSEST_REFERENCE
        return held(index, excess.allowed) if is_telling else undecided(_TOO_COARSE.format(name))
    dtype = str(call.coarsest_dtype).removeprefix("torch.")
    where = f" at {excess.where}" if excess.where else ""
    amount = f" by {percent(excess.error)}, where {dtype} explains {percent(excess.allowed)}"
    is_finite = math.isfinite(excess.error)
    message = f"{name} differs from the reference's{where}"
    message += amount if is_finite else ": only one of the two is finite"
    evidence = {
        "phase": "forward" if index is None else "backward",
        "input": None if index is None else call.input_name(index),
        "where": excess.where,
        "relative_gap": excess.error if is_finite else None,
        "allowed": excess.allowed,
    }
    return failed(Fault(reference_mismatch.RULE, message, evidence, input_index=index))
