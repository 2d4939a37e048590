"""An attribute is read from ctx that nothing has set.

The read raises AttributeError. This is an error if it is so on every path, and a warning if a plain
option leads to a path on which it is. gradlint stays silent once ctx reaches code it cannot follow.
A call may be of a method that a newer torch has, so it is a note unless it looks like a slip.

Bad:

```python
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain=2.0):
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gain, None
```

Good:

```python
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain=2.0):
        ctx.gain = gain
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gain, None
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.core.names import did_you_mean
from gradlint.static.events import AttributeRead, AttributeSet
from gradlint.static.model import FunctionModel, Path
from gradlint.static.source import facts
from gradlint.static.values import Context

RULE = Rule("GL203", "unset-ctx-attribute", Severity.ERROR, __doc__)
_METHODS = ("save_for_backward", "mark_dirty", "mark_non_differentiable", "set_materialize_grads")


def check(function: FunctionModel) -> Iterator[Finding]:
    reported = set()
    for read, _, severity in function.faults(_unset_reads):
        if read.name in reported or _may_be_set_from_outside(function, read.name):
            continue
        reported.add(read.name)
        stores = [store for path in function.paths for store in path.all(AttributeSet)]
        by_name = {store.name: store for store in stores if isinstance(store.owner, Context)}
        names = [*by_name, *(_METHODS if read.is_called else ["saved_tensors"])]
        hint = did_you_mean(read.name, names, 0.9 if read.is_called else 0.8)
        is_input = any(each.name == read.name for each in function.inputs)
        if read.is_called and not (read.name in by_name or hint or is_input):
            severity, hint = Severity.NOTE, " (harmless if it is a method of a newer torch)"
        if store := by_name.get(read.name):
            problem, related = (
                "is not always set by then",
                [Related(store.site.location, "set here")],
            )
        else:
            problem, related = "is never set" + hint, []
        yield RULE.finding(
            f"`ctx.{read.name}` is read in {read.phase.value}, but {problem}",
            subject=function.name,
            location=read.site.location,
            related=related,
            evidence={"attribute": read.name},
            impact=f"{read.phase.value} raises AttributeError",
            help="set it on every path of forward; for a tensor, use `ctx.save_for_backward`",
            severity=severity,
        )


def _unset_reads(path: Path) -> list[AttributeRead]:
    return [read for read in path.all(AttributeRead) if read.value is None]


def _may_be_set_from_outside(function: FunctionModel, name: str) -> bool:
    """An output's `grad_fn` is the ctx, so callers can set attributes on it."""
    scope = function.definition.scope
    is_set = facts.file_assigns(scope, name) or bool(facts.file_calls(scope, "setattr"))
    return is_set and facts.file_uses(scope, "grad_fn")
