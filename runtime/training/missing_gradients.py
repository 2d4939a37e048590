"""Words the findings about parameters and loss terms without gradient."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.nn import Module

from gradlint.core.findings import Finding, Related, Severity
from gradlint.core.names import quoted
from gradlint.runtime.codes import (
    RuntimeRule,
    backward_raises,
    parameter_without_gradient,
    term_without_gradient,
    unused_parameter,
)
from gradlint.runtime.record.provenance import How, ProvenanceTable
from gradlint.runtime.sites import Line
from gradlint.runtime.source.definitions import definition_of, inference_block_around, location_of
from gradlint.runtime.source.parameter_names import assigned_name, extent_of, parameter_names
from gradlint.runtime.training.untrained import Untrained, UntrainedFinder

_NAMES_KEPT = 100
_SMOOTH = "use a smooth stand-in, such as softmax or sigmoid, or a straight-through estimator"
_CURES = {
    How.DETACH: "remove the `detach`, or freeze the parameters with `requires_grad_(False)`",
    How.DATA: "use the tensor itself, not its `.data`",
    How.ESCAPE: "keep the value a tensor, and compute with torch ops",
    How.REWRAP: "use the computed tensor as it is; for a weight, pass it to a functional op",
    How.NO_GRAD: "run this with gradients on, or take the parameters out of the optimiser",
    How.SAMPLE: "use `rsample`, or add a score-function term with `log_prob`",
    How.NO_GRAPH: "pass `create_graph=True`",
    How.ASSIGNED: "pass the computed weight to a functional op, or use `functional_call`",
    How.DISCRETE: _SMOOTH,
    How.COLLECTIVE: "use the differentiable collective of `torch.distributed.nn.functional`",
    How.FLAT: _SMOOTH,
    How.NO_DERIVATIVE: "express it with differentiable ops, or write a custom Function",
    How.CHECKPOINT: "pass `use_reentrant=False`, or make an input require a gradient",
    How.NESTED: "pass each tensor as an argument of its own, and return a gradient for each",
    How.CAPTURED: "pass the parameter to `apply`, and return its gradient from backward",
}


def missing_gradients(
    finder: UntrainedFinder,
    provenances: ProvenanceTable,
    models: Sequence[Module],
    *,
    may_go_on: bool,
) -> Iterator[tuple[RuntimeRule, Finding]]:
    groups = finder.groups(may_go_on=may_go_on)
    names = parameter_names(models, [each for group in groups for each in group.parameters])
    in_eval = {id(p) for model in models if not model.training for p in model.parameters()}
    for group in groups:
        group.is_excused |= finder.is_teacher(group, in_eval)
        yield _of_untrained(group, names, provenances, models)
    explained = {id(each) for group in groups for each in group.parameters}
    trained = {id(each) for bit, each in provenances.parameters.items() if finder.is_trained(bit)}
    idle: dict[Line | None, list[tuple[Tensor, str]]] = {}
    for model in models:
        ids = {id(each) for each in model.parameters()}
        for name, each in model.named_parameters() if ids & trained else ():
            # Under FSDP, a parameter is empty on the ranks that hold no shard of it.
            is_trainable = each.requires_grad and each.numel() > 0
            # Compiled code sends zeros from an unused output. The finder has looked at those.
            is_blank = each.grad is None or (
                provenances.has_assigned and bool(provenances.bit_of(each))
            )
            is_idle = is_trainable and is_blank and id(each) not in trained
            if is_idle and id(each) not in explained and not finder.shapes_a_loss(each):
                idle.setdefault(provenances.made_at.get(id(each)), []).append((each, name))
    for line, unused in idle.items():
        yield _of_unused(line, unused, models)


def _of_untrained(
    group: Untrained, names: dict[int, str], provenances: ProvenanceTable, models: Sequence[Module]
) -> tuple[RuntimeRule, Finding]:
    cut = group.cut
    listed = [names.get(id(each)) or assigned_name(each, provenances) for each in group.parameters]
    subject, severity, related = (listed or [cut.operation])[0], None, []
    if group.raises:
        rule, message = backward_raises.RULE, "backward raises, as the loss requires no gradient"
    elif listed:
        rule, message = parameter_without_gradient.RULE, f"no gradient reaches {quoted(listed)}"
        severity = Severity.NOTE if group.is_excused else None
        message += " in the traced steps" * group.is_excused
    else:
        rule, message = term_without_gradient.RULE, "a term of the loss sends no gradient"
    if group.sum_line is not cut.line and (where := location_of(group.sum_line)):
        related.append(Related(where, "added to the loss here"))
    location, cure = location_of(cut.line), _CURES[cut.how]
    if cut.how is How.NO_GRAD and location is not None:
        location = inference_block_around(location)
    if cut.culprit is not None and cut.how is How.NO_DERIVATIVE:
        cure = "return it as a tensor of its own, not marked non-differentiable, with a gradient"
    if (definition := definition_of(cut.culprit)) is not None and definition.is_editable:
        related += [Related(location, "called here")] if location else []
        location = definition.header()
    return rule, rule.finding(
        f"{message}: {cut.describe()}",
        subject=subject,
        location=location,
        related=related,
        evidence={
            "parameters": listed[:_NAMES_KEPT],
            "cut": cut.how.name.lower(),
            "op": cut.operation,
        },
        impact=rule.impact,
        help=cure,
        severity=severity,
        extent=extent_of(models, list(zip(group.parameters, listed, strict=True))),
    )


def _of_unused(
    line: Line | None, unused: Sequence[tuple[Tensor, str]], models: Sequence[Module]
) -> tuple[RuntimeRule, Finding]:
    rule, names = unused_parameter.RULE, list(dict.fromkeys(name for _, name in unused))
    return rule, rule.finding(
        f"{quoted(names)} took no part in any loss",
        subject=names[0],
        location=location_of(line),
        evidence={"parameters": names[:_NAMES_KEPT]},
        impact=rule.impact,
        help=rule.help,
        extent=extent_of(models, unused),
    )
