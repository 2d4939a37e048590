"""Backward unpacks the saved tensors in another order than forward saved them.

If the tensors have the same shape, nothing raises, and each is used in the other's place. gradlint
goes by the names on both sides, and stays silent if it can show the gradients to be right anyway.

Bad:

```python
class Divide(torch.autograd.Function):
    @staticmethod
    def forward(ctx, top, bottom):
        ctx.save_for_backward(top, bottom)
        return divide_kernel(top, bottom)

    @staticmethod
    def backward(ctx, grad):
        bottom, top = ctx.saved_tensors
        return grad / bottom, -grad * top / bottom**2
```

Good:

```python
class Divide(torch.autograd.Function):
    @staticmethod
    def forward(ctx, top, bottom):
        ctx.save_for_backward(top, bottom)
        return divide_kernel(top, bottom)

    @staticmethod
    def backward(ctx, grad):
        top, bottom = ctx.saved_tensors
        return grad / bottom, -grad * top / bottom**2
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.events import (
    Save,
    Unpack,
)
from gradlint.static.model import FunctionModel, Path

RULE = Rule("GL202", "saved-order-mismatch", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    def misordered(path: Path) -> list[Unpack]:
        return [unpack for unpack in path.all(Unpack) if _swaps(function, path, unpack)]

    for unpack, path, _ in function.faults(misordered):
        verdicts = function.verdicts
        returned = sum(bool(path.gradient(slot)) for slot in range(len(function.inputs)))
        if len(verdicts) >= returned and not any(each.fails for each in verdicts) and verdicts:
            continue
        swaps = _swaps(function, path, unpack)
        yield RULE.finding(
            "the saved tensors are unpacked in another order: "
            + ", ".join(f"`{name}` receives `{saved}`" for name, saved in swaps.items()),
            subject=function.name,
            location=unpack.site.location,
            related=[Related(path.all(Save)[-1].site.location, "saved in this order")],
            evidence={"receives": swaps},
            impact="backward computes with the wrong tensors, silently if their shapes agree",
            help="unpack in the order of `save_for_backward`",
        )


def _swaps(function: FunctionModel, path: Path, unpack: Unpack) -> dict[str, str]:
    """Each name that receives a tensor saved under another of the unpacked names."""
    saves = path.all(Save)
    if not saves or not unpack.is_exact or not unpack.fits:
        return {}
    saved = [
        name or (function.inputs[value.born.data].name if value.born.op == "input" else None)
        for name, value in zip(saves[-1].names, saves[-1].values or (), strict=False)
    ]
    swaps = {
        name: original
        for name, original in zip(unpack.names, saved, strict=False)
        if name and original and name != original and saved.count(original) == 1
    }
    swaps = {name: old for name, old in swaps.items() if name in saved and old in unpack.names}
    return swaps if len(swaps) > 1 else {}
