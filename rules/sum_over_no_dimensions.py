"""Backward sums over the dimensions that were broadcast, and there may be none.

To torch, an empty list of dimensions means all of them. So when nothing was broadcast, the whole
gradient is summed to one number, and backward raises or returns a wrong gradient. This is reported
if the list is filtered by comparing sizes, and nothing tests the list or the shapes first.

Bad:

```python
class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.shape = bias.shape
        return x + bias

    @staticmethod
    def backward(ctx, grad):
        dims = [dim for dim in range(grad.dim()) if ctx.shape[dim] != grad.shape[dim]]
        return grad, grad.sum(dims, keepdim=True)
```

Good:

```python
class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.shape = bias.shape
        return x + bias

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.sum_to_size(ctx.shape)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.events import Operation, Phase
from gradlint.static.model import FunctionModel, Path
from gradlint.static.terms import Term, subterms

RULE = Rule("GL113", "sum-over-no-dimensions", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    for reduction, _, _ in function.faults(_unguarded):
        yield RULE.finding(
            f"the list of dimensions may be empty, and `{reduction.name}` then reduces all of them",
            subject=function.name,
            location=reduction.site.location,
            impact="backward raises, or is wrong, when no dimension was broadcast",
            help="use `sum_to_size`, or skip the reduction when the list is empty",
        )


def _unguarded(path: Path) -> Iterator[Operation]:
    for reduction in path.all(Operation, Phase.BACKWARD):
        for dims in () if reduction.name == "view" else reduction.arguments:
            tests = path.selections.get(dims, [])
            others = [each for each in path.decisions if each not in tests]
            if any(map(_compares_sizes, tests)) and not any(
                _is_guard(each, dims.term) for each in others
            ):
                yield reduction


def _is_guard(condition: Term, dims: Term) -> bool:
    return _reads_a_size(condition) or dims.plain in subterms([condition])


def _compares_sizes(condition: Term) -> bool:
    return condition.op in ("eq", "lt", "gt") and _reads_a_size(condition)


def _reads_a_size(term: Term) -> bool:
    return any(each.op in ("shape", "size", "numel") for each in subterms([term]))
