"""Backward's parameters do not match forward's outputs.

Backward is passed one gradient for each output, also for those that are not tensors or not
differentiable. It is reported only if no path through forward returns a number that fits.

Bad:

```python
class Peak(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square(), x.argmax()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * x * grad
```

Good:

```python
class Peak(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square(), x.argmax()

    @staticmethod
    def backward(ctx, grad, _):
        (x,) = ctx.saved_tensors
        return 2 * x * grad
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.output.text import counted
from gradlint.static.events import Unpack
from gradlint.static.model import FunctionModel
from gradlint.static.source.discover import decorators_of, name_site
from gradlint.static.terms import subterms
from gradlint.static.values import Items, Value

RULE = Rule("GL405", "backward-parameter-count", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    backward = function.definition.backward
    results = [path.outputs for path in function.paths if path.outputs]
    if not backward or not results or not function.is_exhaustive:
        return
    # Backward's body is not followed if a decorator may change its arguments, or they are boxed.
    if not any(path.gradients or path.all(Unpack) for path in function.paths):
        return
    assert isinstance(backward.node, ast.FunctionDef)
    parameters = backward.node.args
    most = len(parameters.posonlyargs + parameters.args) - 1
    most -= "classmethod" in decorators_of(backward)
    fewest = most - len(parameters.defaults)
    for result in results:
        count = len(result.slots or ())
        if not count or not _is_countable(result.value):
            return
        if fewest <= count and (count <= most or parameters.vararg):
            return
    returned = [results[-1].site] if results[-1].site else []
    yield RULE.finding(
        f"backward takes {counted(max(most, 0), 'gradient')}, "
        f"but forward returns {counted(count, 'output')}",
        subject=function.name,
        location=name_site(backward).location,
        related=[Related(site.location, "forward returns this") for site in returned],
        evidence={"outputs": count, "parameters": most},
        impact="backward raises TypeError",
        help="give backward ctx, and then one parameter for each output",
    )


def _is_countable(result: Value) -> bool:
    """A tuple or a tensor. Unknown code may return either, and tuples can be added too."""
    if isinstance(result, Items) or result.is_tensor:
        return True
    is_arithmetic = result.born.op in ("add", "sub", "mul", "div", "pow", "neg", "matmul")
    return is_arithmetic and all(term.op != "opaque" for term in subterms([result.born]))
