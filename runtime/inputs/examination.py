"""Finds inputs for one Function, and checks it on them."""

from __future__ import annotations

import contextlib
import inspect

import torch

from gradlint.launch.monitor import Monitor
from gradlint.launch.options import TraceOptions
from gradlint.results.examination import Examination
from gradlint.results.process import Results
from gradlint.runtime.inputs.subject import Subject
from gradlint.runtime.session.tracer import Tracer
from gradlint.runtime.trees import tensors_in


def examine(
    subject: Subject,
    options: TraceOptions,
    *,
    seed: int,
    device: str,
    seconds: float,
    monitor: Monitor,
) -> Examination:
    torch.manual_seed(seed)
    function = getattr(subject.target, "apply", subject.target)
    forward = getattr(subject.target, "forward", lambda ctx, x: None)
    for count in range(1, len(inspect.signature(forward).parameters) + 1):
        args = [torch.randn(4, 4, device=device, requires_grad=True) * 1 for _ in range(count)]
        results = Results()
        tracer = Tracer(options, results, monitor)
        tracer.start()
        with contextlib.suppress(Exception):
            outputs = [each for each in tensors_in(function(*args)) if each.requires_grad]
            torch.autograd.backward(outputs, [torch.randn_like(each) for each in outputs])
        tracer.stop()
        if results.functions:
            return Examination(results, origin="invented")
    return Examination(reason="forward accepted none of the inputs that were tried")
