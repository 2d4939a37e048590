"""Backward computes a value, and the next statement overwrites it unread.

The second statement was usually meant to go on from the first, and reads another variable by a
slip. The gradient then lacks that step. Only a result that is computed from backward's own tensors
is reported, and only if the statement that replaces it merely converts another variable.

Bad:

```python
class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.ldexp(x, torch.tensor(-1))

    @staticmethod
    def backward(ctx, grad):
        result = torch.div(grad, 2)
        result = grad.contiguous()
        return result
```

Good:

```python
class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.ldexp(x, torch.tensor(-1))

    @staticmethod
    def backward(ctx, grad):
        result = torch.div(grad, 2)
        result = result.contiguous()
        return result
```
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.interpreter.vocabulary import CASTS, SAME_VALUES
from gradlint.static.kernels.usage import Place
from gradlint.static.model import FunctionModel
from gradlint.static.source.facts import last_name
from gradlint.static.source.scope import Scope, dotted_name

RULE = Rule("GL112", "discarded-result", Severity.WARNING, __doc__)
_CONVERSIONS = CASTS | SAME_VALUES | {"tensor", "from_numpy", "Tensor"}
_ALLOCATIONS = ("zeros", "ones", "empty", "full", "new")


def check(function: FunctionModel) -> Iterator[Finding]:
    backward = function.definition.backward
    for first, second in _neighbours(backward) if backward else ():
        name = dotted_name(first.targets[0])
        if backward is None or name is None or name != dotted_name(second.targets[0]):
            continue
        reads = set(map(dotted_name, ast.walk(second.value)))
        source = _converted(second.value, backward)
        if name not in reads and source and _computes(first.value, backward):
            yield RULE.finding(
                f"`{name}` is computed, and then overwritten with `{source}` before it is read",
                subject=function.name,
                location=Place(backward, second).location,
                related=[Related(Place(backward, first).location, "this result is lost")],
                evidence={"name": name},
                impact="the gradient lacks the step that was computed",
                help=f"convert `{name}` here, not `{source}`, or remove the statement before",
            )


def _neighbours(method: Scope) -> Iterator[tuple[ast.Assign, ast.Assign]]:
    """The pairs of assignments that follow each other in one block."""
    for owner in (method.node, *method.statements):
        for block in (getattr(owner, "body", ()), getattr(owner, "orelse", ())):
            for first, second in itertools.pairwise(block):
                if isinstance(first, ast.Assign) and isinstance(second, ast.Assign):
                    yield first, second


def _converted(node: ast.expr, method: Scope) -> str | None:
    """The `x` of `x.float()` or `torch.as_tensor(x).cuda()`."""
    if not isinstance(node, ast.Call) or last_name(node) not in _CONVERSIONS:
        return None
    for inner in (getattr(node.func, "value", None), *node.args[:1]):
        if isinstance(inner, ast.Name) and inner.id in method.bindings:
            return inner.id
        if isinstance(inner, ast.Call):
            return _converted(inner, method)
    return None


def _computes(node: ast.expr, method: Scope) -> bool:
    """Whether the expression is more than a placeholder, an allocation or another conversion."""
    is_allocation = any(word in _ALLOCATIONS for word in last_name(node).split("_"))
    is_work = isinstance(node, ast.Call | ast.BinOp) and not last_name(node).endswith("_")
    reads_own = any(dotted_name(each) in method.bindings for each in ast.walk(node))
    return is_work and reads_own and not is_allocation and not _converted(node, method)
