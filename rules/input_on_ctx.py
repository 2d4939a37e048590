"""An input tensor is kept as an attribute of ctx.

autograd checks that tensors passed to `ctx.save_for_backward` have not been changed in place by
the time of the backward. An attribute escapes that check, so a later `x.relu_()` or `x += ...`
silently corrupts the gradient. It also escapes saved-tensor hooks, and so checkpointing and
offloading, and it is not freed after the backward. Only an input that gets a gradient back, and
whose values backward uses, is reported.

Bad:

```python
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.x * grad
```

Good:

```python
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * x * grad
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.events import (
    AttributeRead,
    AttributeSet,
    Phase,
    Save,
)
from gradlint.static.model import FunctionModel, Path
from gradlint.static.values import Context, Value

RULE = Rule("GL204", "input-on-ctx", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    reported = set()
    for path in function.finished_paths:
        reads = {read.name: read for read in reversed(path.all(AttributeRead, Phase.BACKWARD))}
        for store in path.all(AttributeSet, Phase.FORWARD, Phase.SETUP):
            read = reads.get(store.name)
            if not isinstance(store.owner, Context) or not read or read.value is not store.value:
                continue
            kept = [value for value in store.value.leaves() if _is_unguarded(path, value)]
            if not kept or store.site.node in reported:
                continue
            reported.add(store.site.node)
            name = function.inputs[kept[0].base.born.data].name
            yield RULE.finding(
                f"the input `{name}` is kept as `ctx.{store.name}`, not with `save_for_backward`",
                subject=function.name,
                location=store.site.location,
                related=[Related(read.site.location, "backward reads it here")],
                evidence={"input": name, "attribute": store.name},
                impact=f"if `{name}` is changed in place before the backward, the gradient is "
                "silently wrong",
                help="pass it to `ctx.save_for_backward`, and read it from `ctx.saved_tensors`",
            )


def _is_unguarded(path: Path, value: Value) -> bool:
    """A differentiable input whose values reach a gradient, and that is not saved as well."""
    index = value.input_index
    gradient = None if index is None else path.gradient(index)
    if (
        gradient is None
        or path.gradients is None
        or not (gradient.is_tensor or value.base.is_tensor)
    ):
        return False
    if value not in path.operands or path.is_none(value.base) or value.born.op == "index":
        return False
    # A move to the CPU is a copy wherever it is of use.
    if value in path.conversions and path.conversions[value][0] == "cpu":
        return False
    for save in path.all(Save):
        if save.values is None or any(each.base is value.base for each in save.values):
            return False
    return any(index in term.depends_on("input") for term in path.gradients.terms)
