"""Backward computes with an intermediate of forward, so its own derivative is silently wrong.

Forward records no graph, so to a gradient penalty, a Hessian or meta-learning that intermediate is
a constant. Save inputs or outputs and recompute it, or mark backward `once_differentiable`. This
rule is off by default, as most Functions are differentiated only once.

Bad:

```python
class Sin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        (slope,) = ctx.saved_tensors
        return grad * slope
```

Good:

```python
class Sin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.cos()
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core import ops
from gradlint.core.findings import Finding, Severity
from gradlint.static.model import FunctionModel, Path
from gradlint.static.source import facts
from gradlint.static.source.discover import decorators_of
from gradlint.static.terms import METADATA_OPS, Term, subterms
from gradlint.static.values import Sharing, Value

RULE = Rule("GL107", "wrong-second-derivative", Severity.WARNING, __doc__, opt_in=True)

_FLAT = METADATA_OPS | {
    *("gt", "ge", "lt", "le", "eq", "ne", "bool"),
    *ops.STEPS,
    *("argmax", "argmin", "argsort", "opaque", "attribute"),
}


def check(function: FunctionModel) -> Iterator[Finding]:
    if not is_differentiated_twice(function):
        yield from report(RULE, function)


def is_differentiated_twice(function: FunctionModel) -> bool:
    """Whether the file applies the Function, and builds a gradient's graph outside of it."""
    definition = function.definition
    if not facts.file_passes_true(definition.scope, "create_graph") or not definition.call_sites:
        return False
    calls = definition.backward.calls if definition.backward else []
    return all(keyword.arg != "create_graph" for call in calls for keyword in call.keywords)


def report(rule: Rule, function: FunctionModel) -> Iterator[Finding]:
    backward = function.definition.backward
    if function.intent.surrogate or "once_differentiable" in decorators_of(backward):
        return
    # A backward that asks whether a graph is being built has a way of its own for that case.
    if facts.calls_any(backward, ("is_grad_enabled", "apply")):
        return
    for path in function.finished_paths:
        for value in path.kept():
            if slots := _cut_off_inputs(path, value):
                assert path.gradients
                name = function.inputs[slots[0]].name
                yield rule.finding(
                    f"backward uses a value that forward computed from `{name}` with no graph",
                    subject=function.name,
                    location=path.gradients.site_of(slots[0]).location,
                    evidence={"input": name},
                    impact="second derivatives, as in a gradient penalty, are silently wrong",
                    help="save the input, and compute the value again in backward",
                )
                return


def _cut_off_inputs(path: Path, value: Value) -> list[int]:
    assert path.gradients
    if value in path.inputs or value in path.output_values or value.sharing is Sharing.MAYBE:
        return []
    if value not in path.operands or value.term not in set(subterms(path.gradients.terms)):
        return []
    return sorted(slot for slot in _smooth_sources(value.term) if path.gradient(slot))


def _smooth_sources(term: Term) -> set[int]:
    """The inputs that reach the term other than through a mask, an index or unknown code."""
    found, pending, seen = set(), [term], set()
    while pending:
        term = pending.pop()
        if term.op == "input":
            found.add(term.data)
        elif term not in seen and term.sources and term.op not in _FLAT:
            seen.add(term)
            pending += term.args
    return found
