"""Writes a failing call as a pytest file, with its tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradlint.core.findings import Finding, relative_path
from gradlint.runtime.codes import incorrect_second_derivative, stale_state
from gradlint.runtime.evidence import Fault
from gradlint.runtime.internals.trees import replace_leaves
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.source.definitions import definition_of
from gradlint.undo.recorder import unrecorded

FORMAT_VERSION = 1
_PLAIN = (Tensor, int, float, complex, str, type(None), torch.dtype, torch.device)
_TEST = '''\
"""Fails while gradlint's finding stands, and passes once it is fixed."""

from pathlib import Path

from gradlint.runtime.repro import Reproducer, load

# {code}: {message}


def test_{name}():
    function = load({target})
    call = Reproducer(Path(__file__).with_suffix(".pt"))
    call.{scenario}(function).raise_for_findings()
'''


def with_reproducer(
    finding: Finding, fault: Fault, call: Call, flow: ObservedGradients | None, folder: str
) -> Finding:
    """The finding, with the file's path, or the reason why there is none, in its evidence."""
    if not fault.fails:
        return finding
    try:
        with unrecorded():
            outcome = _write(finding, fault, call, flow, Path(folder))
    except (ValuesLost, OSError) as error:
        outcome = f"not written: {error}"
    return dataclasses.replace(finding, evidence={**finding.evidence, "repro": outcome})


def is_about(fault: Fault, call: Call) -> bool:
    """Whether the fault lies in this one call, and the call can be run alone."""
    is_elsewhere = fault.rule.blames_line or fault.culprit or not call.inputs
    is_whole = call.callee.kind not in (Kind.REGION, Kind.CHECKPOINT)
    return is_whole and not (is_elsewhere or call.skip_reason)


def _write(
    finding: Finding, fault: Fault, call: Call, flow: ObservedGradients | None, folder: Path
) -> str:
    if not is_about(fault, call):
        raise ValuesLost("the fault is not in one call that can be run alone")
    if not is_plain(replace_leaves((call.args, call.kwargs), Slot, lambda slot: 0)):
        raise ValuesLost("an argument is neither a tensor nor a plain value")
    definition = definition_of(call.callee.definition) if call.callee.is_custom else None
    if definition is not None and definition.path.lower().endswith(".ipynb"):
        raise ValuesLost("the Function is defined in a notebook")
    name = re.sub(r"\W+", "_", f"{call.callee.name}_{finding.code}_line_{finding.line}").strip("_")
    rank = f"_rank_{os.environ['RANK']}" if "RANK" in os.environ else ""
    test = folder / f"test_{name.lower()}{rank}.py"
    folder.mkdir(parents=True, exist_ok=True)
    with _in_one_step(test.with_suffix(".pt")) as draft:
        torch.save(_contents(call, flow), draft)
    source = _TEST.format(
        code=finding.code,
        message=ascii(finding.message)[1:-1],
        name=name.lower(),
        target=_target(call, folder),
        scenario=_scenario(fault, call),
    )
    with _in_one_step(test) as draft:
        draft.write_text(source, encoding="utf-8")
    return str(test)


@contextlib.contextmanager
def _in_one_step(path: Path) -> Iterator[Path]:
    """Several of a test run's workers may find the same fault at once."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_plain(value: object) -> bool:
    if type(value) in (tuple, list, torch.Size):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    if type(value) is dict:
        return is_plain(list(value.items()))
    return type(value) in _PLAIN or type(value) is bool


def _contents(call: Call, flow: ObservedGradients | None) -> dict[str, Any]:
    tensors = {
        index: item.snapshot.value().detach().requires_grad_(item.requires_grad)
        for index, item in enumerate(call.inputs)
        if item.is_argument
    }

    def argument(slot: Slot) -> Tensor:
        tensor = tensors[slot.index]
        if slot.window is None:
            return tensor
        shape, strides, offset = slot.window
        view = tensor.detach().as_strided(shape, strides, tensor.storage_offset() + offset)
        return view.requires_grad_(tensor.requires_grad)

    args, kwargs = replace_leaves((call.args, call.kwargs), Slot, argument)
    incoming = flow.incoming if flow else {}
    return {
        "version": FORMAT_VERSION,
        "args": args,
        "kwargs": kwargs,
        "incoming": {call.output_positions[n]: each.value() for n, each in incoming.items()},
        "autocast": {kind: dtype for kind, dtype in call.autocast.dtypes.items() if dtype},
    }


def _scenario(fault: Fault, call: Call) -> str:
    if fault.rule is incorrect_second_derivative.RULE:
        return "trace_with_create_graph"
    if fault.rule is stale_state.RULE:
        return "trace_with_changed_inputs" if "kept_as" in fault.evidence else "trace_two_calls"
    return "trace_with_changed_outputs" if "is a view" in str(fault.evidence) else "trace"


def _target(call: Call, folder: Path) -> str:
    """The arguments of `load`."""
    callee = call.callee
    definition = definition_of(callee.definition) if callee.is_custom else None
    if definition is None:
        return repr(callee.name)
    name = callee.name if callee.kind is Kind.OPERATOR else definition.outline.name
    module = sys.modules.get(callee.definition.__module__)
    if not definition.is_editable or getattr(module, "__package__", None):
        return f"{name!r}, module={callee.definition.__module__!r}"
    return f"{name!r}, path=Path(__file__).parent / {relative_path(definition.path, folder)!r}"
