"""Backward returns fewer gradients than forward has inputs.

It must return one value for each argument of `apply`, with None for those that need no gradient,
or autograd raises. Surplus trailing Nones are fine. Where forward takes ctx and has defaults, the
count follows the `.apply` calls in the same file; with `setup_context`, defaults always count.
With `*inputs`, a computed tuple is counted if its length follows from theirs.

Bad:

```python
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gain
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

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.output.text import counted
from gradlint.static.model import FunctionModel

RULE = Rule("GL401", "too-few-gradients", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    definition, paths = function.definition, function.finished_paths
    results = [path.gradients for path in paths if path.gradients]
    # A backward that returns nothing at all is a placeholder that is not meant to run.
    if all(result.value.is_none for result in results):
        return
    # So is the bare pass-through of a Function that is there for its ONNX `symbolic`.
    if definition.defines("symbolic") and all(each.value.term.op == "grad" for each in results):
        return
    yield from _short_of_star_inputs(function)
    fills_defaults = definition.is_split and not definition.is_op
    required = sum(fills_defaults or not each.has_default for each in function.inputs)
    counts = [None if result.slots is None else len(result.slots) for result in results]
    most = None if None in counts else max(count or 0 for count in counts)

    related = []
    may_take_more = function.has_star_inputs or len(function.inputs) > (most or 0)
    if most is not None and most >= required and may_take_more and function.is_exhaustive:
        # A call's arguments choose the path, so it is at fault only if no path returns enough.
        for call in definition.call_sites:
            if call.count and call.count > max(most, required):
                required = call.count
                related = [Related(call.site.location, f"this call passes {required} arguments")]

    for path, result, count in zip(paths, results, counts, strict=True):
        if count is None or count >= required or result.site is None:
            continue
        on_every_path = most is not None and most < required
        elements = getattr(result.site.node, "elements", None)
        is_literal = elements is not None and len(elements) == count
        if not (on_every_path or is_literal or path.is_plausible):
            continue
        missing = ", ".join(f"`{each.name}`" for each in function.inputs[count:required])
        first = function.inputs[count : count + 1]
        yield RULE.finding(
            f"backward returns {counted(count, 'gradient')} for {counted(required, 'input')}",
            subject=function.name,
            location=result.site.location,
            related=related or [Related(each.site.location, "gets no value") for each in first],
            evidence={"returned": count, "required": required},
            impact="backward raises",
            help=f"return a gradient or None for {missing or 'every argument'} too",
        )


def _short_of_star_inputs(function: FunctionModel) -> Iterator[Finding]:
    named = len(function.inputs)
    results = {path: path.gradients for path in function.paths if path.gradients}
    surpluses = {path: result.value.surplus for path, result in results.items()}
    short = {path: each for path, each in surpluses.items() if each is not None and each < named}
    for path, surplus in short.items():
        site = results[path].site
        if site and (len(short) == len(results) or path.is_plausible):
            yield RULE.finding(
                f"backward returns {counted(named - surplus, 'gradient')} too few: forward has "
                f"{counted(named, 'input')} before the starred ones",
                subject=function.name,
                location=site.location,
                evidence={"missing": named - surplus},
                impact="backward raises",
                help="return a gradient or None for each named input, and then for the starred",
            )
