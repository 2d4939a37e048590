"""A gradient is computed only if another input needs one.

`ctx.needs_input_grad` has one flag for each argument of `apply`, in order. With the wrong index all
is well while every input trains; freeze one, and another silently stops. An index past the last
input raises, and is an error.

Bad:

```python
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        grad_a = grad * b if ctx.needs_input_grad[0] else None
        grad_b = grad * a if ctx.needs_input_grad[0] else None
        return grad_a, grad_b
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
        grad_a = grad * b if ctx.needs_input_grad[0] else None
        grad_b = grad * a if ctx.needs_input_grad[1] else None
        return grad_a, grad_b
```
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.output.text import counted
from gradlint.static.events import NeedsGrad
from gradlint.static.model import FunctionModel

RULE = Rule("GL106", "wrong-needs-input-grad", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    count = len(function.inputs)
    reads = {read.site: read for path in function.paths for read in path.all(NeedsGrad)}
    for read in reads.values():
        if read.index >= count and not function.has_star_inputs and read.site == read.origin:
            yield RULE.finding(
                f"`needs_input_grad[{read.index}]` is read, with only {counted(count, 'input')}",
                subject=function.name,
                location=read.site.location,
                evidence={"index": read.index},
                impact=f"{read.phase.value} raises IndexError",
                help="count forward's inputs from 0, without ctx",
                severity=Severity.ERROR,
            )
    for slot in range(count if reads else 0):
        if guard := _foreign_guard(function, slot):
            name, other = function.inputs[slot].name, function.inputs[guard.index].name
            yield RULE.finding(
                f"whether `{name}` gets its gradient depends on whether `{other}` needs one",
                subject=function.name,
                location=guard.site.location,
                evidence={"input": name, "index": guard.index, "expected_index": slot},
                impact=f"`{name}` silently stops training when `{other}` is frozen or unfrozen",
                help=f"test `ctx.needs_input_grad[{slot}]` for it",
            )


def _foreign_guard(function: FunctionModel, slot: int) -> NeedsGrad | None:
    """Finds two paths that differ only in what other inputs need, and of which one gives None."""
    giving = [path for path in function.finished_paths if path.gradient(slot)]
    for path, given in itertools.product(function.finished_paths, giving):
        slots = (path.gradients and path.gradients.slots) or []
        if slot >= len(slots) or not slots[slot].is_none or path.needs_grad(slot) is False:
            continue
        differing = [c for c, holds in path.decisions.items() if given.decisions.get(c) != holds]
        if len(differing) != 1 or differing[0].op != "needs_grad" or not differing[0].args:
            continue
        index = differing[0].args[0].data
        guards = [read for read in path.all(NeedsGrad) if read.index == index != slot]
        if guards and given.needs_grad(index) is not None:
            return guards[-1]
    return None
