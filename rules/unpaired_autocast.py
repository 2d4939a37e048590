"""Only one of `custom_fwd` and `custom_bwd` is used.

`custom_bwd` reads the autocast state that `custom_fwd` leaves on ctx, and raises without it. With
`custom_fwd` alone, backward runs outside autocast: that is a warning if it multiplies matrices that
forward may have run in half precision, and otherwise a note.

Bad:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        return 2 * grad
```

Good:

```python
class Double(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        return 2 * grad
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.conventions import AUTOCAST_FUNCTIONS
from gradlint.core.findings import Finding, Severity
from gradlint.static.model import FunctionModel
from gradlint.static.source import facts
from gradlint.static.source.discover import decorators_of, name_site
from gradlint.static.source.scope import Scope
from gradlint.static.terms import subterms

RULE = Rule("GL409", "unpaired-autocast", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    definition = function.definition
    forward, backward = decorators_of(definition.forward), decorators_of(definition.backward)
    has_forward = any(name.endswith("custom_fwd") for name in forward)
    if has_forward == any(name.endswith("custom_bwd") for name in backward):
        return
    # A finished path shows that no other decorator can have done the missing one's work.
    if not function.finished_paths or not definition.forward or not definition.backward:
        return
    if facts.file_attributes(definition.scope, "_fwd_used_autocast"):
        return
    if not has_forward and not any(name in AUTOCAST_FUNCTIONS for name in forward):
        yield RULE.finding(
            "backward has `custom_bwd`, but forward lacks `custom_fwd`",
            subject=function.name,
            location=name_site(definition.forward).location,
            impact="backward raises AttributeError",
            help="decorate forward with `torch.amp.custom_fwd`",
        )
    elif has_forward and not _casts_inputs(definition.forward):
        restores = facts.calls_any(definition.backward, AUTOCAST_FUNCTIONS)
        if restores or any(name in AUTOCAST_FUNCTIONS for name in backward):
            return
        mixes = _multiplies_uncast_input(function)
        yield RULE.finding(
            "forward has `custom_fwd`, but backward lacks `custom_bwd`",
            subject=function.name,
            location=name_site(definition.backward).location,
            impact="backward runs outside autocast, where mixed precisions raise",
            help="decorate backward with `torch.amp.custom_bwd`",
            severity=Severity.WARNING if mixes else Severity.NOTE,
        )


def _casts_inputs(forward: Scope) -> bool:
    calls = [d for d in getattr(forward.node, "decorator_list", ()) if isinstance(d, ast.Call)]
    return any(keyword.arg == "cast_inputs" for call in calls for keyword in call.keywords)


def _multiplies_uncast_input(function: FunctionModel) -> bool:
    results = [path.gradients.term for path in function.paths if path.gradients]
    products = [term for term in subterms(results) if term.op in ("matmul", "mm", "bmm", "linear")]
    return any(all(each.op != "same" for each in subterms([term])) for term in products)
