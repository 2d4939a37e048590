"""A tensor is passed to `ctx.mark_dirty`, but forward does not return it.

autograd gives a dirty tensor its new history through the output, so `apply` raises if it is not
one. A copy or a view of it does not count.

Bad:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2
```

Good:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * 2
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.events import Mark
from gradlint.static.model import FunctionModel, Path
from gradlint.static.values import Sharing, Value

RULE = Rule("GL305", "dirty-not-returned", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    for mark, path, severity in function.faults(
        lambda path: [m for m in path.all(Mark) if _lost(path, m)]
    ):
        assert path.outputs
        name = function.inputs[_lost(path, mark)[0].born.data].name
        returned = [path.outputs.site] if path.outputs.site else []
        yield RULE.finding(
            f"`{name}` is marked dirty, but forward does not return it",
            subject=function.name,
            location=mark.site.location,
            related=[Related(site.location, "forward returns this") for site in returned],
            evidence={"input": name},
            impact="`apply` raises",
            help=f"return `{name}` itself, as one more output if need be",
            severity=severity,
        )


def _lost(path: Path, mark: Mark) -> list[Value]:
    outputs = path.outputs.slots if path.outputs else None
    if mark.method != "mark_dirty" or outputs is None:
        return []
    # Unknown code and conversions may give back the very tensor that they were passed.
    if any(each.born.op == "opaque" or each.sharing is Sharing.MAYBE for each in outputs):
        return []
    return [value for value in mark.values or () if value in path.inputs and value not in outputs]
