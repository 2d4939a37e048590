"""Forward returns an input or a view, and a caller in the same file changes the result in place.

autograd would have to bypass the custom backward to follow that change, so it raises.

Bad:

```python
class Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


def run(x):
    y = Tap.apply(x)
    y += 1
    return y
```

Good:

```python
class Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


def run(x):
    y = Tap.apply(x)
    y += 1
    return y
```
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.events import Mark
from gradlint.static.model import FunctionModel, Path
from gradlint.static.source.discover import CallSite
from gradlint.static.source.scope import dotted_name

RULE = Rule("GL308", "returned-view-overwritten", Severity.ERROR, __doc__)

_IN_PLACE = re.compile(r"(?!requires_grad|detach|share_memory)[a-z]\w*[^_]_")


def check(function: FunctionModel) -> Iterator[Finding]:
    results = [path.outputs for path in function.paths if path.outputs and _returns_view(path)]
    if not results or len(results) < len(function.paths) or not function.gets_gradient(0):
        return
    for call in function.definition.call_sites:
        if write := _write_after(call):
            yield RULE.finding(
                "forward returns an input or a view, which a caller changes in place",
                subject=function.name,
                location=results[0].site_of(0).location,
                related=[
                    Related(call.site.location, f"the result is changed on line {write.lineno}")
                ],
                impact="the in-place change raises",
                help="return a `clone()`, or compute out of place in the caller",
            )
            return


def _returns_view(path: Path) -> bool:
    value, *others = path.output_values
    is_plain = not others and not path.all(Mark) and not path.ctx_escapes
    return is_plain and (value.is_view or value in path.inputs)


def _write_after(call: CallSite) -> ast.stmt | None:
    """The call's own statement, or the next one of its block to mention the result."""
    block = call.scope.node.body
    for index, statement in enumerate(block):
        if not statement.lineno <= call.call.lineno <= (statement.end_lineno or 0):
            continue
        if any(target is call.call for target in _written(statement)):
            return statement
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=call.call):
                for later in block[index + 1 :]:
                    if name in map(dotted_name, ast.walk(later)):
                        return later if name in map(dotted_name, _written(later)) else None
    return None


def _written(statement: ast.stmt) -> Iterator[ast.expr]:
    is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr | ast.Return)
    for node in ast.walk(statement) if is_simple else ():
        match node:
            case ast.AugAssign(target=target) | ast.Subscript(value=target, ctx=ast.Store()):
                yield target
            case ast.Call(func=ast.Attribute(value=target, attr=name)) if _IN_PLACE.fullmatch(name):
                yield from (target, *node.args[: dotted_name(target) in ("torch", "F")])
            case ast.Call(args=[target, *_]) if "inplace=True" in map(ast.unparse, node.keywords):
                yield target
