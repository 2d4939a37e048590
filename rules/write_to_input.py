"""Forward writes into an input without `ctx.mark_dirty`.

autograd then does not know that the tensor has a new history, so any other use of it gets a wrong
gradient, and a node that saved it fails or, if the write went through NumPy or `.data`, silently
reads the new values. An input whose gradient is None, such as a running statistic, gets a note.

Bad:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.mul_(2).clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2
```

Good:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.events import Phase
from gradlint.static.model import FunctionModel
from gradlint.static.values import Value

RULE = Rule("GL304", "write-to-input", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    # An op declares what it writes through `mutates_args`.
    if function.definition.is_op:
        return
    reported = set()
    for path in function.paths:
        for write in path.writes(Phase.FORWARD) if path.outputs and not path.ctx_escapes else ():
            target, index = write.target.base, write.target.input_index
            if index is None or index in reported or path.needs_grad(index) is False:
                continue
            gets_gradient = _is_trained(function, index)
            if not (target.is_tensor or gets_gradient) or path.is_none(target):
                continue
            if any(path.is_marked("mark_dirty", each) for each in (target, *target.aliases)):
                continue
            reported.add(index)
            name = function.inputs[index].name
            yield RULE.finding(
                f"forward writes into its input `{name}`, by {write.described}, "
                "without `mark_dirty`",
                subject=function.name,
                location=write.site.location,
                related=write.in_helper,
                evidence={"input": name, "write": write.how},
                impact=f"other uses of `{name}` see the new values, and get wrong gradients",
                help=f"work on `{name}.clone()`, or call `ctx.mark_dirty({name})` and return it",
                severity=None if gets_gradient else Severity.NOTE,
            )


def _is_trained(function: FunctionModel, index: int) -> bool:
    """Where unknown code makes all of backward's result, the first input is taken to be."""
    function = function.undecorated or function
    results = [path.gradients for path in function.paths if path.gradients]
    is_unknown = any(type(each.value) is Value and each.slots is None for each in results)
    return function.gets_gradient(index) or (index == 0 and is_unknown)
