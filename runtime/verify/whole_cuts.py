"""Does a cut in the graph, between ops that are each right, falsify an argument's gradient?"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradlint.config.intent import Intent
from gradlint.results.evidence import Answer
from gradlint.runtime import internals
from gradlint.runtime.codes import surrogate_gradient
from gradlint.runtime.evidence import Evidence, undecided
from gradlint.runtime.explain import mismatch
from gradlint.runtime.internals.dtypes import is_inexact
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.numerics.formula import check_formula
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.precision import Irreproducible, replays_of
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.sites import Line, SiteFinder

_ESCAPES = frozenset({"item", "tolist", "numpy", "__float__", "__array__"})
_CURE = (
    "each op is right by itself, so remove what cuts the graph (`detach`, `no_grad`, `item`); "
    "if the cut is meant, add `# gradlint: ignore[{}]` to its line"
)


class _CutFinder(TorchFunctionMode):
    """Notes the lines where values leave the graph, outside custom Functions."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[Line | None, None] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        reads_graph = any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
        result = func(*args, **(kwargs or {}))
        reads_shape = name.endswith("_like") or (name.startswith("new_") and name != "new_tensor")
        if reads_graph and not (reads_shape or internals.is_inside_function()):
            results = [each for each in tensors_in(result) if is_inexact(each)]
            if name in _ESCAPES or (results and not any(each.requires_grad for each in results)):
                self.lines[SiteFinder().current().line] = None
        return result


def evidence_of(call: Call, on_run: Callable[[], float], *, has_surrogates: bool) -> list[Evidence]:
    """With surrogates inside, the whole differs by design, and only an absent gradient counts."""
    finder = _CutFinder()

    def watched(*args: Any, **kwargs: Any) -> Any:
        with internals.with_mode(finder):
            return call.callee.run(*args, **kwargs)

    callee = dataclasses.replace(call.callee, run=watched)
    run = Replay(dataclasses.replace(call, callee=callee), None, on_run).run()
    try:
        gradients = run.vjp([torch.ones_like(output) for output in run.outputs])
    except ReplayError:
        # A reentrant checkpoint refuses any replay's backward, which matters only with a cut.
        if finder.lines:
            raise
        return []
    unreached = {index for index, gradient in gradients.items() if gradient is None}
    if not unreached and (has_surrogates or not finder.lines):
        return []
    try:
        replay, _ = next(replays_of(call, on_run))
    except Irreproducible as reason:
        return [undecided(str(reason))]
    judgements = check_formula(replay, thorough=False)
    if has_surrogates or not finder.lines:
        judgements = [each for each in judgements if unreached.issuperset(each.indices)]
    evidence = mismatch.interpret(replay, judgements, Intent())
    lines = [line for line in finder.lines if line is not None]
    return [_at_cut(call, each, lines) for each in evidence if each.answer is not Answer.HELD]


def _at_cut(call: Call, evidence: Evidence, lines: list[Line]) -> Evidence:
    if (fault := evidence.fault) is None:
        return evidence
    message = fault.message.replace("backward", f"the backward of `{call.callee.name}`", 1)
    if fault.evidence.get("pattern") == "none":
        message = (
            f"no gradient reaches `{fault.evidence['input']}`, although the output depends on it"
        )
    is_note = fault.rule is surrogate_gradient.RULE
    cure = "if that is intended, add `# gradlint: ignore[{}]` to this line" if is_note else _CURE
    fault = dataclasses.replace(
        fault,
        message=message,
        help=cure.format(fault.rule.code),
        line=lines[0] if lines else None,
        related=tuple((line, "values leave the graph here too") for line in lines[1:4]),
    )
    return dataclasses.replace(evidence, fault=fault)
