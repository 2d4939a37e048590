"""Forward returns a view of one of its inputs.

That is legal, but autograd refuses any later in-place change to the result, such as `y += 1` or
`nn.ReLU(inplace=True)`. It is a note, as callers usually make none.

Bad:

```python
class Flatten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.view(-1)

    @staticmethod
    def backward(ctx, grad):
        return grad.reshape(ctx.shape)
```

Good:

```python
class Flatten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.view(-1).clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.reshape(ctx.shape)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.model import FunctionModel

RULE = Rule("GL306", "returned-view", Severity.NOTE, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    for path in [] if function.definition.is_op else function.paths:
        for slot, value in enumerate((path.outputs and path.outputs.slots) or ()):
            index = value.input_index
            if index is None or not value.is_view or not path.gradient(index):
                continue
            # `x.view_as(x)` is torch's own advice for an identity.
            if value.born.args[1:] and value.born.args[1].args == value.born.args[:1]:
                continue
            assert path.outputs
            name = function.inputs[index].name
            yield RULE.finding(
                f"forward returns a view of its input `{name}`",
                subject=function.name,
                location=path.outputs.site_of(slot).location,
                evidence={"input": name},
                impact="an in-place change to the result will raise",
                help="return a `clone()` if callers may change it in place",
            )
            return
