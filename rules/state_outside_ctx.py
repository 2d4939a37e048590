"""Forward leaves state for backward on the class, in a global or on another object.

ctx belongs to one call, but those are shared by all. If the Function runs twice before the
backward, as with a shared layer or two batches in one loss, both backwards silently use the second
call's state. An object that each caller in the file makes for that one call is not shared.

Bad:

```python
class Sin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        Sin.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * Sin.slope
```

Good:

```python
class Sin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.events import AttributeRead, AttributeSet, Phase
from gradlint.static.model import FunctionModel, Path
from gradlint.static.source import facts
from gradlint.static.source.callers import is_made_for_each_call
from gradlint.static.source.module import Module
from gradlint.static.source.scope import Scope
from gradlint.static.terms import subterms
from gradlint.static.values import Context

RULE = Rule("GL208", "state-outside-ctx", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    reported = set()
    for path in function.finished_paths:
        reads = [r for r in path.all(AttributeRead, Phase.BACKWARD) if not _is_made_once(r)]
        for store in path.all(AttributeSet, Phase.FORWARD, Phase.SETUP):
            if isinstance(store.owner, Context) or store.site in reported:
                continue
            read = next(
                (
                    r
                    for r in reads
                    if r.value is store.value and r.owner.born.plain is store.owner.born.plain
                ),
                None,
            )
            place = read and _shared_place(function, store)
            if not read or not place or not _varies_by_call(path, store) or _is_cache(store):
                continue
            reported.add(store.site)
            yield RULE.finding(
                f"`{store.name}` is kept for backward {place}, where the next call overwrites it",
                subject=function.name,
                location=store.site.location,
                related=[Related(read.site.location, "backward reads it here")],
                evidence={"attribute": store.name},
                impact="after two calls, the first one's gradient is silently wrong",
                help="keep it on ctx; for a tensor, use `ctx.save_for_backward`",
            )


def _shared_place(function: FunctionModel, store: AttributeSet) -> str | None:
    """None if the owner may have been made for this call alone."""
    root = store.owner.born.plain
    while root.op == "attribute":
        root = root.args[0]
    if root.op == "input":
        name = function.inputs[root.data].name
        is_direct = root is store.owner.born.plain
        is_own = is_direct and is_made_for_each_call(function.definition, root.data, name)
        return None if is_own else f"on `{name}`"
    if isinstance(root.data, Scope):
        return None if "<locals>" in root.data.qualified_name else "on the class"
    return "in a global" if isinstance(root.data, ast.AST | Module) else None


def _varies_by_call(path: Path, store: AttributeSet) -> bool:
    """Computed from a tensor's values, or, on an owner that no caller picks, from any input."""
    owners = store.owner.born.depends_on("input")
    sources = store.value.born.plain.depends_on("input") - owners
    if not owners:
        return bool(sources) or any(
            term.op.startswith("rand") for term in subterms([store.value.born])
        )
    return any(path.gradient(index) for index in sources)


def _is_made_once(read: AttributeRead) -> bool:
    """The read only serves to create something shared, such as a buffer, when that is missing."""
    return any(guard.op == "is_none" and not guard.sources for guard in read.guards)


def _is_cache(store: AttributeSet) -> bool:
    """What is made only when it is missing is meant to be shared."""
    for module in {store.site.span.module, store.origin.span.module}:
        for _, node in facts.nodes_near(Scope(module, module.tree, None), store.name):
            match node:
                case ast.Compare(left=tested, ops=[ast.Is()], comparators=[ast.Constant(None)]):
                    if facts.last_name(tested) == store.name:
                        return True
    return False
