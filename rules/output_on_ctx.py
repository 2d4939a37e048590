"""An output is kept as an attribute of ctx.

The output refers to ctx through its `grad_fn`, so the two form a cycle, and the tensor and the
graph behind it stay in memory until the garbage collector runs. An in-place change to the output
also goes unnoticed, and corrupts the gradient. `y.cpu()` is `y` itself on a CPU, and
`y.contiguous()` usually is.

Bad:

```python
class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.y = y
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.y
```

Good:

```python
class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * y
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.events import AttributeSet, Phase
from gradlint.static.model import FunctionModel, Path
from gradlint.static.values import Context, Value

RULE = Rule("GL206", "output-on-ctx", Severity.WARNING, __doc__)

_OFTEN_NO_COPY = ("cpu", "contiguous")
_WITHOUT_GRADIENT = ("gt", "ge", "lt", "le", "eq", "ne", "bool", "argmax", "argmin")


def check(function: FunctionModel) -> Iterator[Finding]:
    reported = set()
    for path in function.paths:
        stores = path.all(AttributeSet, Phase.FORWARD, Phase.SETUP)
        last = {store.name: store for store in stores if isinstance(store.owner, Context)}
        for store in last.values():
            if store.site in reported or not any(
                _is_tracked_output(path, v) for v in store.value.leaves()
            ):
                continue
            reported.add(store.site)
            yield RULE.finding(
                f"an output is kept as `ctx.{store.name}`, not with `save_for_backward`",
                subject=function.name,
                location=store.site.location,
                evidence={"attribute": store.name},
                impact="a reference cycle keeps the tensor and its graph in memory after the step",
                help="pass it to `ctx.save_for_backward`, and read it from `ctx.saved_tensors`",
            )


def _is_tracked_output(path: Path, value: Value) -> bool:
    outputs = path.output_values
    how, converted = path.conversions.get(value, ("", value))
    if how in _OFTEN_NO_COPY and value not in outputs:
        value = converted
    # For an input that is returned as it came, the caller gets a new view.
    if value not in outputs or value in path.inputs or value.is_const or not path.gradients:
        return False
    if path.is_marked("mark_non_differentiable", value) or value.born.op in _WITHOUT_GRADIENT:
        return False
    return outputs.index(value) in path.gradients.term.depends_on("grad")
