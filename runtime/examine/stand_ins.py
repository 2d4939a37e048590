"""What a Function that is given a module must also get right: its weights, and its dropout."""

from __future__ import annotations

import collections
import dataclasses

from gradlint.core.findings import Finding, Severity
from gradlint.results.process import Results
from gradlint.results.status import NodeGroup, Status
from gradlint.runtime.codes import incorrect_gradient
from gradlint.runtime.examine.trial import TrialRunner
from gradlint.runtime.examine.witness import with_witness
from gradlint.runtime.search.invent import screening
from gradlint.runtime.search.invent.call_spec import CallSpec
from gradlint.runtime.search.invent.values import STAND_IN, Code
from gradlint.runtime.source.definitions import definition_of
from gradlint.runtime.source.wrappers import names_in, own_source

_CLEAR_GAP = 0.05
_RANDOM_STATE = frozenset({"get_rng_state", "set_rng_state", "fork_rng", "manual_seed"})


def faults_with_modules(spec: CallSpec, trials: TrialRunner) -> Results:
    """For a call whose own inputs get the right gradients."""
    results = Results()
    for finding in (*_of_captured_weights(spec, trials), *_with_dropout(spec, trials)):
        if not trials.declarations.silence(incorrect_gradient.RULE, finding, trials.subject.callee):
            results.add((finding.code, finding.path, finding.line), finding)
            if finding.severity is not Severity.NOTE:
                results.functions[trials.traced_name] = collections.Counter({Status.FAILED: 1})
                results.nodes[NodeGroup(Status.FAILED)] = 1
    return results


def _of_captured_weights(spec: CallSpec, trials: TrialRunner) -> list[Finding]:
    """A backward may write to the `.grad` of weights that were not among its inputs."""
    if (gap := screening.gap_of_captured_weights(spec)) <= _CLEAR_GAP:
        return []
    rule, callee = incorrect_gradient.RULE, trials.subject.callee
    definition = definition_of(callee.definition)
    finding = rule.finding(
        f"backward gives the weights of its module a wrong gradient, off by {gap:.0%}",
        subject=callee.name,
        location=definition.header() if definition else None,
        evidence={"pattern": "captured", "relative_gap": gap},
        impact=rule.impact,
        help="compare the weights' `.grad` with that of the same computation in plain autograd",
    )
    return [with_witness(finding, spec, trials.options)]


def _with_dropout(spec: CallSpec, trials: TrialRunner) -> list[Finding]:
    """A recomputation that draws other masks. It fails only if the code tries to prevent that."""
    changes = {
        hole: dataclasses.replace(value, template=value.template.replace("()", "(dropout=0.3)"))
        for hole in spec.holes
        if isinstance(value := spec[hole], Code) and value.mentions is STAND_IN
    }
    if (random := spec.given(changes)).program == spec.program:
        return []
    if not screening.plain_gap(random) > _CLEAR_GAP:
        return []
    failing = trials.trial(random.invocation(), varies_calls=False, repro=None).failing
    is_promised = any(_RANDOM_STATE & names_in(each) for each in own_source(trials.subject.callee))
    return [
        dataclasses.replace(
            with_witness(each, random, trials.options),
            message=f"with dropout in its module, {each.message}",
            severity=each.severity if is_promised else Severity.NOTE,
        )
        for each in failing[:1]
    ]
