"""The Function has no backward.

Its result joins the graph all the same, and the first backward to reach it raises. This is a
warning if a method has nearly that name, or if the file applies the Function and runs a backward;
if it only applies it, a note. Base classes, Functions for export, and those whose outputs are not
differentiable are not reported. Defining both `backward` and `vjp` raises too.

Bad:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backwards(ctx, grad):
        return 2 * grad
```

Good:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad
```
"""

from __future__ import annotations

import difflib
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.model import FunctionModel, Path
from gradlint.static.source import facts
from gradlint.static.source.discover import name_site

RULE = Rule("GL410", "no-backward", Severity.WARNING, __doc__)

_NOT_DIFFERENTIABLE = ("gt", "ge", "lt", "le", "eq", "ne", "bool", "trunc", "argmax", "argmin")


def check(function: FunctionModel) -> Iterator[Finding]:
    definition = function.definition
    if definition.is_op or not definition.is_complete or definition.forward is None:
        return
    defined = [name for name in ("backward", "vjp") if definition.defines(name)]
    if len(defined) == 2:
        yield _report(function, "both `backward` and `vjp` are defined", Severity.WARNING)
    scope = definition.scope
    if defined or definition.defines("symbolic") or definition.defines("jvp"):
        return
    if facts.file_assigns(scope, "backward") or not any(map(_is_differentiable, function.paths)):
        return
    if similar := difflib.get_close_matches("backward", definition.scope.bindings, 1, 0.85):
        yield _report(function, f"there is no `backward`, only `{similar[0]}`", Severity.WARNING)
    elif definition.call_sites:
        is_known = all(value.is_tensor for path in function.paths for value in path.output_values)
        may_cut = any(facts.file_uses(scope, name) for name in ("no_grad", "detach"))
        trains = is_known and facts.file_calls(scope, "backward") and not may_cut
        yield _report(
            function, "there is no `backward`", Severity.WARNING if trains else Severity.NOTE
        )


def _is_differentiable(path: Path) -> bool:
    return any(
        value.term.sources
        and value.term.op not in _NOT_DIFFERENTIABLE
        and not path.is_marked("mark_non_differentiable", value)
        for value in path.output_values
    )


def _report(function: FunctionModel, message: str, severity: Severity) -> Finding:
    return RULE.finding(
        message,
        subject=function.name,
        location=name_site(function.definition.scope).location,
        impact="a backward that reaches this Function raises",
        help="define one `backward`, or pass the outputs to `ctx.mark_non_differentiable`",
        severity=severity,
    )
