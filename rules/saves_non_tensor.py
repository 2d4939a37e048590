"""`ctx.save_for_backward` is passed something that is neither a tensor nor None.

`apply` then raises whenever a graph is recorded. Numbers, shapes and lists belong on ctx as
attributes. gradlint knows an input to be no tensor from a literal in an `.apply` call in the same
file.

Bad:

```python
class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.shape)
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        (shape,) = ctx.saved_tensors
        return grad.expand(shape)
```

Good:

```python
class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape)
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.findings import Finding, Severity
from gradlint.static.events import Save
from gradlint.static.model import FunctionModel, Path
from gradlint.static.terms import subterms
from gradlint.static.values import Items, Value

RULE = Rule("GL211", "saves-non-tensor", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    def faulty(path: Path) -> list[Save]:
        return path.all(Save)[-1:] if _positions(function, path) else []

    for save, path, severity in function.faults(faulty):
        position = _positions(function, path)[0]
        name = save.names[position]
        yield RULE.finding(
            (f"`{name}`" if name else f"argument {position + 1}")
            + " is saved, but is not a tensor",
            subject=function.name,
            location=save.site.location,
            evidence={"position": position},
            impact="`apply` raises TypeError",
            help="keep it as an attribute of ctx; spread a list of tensors with `*`",
            severity=severity,
        )


def _positions(function: FunctionModel, path: Path) -> list[int]:
    return [at for at, value in enumerate(path.saved) if _is_no_tensor(function, path, value)]


def _is_no_tensor(function: FunctionModel, path: Path, value: Value) -> bool:
    if value.born.op != "input":
        is_metadata = value.born.op in ("shape", "size", "dim", "numel", "len", "metadata")
        return is_metadata or isinstance(value, Items) or (value.is_const and not value.is_none)
    # A condition on the input may have told tensors from numbers.
    if value.born in set(subterms(path.decisions)):
        return False
    slot = value.born.data
    passed = [
        call.argument(slot, function.inputs[slot].name) for call in function.definition.call_sites
    ]
    return any(isinstance(each, ast.Constant) and each.value is not None for each in passed)
