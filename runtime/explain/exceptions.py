"""Traces an autograd error to its cause."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import torch
from torch.autograd.graph import Node
from torch.utils.checkpoint import CheckpointError

from gradlint.runtime.codes import backward_raises, function_misuse, saved_tensor_overwritten
from gradlint.runtime.evidence import Fault
from gradlint.runtime.explain.stale import recomputation_fault
from gradlint.runtime.record.backward_observer import Execution
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.record.memory import StorageWrite
from gradlint.runtime.sites import Line, lines_of, summarise


def anomalous_node(error: Exception, executions: Sequence[Execution]) -> Node | None:
    """The node whose NaN made `set_detect_anomaly(True)` raise this error, if it did."""
    nodes = (execution.node for execution in reversed(executions))
    return next((node for node in nodes if f"'{node.name()}' returned nan" in str(error)), None)


def explain_backward_error(call: Call, error: Exception, backward: Line | None) -> Fault | None:
    """None for an error that says nothing about the gradient."""
    text, name = str(error), call.callee.name
    evidence: dict[str, object] = {"exception": summarise(error)}
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "returned nan values" in text:
        return None
    if "modified by an inplace operation" in text and (write := _culprit_write(call, text)):
        return Fault(
            saved_tensor_overwritten.RULE,
            f"`{write.operation}` changes a tensor that the backward of `{name}` needs, "
            "so backward raises",
            evidence,
            line=write.site.line,
            culprit=write.inside,
            related=((call.site.line, "saved for backward here"),),
        )
    if isinstance(error, CheckpointError) and call.site.checkpoint is not None:
        return recomputation_fault(call, "it saves other tensors, so backward raises", evidence)
    if "backward through the graph a second time" in text:
        return Fault(
            backward_raises.RULE,
            f"backward reaches this `{name}` again after an earlier backward freed its graph",
            evidence,
            help="detach state that is carried from one step to the next, compute the value anew "
            "in each step, or sum the losses and call `backward` once",
            related=((backward, "this backward raises"),),
        )
    if not call.callee.is_custom:
        lacks_derivative = "derivative for" in text and "not implemented" in text
        problem = "has no derivative" if lacks_derivative else "cannot be differentiated here"
        return Fault(
            backward_raises.RULE,
            f"`{name}` {problem} in torch {torch.__version__}: {summarise(error)}",
            evidence,
            help="use an op that has one, or detach the input if it needs no gradient"
            if lacks_derivative
            else "change the arguments that the error names, or use another op",
        )
    lines = lines_of(error)
    is_missing = "must implement either" in text or "no autograd formula" in text
    return Fault(
        backward_raises.RULE,
        f"`{name}` has no backward" if is_missing else f"backward raises {summarise(error)}",
        evidence,
        help="implement `backward`, or detach the inputs if no gradient should pass through"
        if is_missing or isinstance(error, NotImplementedError)
        else None,
        line=lines[0] if lines else None,
    )


def _culprit_write(call: Call, message: str) -> StorageWrite | None:
    """The write that the version error is about. The message gives the tensor's shape."""
    quoted = re.search(r"Tensor \[([\d, ]*)\]", message)
    sizes = sorted(map(int, re.findall(r"\d+", quoted[1]))) if quoted else None
    snapshots = [*call.outputs, *(item.snapshot for item in call.inputs)]
    snapshots.sort(key=lambda snapshot: sorted(snapshot.like.shape) != sizes)
    writes = [write for snapshot in snapshots for write in snapshot.later_writes()]
    # An in-place op does not spoil what it saves for itself.
    own = call.site if any(item.written for item in call.inputs) else None
    return next((write for write in writes if write.certain and write.site != own), None)


def explain_view_error(
    views: Mapping[str, Call], error: Exception, line: Line | None
) -> tuple[Call, Fault] | None:
    """An in-place change that autograd forbids, because a Function returned its input or a view.

    `views` holds the latest call of each Function that returned one.
    """
    named = re.search(r"Output \d+ of (\w+?)(Backward)? is a view", str(error))
    if named is None or named[1] not in views:
        return None
    return views[named[1]], Fault(
        function_misuse.RULE,
        "forward returns its input or a view, so a later in-place change raises",
        {"exception": summarise(error), "phase": "forward"},
        help="return a clone, or make the later change out of place",
        related=((line, "autograd raises here"),),
    )


def explain_apply_error(call: Call, error: Exception) -> Fault | None:
    """An error that autograd raised about a Function, rather than one of its forward's own."""
    is_out_of_memory = isinstance(error, (MemoryError, torch.OutOfMemoryError))
    is_users = call.callee.kind is Kind.FUNCTION and not call.callee.is_from_torch
    if not is_users or lines_of(error) or is_out_of_memory:
        return None
    message = f"autograd rejects this call: {summarise(error)}"
    return Fault(function_misuse.RULE, message, {"exception": summarise(error), "phase": "forward"})
