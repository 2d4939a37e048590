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

import re
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.model import FunctionModel
from gradlint.static.source.discover import decorators_of, name_site, source_of
from gradlint.static.terms import subterms

RULE = Rule("GL409", "unpaired-autocast", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    definition = function.definition
    text = definition.scope.module.text
    if "custom_" not in text or "_fwd_used_autocast" in text:
        return
    # A finished path shows that no other decorator can have done the missing one's work.
    if not function.finished_paths or not definition.forward or not definition.backward:
        return
    forward, backward = (
        " ".join(decorators_of(each)) for each in (definition.forward, definition.backward)
    )
    if "custom_bwd" in backward and not re.search("custom_fwd|autocast", forward):
        yield RULE.finding(
            "backward has `custom_bwd`, but forward lacks `custom_fwd`",
            subject=function.name,
            location=name_site(definition.forward).location,
            impact="backward raises AttributeError",
            help="decorate forward with `torch.amp.custom_fwd`",
        )
    elif "custom_fwd" in forward and "cast_inputs" not in forward:
        if re.search("custom_bwd|autocast", backward + source_of(definition.backward)):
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


def _multiplies_uncast_input(function: FunctionModel) -> bool:
    results = [path.gradients.term for path in function.paths if path.gradients]
    products = [term for term in subterms(results) if term.op in ("matmul", "mm", "bmm", "linear")]
    return any(all(each.op != "same" for each in subterms([term])) for term in products)
