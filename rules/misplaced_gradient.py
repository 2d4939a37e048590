"""Backward returns a gradient in another input's slot.

Gradients are matched to inputs by position alone. If the shapes agree, or one of the two is None,
nothing raises. This is an error if the gradient is shown to be the other input's derivative, and a
warning if its name, such as `grad_bias` or `dk`, says so.

Bad:

```python
class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, shift):
        ctx.save_for_backward(x, gain)
        return x * gain + shift

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * gain, grad, grad * x
```

Good:

```python
class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, shift):
        ctx.save_for_backward(x, gain)
        return x * gain + shift

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * gain, grad * x, grad
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core import conventions
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.model import FunctionModel, Returned
from gradlint.static.source.module import SyntaxSite

RULE = Rule("GL105", "misplaced-gradient", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    for verdict in function.verdicts:
        if verdict.belongs_to is not None:
            yield _report(function, verdict.site, verdict.problem.slot, verdict.belongs_to, None)
            return
    judged = {verdict.problem.slot for verdict in function.verdicts if not verdict.kind}
    for result in (path.gradients for path in function.paths if path.gradients):
        for slot, owner in _misnamed(function, result):
            if slot not in judged:
                yield _report(function, result.site_of(slot), slot, owner, Severity.WARNING)
                return


def _report(
    function: FunctionModel, site: SyntaxSite, slot: int, owner: int, severity: Severity | None
) -> Finding:
    name = function.inputs[owner].name
    return RULE.finding(
        f"the gradient of `{name}` is returned in the slot of `{function.inputs[slot].name}`",
        subject=function.name,
        location=site.location,
        related=[Related(function.inputs[owner].site.location, f"input {owner}")],
        evidence={"input": name, "slot": slot, "expected_slot": owner},
        impact=f"`{name}` gets another input's gradient, or none",
        help="return the gradients in the order of forward's parameters",
        severity=severity,
    )


def _misnamed(function: FunctionModel, result: Returned) -> Iterator[tuple[int, int]]:
    """Each slot whose name fits another input, whose own slot holds None or is misnamed too."""
    slots = result.slots or []
    if not result.site or len(getattr(result.site.node, "elements", ())) != len(slots):
        return
    inputs = [each.name.strip("_").lower() for each in function.inputs]
    owners = [_owner(result.site_of(slot), inputs, slot) for slot in range(len(slots))]
    for slot, owner in enumerate(owners[: len(inputs)]):
        if owner is None or owner == slot or owner >= len(slots) or slots[slot].is_none:
            continue
        is_literal_none = getattr(result.site_of(owner).node, "value", None) == "None"
        if is_literal_none or owners[owner] not in (None, owner):
            yield slot, owner


def _owner(site: SyntaxSite, inputs: list[str], slot: int) -> int | None:
    """The input that the name in `dx` or `dx.to(dtype)` stands for."""
    node: object = site.node
    while not isinstance(node, str | None):
        node = getattr(node, "func", None) or getattr(node, "value", None)
    name = (node or "").strip("_").lower()
    stems = conventions.differentiated_names(name)
    if slot < len(inputs) and (inputs[slot] in stems or name in conventions.INCOMING_GRADIENTS):
        return slot
    return next((inputs.index(stem) for stem in stems if stem in inputs), None)
