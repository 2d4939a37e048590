"""A second `ctx.save_for_backward` drops what the first one saved.

Each call replaces the last. This is an error if backward then reads more tensors than are left, and
a warning if it unpacks the same ones twice.

Bad:

```python
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a)
        ctx.save_for_backward(b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b, grad * a
```

Good:

```python
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b, grad * a
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.events import Save, Unpack
from gradlint.static.model import FunctionModel, Path

RULE = Rule("GL207", "save-replaced", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    for save, path, severity in function.faults(replacing_saves):
        raises = any(not unpack.fits for unpack in path.all(Unpack))
        yield RULE.finding(
            "this `save_for_backward` replaces the earlier one, and does not add to it",
            subject=function.name,
            location=save.site.location,
            related=[Related(path.all(Save)[-2].site.location, "these tensors are dropped")],
            impact="backward raises" if raises else "backward sees only the last call's tensors",
            help="pass every tensor to one call",
            severity=severity if raises else Severity.WARNING,
        )


def replacing_saves(path: Path) -> list[Save]:
    saves = path.all(Save)
    if len(saves) < 2:
        return []
    earlier, last = saves[-2:]
    if earlier.values is None or last.values is None or set(earlier.values) <= set(last.values):
        return []
    unpacks = path.all(Unpack)
    is_missed = any(unpack.needed > unpack.saved for unpack in unpacks)
    # Reading the same items twice under different names expects one set from each call.
    is_read_twice = len({tuple(unpack.names) for unpack in unpacks if unpack.names}) > 1
    return [last] if is_missed or is_read_twice else []
