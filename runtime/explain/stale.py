"""Finds why the real step got another gradient than a clean replay of the same call."""

from __future__ import annotations

from gradlint.core.findings import Severity
from gradlint.runtime.codes import (
    checkpoint_mismatch,
    input_overwritten,
    saved_tensor_overwritten,
    stale_state,
)
from gradlint.runtime.evidence import Fault
from gradlint.runtime.explain.wording import off_by
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.memory import DATA_ASSIGNMENT, Snapshot, StorageWrite


def cause_of(call: Call, index: int, relative_gap: float, *, is_surrogate: bool) -> Fault | None:
    """None when nothing explains the gap, and it could be harmless."""
    name, gap = call.input_name(index), off_by(relative_gap)
    evidence = {"input": name, "relative_gap": relative_gap}
    symptom = f"the gradient of `{name}` was {gap}"
    for kept, attribute in call.kept_on_ctx.items():
        if write := _overwrite(call.inputs[kept].snapshot):
            return Fault(
                stale_state.RULE,
                f"`{call.input_name(kept)}` is kept as `ctx.{attribute}` and was changed before "
                f"backward read it: {symptom}",
                evidence | {"kept_as": attribute},
                help="keep it with `ctx.save_for_backward`, which notices the change, and do not "
                "change it in place afterwards",
                related=((write.site.line, "changed here"),),
            )
    snapshots = [item.snapshot for item in call.inputs] + call.outputs
    if write := next(filter(None, map(_overwrite, snapshots)), None):
        return _overwritten(call, write, symptom, evidence)
    if call.site.checkpoint is not None:
        return recomputation_fault(call, symptom, evidence)
    may_differ = is_surrogate or call.saves_through_hooks
    for write in (each for item in call.inputs for each in item.snapshot.later_writes()):
        if write.operation == DATA_ASSIGNMENT and not may_differ:
            return _overwritten(call, write, symptom, evidence)
    if call.callee.is_custom and not may_differ and relative_gap > tolerances.STALE_BEYOND_DOUBT:
        return Fault(
            stale_state.RULE,
            f"backward is right when called alone, but in the real step {symptom}: "
            "it reads state that changed after its forward",
            evidence,
        )
    return None


def _overwrite(snapshot: Snapshot) -> StorageWrite | None:
    """The write that changed this tensor: one that was seen, or else the last that could have."""
    if not snapshot.is_overwritten():
        return None
    writes = snapshot.later_writes()
    return next((write for write in writes if write.certain), writes[-1])


def _overwritten(
    call: Call, write: StorageWrite, symptom: str, evidence: dict[str, object]
) -> Fault:
    victim = f"a tensor that the backward of `{call.callee.name}` needs"
    saved = (call.site.line, "saved for backward here")
    if write.inside is call.callee:
        return Fault(
            stale_state.RULE,
            f"another call of this Function overwrites a tensor that its backward needs: {symptom}",
            evidence,
            line=write.site.line if write.certain else None,
        )
    if write.inside is not None:
        return Fault(
            input_overwritten.RULE,
            f"`{write.inside.name}` overwrites {victim}: {symptom}",
            evidence,
            severity=Severity.ERROR,
            line=write.site.line,
            culprit=write.inside,
            related=(saved,),
        )
    how = write.operation if " " in write.operation else f"`{write.operation}`"
    actor = how if write.certain else f"a write through {how}"
    return Fault(
        saved_tensor_overwritten.RULE,
        f"{actor} changes {victim}, unseen by autograd: {symptom}",
        evidence,
        line=write.site.line,
        related=(saved,),
    )


def recomputation_fault(call: Call, symptom: str, evidence: dict[str, object]) -> Fault:
    return Fault(
        checkpoint_mismatch.RULE,
        f"this checkpoint recomputes something other than its forward did: {symptom}",
        evidence,
        line=call.site.checkpoint or call.site.line,
    )
