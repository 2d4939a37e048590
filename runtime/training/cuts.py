"""Where to report a cut of the graph, how to mend it, and whether a later step may lift it."""

from __future__ import annotations

from gradlint.core.findings import Location
from gradlint.runtime.record.provenance import Cut, How
from gradlint.runtime.source import staging
from gradlint.runtime.source.definitions import definition_of, inference_block_around, location_of
from gradlint.runtime.training.history import GradientHistory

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
    How.CONTAINER: "return a tuple of tensors, or pass `use_reentrant=False`",
    How.NESTED: "pass each tensor as an argument of its own, and return a gradient for each",
    How.CAPTURED: "pass the parameter to `apply`, and return its gradient from backward",
}


def cure_for(cut: Cut) -> str:
    if cut.culprit is not None and cut.how is How.NO_DERIVATIVE:
        return "return it as a tensor of its own, not marked non-differentiable, with a gradient"
    return _CURES[cut.how]


def place_of(cut: Cut) -> tuple[Location | None, Location | None]:
    """Where the user would edit and, if that is a Function's definition, where it is called."""
    location = location_of(cut.line)
    if cut.how is How.NO_GRAD and location is not None:
        location = inference_block_around(location)
    if (definition := definition_of(cut.culprit)) is not None and definition.is_editable:
        return definition.header(), location
    return location, None


def may_be_lifted(cut: Cut, history: GradientHistory) -> bool:
    """Whether the cut lies under a condition, or the program has another loss yet to run."""
    ran = history.backward_lines
    conditions = {
        each for line in (cut.line, *cut.stack) if line for each in staging.conditions_of(line)
    }
    # One that skips the backward as well only sets the rhythm, as for a GAN's generator.
    rhythms = {
        c for line in ran for c in staging.conditions_of(line) if staging.has_no_alternative(c)
    }
    return bool(conditions - rhythms) or staging.has_other_backward(ran)
