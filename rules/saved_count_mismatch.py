"""Backward unpacks more or fewer tensors than forward saved.

`ctx.saved_tensors` holds exactly the arguments of the last `ctx.save_for_backward` call, and is
empty if there was none. Unpacking any other number raises in the first backward. This is an error
if no save fits, and a warning if one that does not fit is reached through a plain option.

Bad:

```python
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * x * grad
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
from gradlint.output.text import counted
from gradlint.rules.save_replaced import replacing_saves
from gradlint.static.events import (
    Save,
    Unpack,
)
from gradlint.static.model import FunctionModel, Path

RULE = Rule("GL201", "saved-count-mismatch", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    for unpack, path, severity in function.faults(_misfits):
        if replacing_saves(path):
            continue
        saves = path.all(Save)
        needed = ("" if unpack.is_exact else "at least ") + counted(unpack.needed, "saved tensor")
        saved = f"saves {unpack.saved}" if saves else "never calls `save_for_backward`"
        related = [Related(save.site.location, "replaced by the next save") for save in saves[:-1]]
        related += [Related(save.site.location, f"saves {unpack.saved}") for save in saves[-1:]]
        yield RULE.finding(
            f"backward reads {needed}, but forward {saved}"
            + (" on some path" if severity is Severity.WARNING else ""),
            subject=function.name,
            location=unpack.site.location,
            related=related,
            evidence={"saved": unpack.saved, "unpacked": unpack.needed},
            impact="backward raises",
            help="pass every tensor that backward reads to one `ctx.save_for_backward` call",
            severity=severity,
        )


def _misfits(path: Path) -> list[Unpack]:
    return [unpack for unpack in path.all(Unpack) if not unpack.fits]
