"""Backward writes into a tensor that forward kept for it.

If that is an input, an output, or held by an input, the caller and other nodes see the change. If
it is an attribute of ctx, a second backward through the same graph silently starts from the changed
values. A saved intermediate gets a note, as autograd then refuses the second backward, unless the
file retains a graph. So does a buffer that backward fills from the gradient, and a write that the
caller asks for with an `inplace` option. A write that backward undoes is not reported.

Bad:

```python
class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return y.mul_(grad)
```

Good:

```python
class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return y * grad
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core import conventions
from gradlint.core.findings import Finding, Severity
from gradlint.static.events import AttributeSet, Mark, Phase, Write
from gradlint.static.model import FunctionModel, Path
from gradlint.static.source import facts
from gradlint.static.undoing import lasting
from gradlint.static.values import Sharing

RULE = Rule("GL303", "write-to-saved-tensor", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    reported: set[object] = set()
    for path in function.paths:
        for write in lasting(path.writes(Phase.BACKWARD)):
            target = write.target.base
            harm = _harm(function, path, write)
            if harm is None or not reported.isdisjoint((target.born, write.site)):
                continue
            reported |= {target.born, write.site}
            what, impact, severity = harm
            message = f"backward writes into {what}, by {write.described}"
            if severity is not Severity.NOTE and (option := _in_place_option(function, path)):
                severity = Severity.NOTE
                message += f" (harmless if the caller gives the tensor up by passing `{option}`)"
            yield RULE.finding(
                message,
                subject=function.name,
                location=write.site.location,
                related=write.in_helper,
                evidence={"write": write.how},
                impact=impact,
                help="compute out of place, or `clone()` the tensor first",
                severity=severity,
            )


def _in_place_option(function: FunctionModel, path: Path) -> str | None:
    """The option such as `inplace` that is set on this path. With `mark_dirty`, such an option is
    about forward's write instead."""
    if any(mark.method == "mark_dirty" for mark in path.all(Mark)):
        return None
    pairs = zip(function.inputs, path.inputs, strict=True)
    chosen = [each.name for each, value in pairs if path.decisions.get(value.born)]
    return next((name for name in chosen if name in conventions.IN_PLACE_OPTIONS), None)


def _harm(function: FunctionModel, path: Path, write: Write) -> tuple[str, str, Severity] | None:
    target, shared = write.target.base, "whatever else uses it sees the changed values"
    # Neither a buffer that is filled nor an accumulator is meant to keep its values.
    rescales = write.content.op in ("mul", "div", "neg", "pow", "reciprocal", "exp", "sqrt")
    if target.born.op == "attribute" and target.born.sources:
        is_state = rescales and not write.content.depends_on("grad")
        is_own = target.born.data in conventions.GRADIENT_ATTRIBUTES or target.born.depends_on(
            "grad"
        )
        held = f"`{target.born.data}` of an input"
        return (held, shared, Severity.WARNING) if is_state and not is_own else None
    kept = [value for value in path.kept() if value.base is target]
    if all(value.sharing is Sharing.UNKNOWN for value in kept):
        return None
    if (index := target.input_index) is not None:
        is_buffer = not function.gets_gradient(index)
        # A frozen input is often stored in a narrower type, so that a cast does copy it.
        if is_buffer and (not target.is_tensor or write.target.sharing is Sharing.MAYBE):
            return None
        severity = Severity.NOTE if is_buffer and not rescales else Severity.WARNING
        return f"the input `{function.inputs[index].name}`", shared, severity
    if any(output.base is target for output in path.output_values):
        return "forward's output", shared, Severity.WARNING
    if any(value in path.saved for value in kept):
        retains = facts.file_passes_true(function.definition.scope, "retain_graph")
        severity = Severity.WARNING if retains else Severity.NOTE
        return "a saved tensor", "a second backward through the graph fails", severity
    # A backward that clears attributes of ctx expects to run only once.
    if rescales and write.how != "out=" and not path.all(AttributeSet, Phase.BACKWARD):
        return "a tensor kept on ctx", "a second backward is silently wrong", Severity.WARNING
    return None
