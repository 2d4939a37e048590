"""The Function is written in the instance style that torch has removed.

Calling an instance raises, and under `.apply` the first parameter is a fresh ctx that `__init__`
never saw. A missing `@staticmethod` alone does no harm, and is not reported.

Bad:

```python
class Scale(torch.autograd.Function):
    def __init__(self, gain=2.0):
        self.gain = gain

    def forward(self, x):
        return x * self.gain

    def backward(self, grad):
        return grad * self.gain
```

Good:

```python
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gain, None
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.model import FunctionModel
from gradlint.static.source import facts
from gradlint.static.source.discover import CallSite, name_site
from gradlint.static.source.scope import Scope, dotted_name

RULE = Rule("GL408", "instance-style", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    definition = function.definition
    if definition.is_op or not definition.is_complete or definition.forward is None:
        return
    if any(map(definition.defines, ("__call__", "__new__", "apply"))):
        return
    calls = [call for call in definition.instantiations if _is_called(call)]
    lost = [] if calls else _state_of_init(function)
    if calls or lost:
        yield RULE.finding(
            "an instance of this Function is called"
            if calls
            else f"forward reads `{lost[0]}`, which only `__init__` sets",
            subject=function.name,
            location=name_site(definition.scope).location,
            related=[Related(call.site.location, "the instance is made here") for call in calls],
            impact="the call raises",
            help=f"pass options as inputs of a static forward, and call `{function.name}.apply`",
        )


def _is_called(instance: CallSite) -> bool:
    """At once, or through the name or the attribute of `self` that it is assigned to."""
    names = [
        dotted_name(statement.targets[0]) or ""
        for statement in instance.scope.statements
        if isinstance(statement, ast.Assign) and statement.value is instance.call
    ]
    on_self = any(name.startswith("self.") for name in names)
    region = (on_self and instance.scope.parent) or instance.scope
    callees = [node.func for node in ast.walk(region.node) if isinstance(node, ast.Call)]
    return any(callee is instance.call or dotted_name(callee) in names for callee in callees)


def _state_of_init(function: FunctionModel) -> list[str]:
    scope, forward = function.definition.scope, function.definition.forward
    initialiser = "__init__" in scope.bindings and scope.module.project.member(scope, "__init__")
    if forward is None or not isinstance(initialiser, Scope) or function.definition.is_split:
        return []
    read, assigned = (facts.own_attributes(forward, kind) for kind in (ast.Load, ast.Store))
    names = facts.own_attributes(initialiser, ast.Store)
    return [name for name in names if name in read and name not in assigned]
