"""Takes one recorded call through the checks, to a verdict. It needs no tracer."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from gradlint.config.intent import Intent
from gradlint.core.findings import Severity
from gradlint.results.evidence import FORMULA, JVP, VMAP, Answer
from gradlint.results.status import Status
from gradlint.runtime.evidence import RECOMPUTATION, Evidence, Verdict, not_asked, undecided
from gradlint.runtime.numerics.readings import run_alone
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.record.skip_reasons import TOO_LITTLE_MEMORY, ReplayRefused
from gradlint.runtime.record.transform_rules import Use
from gradlint.runtime.replay import relocation
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.precision import Irreproducible, replays_of
from gradlint.runtime.replay.replay import ReplayError
from gradlint.runtime.source.definitions import is_installed
from gradlint.runtime.verify.checks import (
    direct,
    domain,
    formula,
    jvp_rule,
    recomputation,
    second_order,
    vmap_rule,
)
from gradlint.runtime.verify.checks.context import Check, CheckContext, all_checks

_TRANSFORM_RULE_CHECKS = (domain.CHECK, jvp_rule.CHECK, vmap_rule.CHECK)
_IMMOVABLE = (
    "`{}` has no float64, and on the CPU the call does not give the same output; "
    "trace it on the CPU or on CUDA"
)


@dataclass(frozen=True)
class Verifier:
    intents: Callable[[Callee], Intent] = lambda callee: Intent()
    on_run: Callable[[], float] = lambda: math.inf
    """Told before each run of a replay; returns the time by which that run must end."""
    spares_packages: bool = False
    """Make notes of the hazards in installed packages, which their users cannot mend."""

    def verify(
        self,
        call: Call,
        flow: ObservedGradients | None = None,
        *,
        previous_verdict: Verdict | None = None,
        second_order: bool = False,
        was_tried: bool = False,
    ) -> Verdict:
        """`previous_verdict` is the verdict on an earlier call with the same signature.

        `was_tried` says that a cheap proof has been sought already, in a batch.
        """
        if call.skip_reason is not None:
            return Verdict.of(not_asked(call.skip_reason))
        if self.intents(call.callee).no_replay:
            return Verdict.of(
                not_asked("it is declared `no-replay`; remove that to have it checked")
            )
        try:
            if call.callee.kind is Kind.CHECKPOINT:
                return Verdict.of(recomputation.evidence_of(call, flow), check=RECOMPUTATION)
            why_moved = _IMMOVABLE
            if (device := relocation.device_to_leave(call)) is None:
                with contextlib.suppress(torch.OutOfMemoryError):
                    return self._verify_in_place(
                        call, flow, previous_verdict, second_order, was_tried
                    )
                # A kernel of the user's own would take the host's addresses for the device's.
                device, why_moved = relocation.accelerator_of(call), TOO_LITTLE_MEMORY
                if device is None or call.callee.runs_foreign_code:
                    return Verdict.of(not_asked(TOO_LITTLE_MEMORY))
            moved, flow = relocation.on_cpu(call, flow, device)
            verdict = self._verify_in_place(moved, flow, previous_verdict, second_order, False)
            # No check was reached, so the call did not survive the move.
            if len(verdict.evidence) == 1 and verdict.status is Status.INCONCLUSIVE:
                return Verdict.of(not_asked(why_moved.format(device.type)))
            return verdict
        except (ReplayRefused, ValuesLost) as reason:
            return Verdict.of(not_asked(str(reason)))
        except (MemoryError, torch.OutOfMemoryError):
            return Verdict.of(not_asked(TOO_LITTLE_MEMORY))

    def verify_order(self, call: Call, order: int) -> Verdict:
        """Only its third derivative, or a higher one."""

        def ask() -> Verdict:
            context = self._context(call, second_order=True)
            return self._run_checks(context, [second_order.check_of(order)])

        return _unless_hindered(call, ask)

    def verify_rules(self, call: Call, use: Use) -> Verdict:
        """Only its domains and its `jvp` and `vmap` rules, for it may have no backward."""
        check = VMAP if use.in_dims else JVP
        return _unless_hindered(call, lambda: self._of_rules(call, use), check)

    def _context(self, call: Call, *, second_order: bool) -> CheckContext:
        """In the widest precision, apart from any real backward."""
        replay, outputs_match = next(replays_of(call, self.on_run))
        intent = self.intents(call.callee)
        return CheckContext(replay, outputs_match, None, intent, None, second_order, self.verify)

    def _of_rules(self, call: Call, use: Use) -> Verdict:
        call.domains = domain.domains_met(call, self.intents(call.callee))
        context = self._context(call, second_order=False)
        context.use = use
        # A `jvp` rule may follow a backward that is a surrogate.
        if jvp_rule.CHECK.applies(context):
            with contextlib.suppress(ReplayError):
                context.evidence += Verdict.of(*formula.CHECK.run(context)).evidence
        verdict = self._run_checks(context, _TRANSFORM_RULE_CHECKS)
        return Verdict([each for each in verdict.evidence if each.check != FORMULA])

    def _verify_in_place(
        self,
        call: Call,
        flow: ObservedGradients | None,
        previous_verdict: Verdict | None,
        second_order: bool,
        was_tried: bool,
    ) -> Verdict:
        is_routine = direct.is_routine(call, has_previous_verdict=previous_verdict is not None)
        if flow and is_routine and not (second_order or was_tried) and direct.applies(call, flow):
            task = direct.prove(call, flow, lambda: contextlib.nullcontext(self.on_run), {})
            if verdict := run_alone(task):
                return verdict
        relocation.require_room_to_replay(call)
        with leaving_no_trace(call):
            return self._verify_fully(call, flow, previous_verdict, second_order)

    def _verify_fully(
        self,
        call: Call,
        flow: ObservedGradients | None,
        previous_verdict: Verdict | None,
        second_order: bool,
    ) -> Verdict:
        """In the widest precision that decides anything."""
        first, intent = None, self.intents(call.callee)
        call.domains = domain.domains_met(call, intent)
        try:
            for replay, outputs_match in replays_of(call, self.on_run):
                context = CheckContext(
                    replay, outputs_match, flow, intent, previous_verdict, second_order, self.verify
                )
                verdict = self._run_checks(context, all_checks())
                is_final = any(each.is_final for each in verdict.evidence)
                if verdict.status is not Status.INCONCLUSIVE or is_final:
                    return verdict
                first = first or verdict
        except Irreproducible as reason:
            first = first or Verdict.of(undecided(str(reason)))
        except ReplayError as error:
            first = first or Verdict.of(undecided(error.reason))
        assert first is not None
        return first

    def _run_checks(self, context: CheckContext, checks: Sequence[Check]) -> Verdict:
        skip_reason: str | None = None
        hazard: str | None = None
        for check in checks:
            if not check.applies(context):
                continue
            try:
                why_not = skip_reason or (hazard if check.finds_latent_faults else None)
                answers = [not_asked(why_not)] if why_not else list(check.run(context))
            except ReplayError as error:
                answers = [undecided(error.reason)]
            if any(each.fails for each in answers):
                hazard = f"the {check.name} check did not hold"
            if self.spares_packages and is_installed(context.call.callee):
                answers = [_as_note(each) for each in answers]
            context.evidence += [dataclasses.replace(each, check=check.name) for each in answers]
            is_unfounded = check.is_premise and any(e.answer is not Answer.HELD for e in answers)
            is_wrong = not check.is_aside and any(each.is_decisive for each in answers)
            if skip_reason is None and (is_unfounded or is_wrong):
                skip_reason = f"the {check.name} check did not hold"
        return Verdict(context.evidence)


def _unless_hindered(call: Call, ask: Callable[[], Verdict], check: str = FORMULA) -> Verdict:
    reason = call.skip_reason
    try:
        if reason is None:
            with leaving_no_trace(call):
                return ask()
    except (ReplayRefused, ValuesLost, Irreproducible) as error:
        reason = str(error)
    except (MemoryError, torch.OutOfMemoryError):
        reason = TOO_LITTLE_MEMORY
    return Verdict.of(not_asked(reason), check=check)


def _as_note(evidence: Evidence) -> Evidence:
    if evidence.fault is None or not evidence.fault.is_latent:
        return evidence
    note = dataclasses.replace(evidence.fault, severity=Severity.NOTE)
    return dataclasses.replace(evidence, fault=note)
