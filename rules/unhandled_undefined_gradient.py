"""Backward does not handle an incoming gradient that may be None.

After `ctx.set_materialize_grads(False)`, an output that does not reach the loss gets None in place
of zeros. Backward must test each gradient before it computes with it, and must still pass on the
others. The fault stays hidden for as long as callers use every output, so it is a note where
the Function is private to its file, and no caller there parts the outputs.

Bad:

```python
class SinCos(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return x.sin(), x.cos()

    @staticmethod
    def backward(ctx, d_sin, d_cos):
        (x,) = ctx.saved_tensors
        return d_sin * x.cos() - d_cos * x.sin()
```

Good:

```python
class SinCos(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return x.sin(), x.cos()

    @staticmethod
    def backward(ctx, d_sin, d_cos):
        (x,) = ctx.saved_tensors
        total = torch.zeros_like(x)
        if d_sin is not None:
            total += d_sin * x.cos()
        if d_cos is not None:
            total -= d_cos * x.sin()
        return total
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.events import (
    KeepUndefined,
    NoneUse,
    Phase,
)
from gradlint.static.model import FunctionModel, Path
from gradlint.static.source.callers import uses_outputs_together
from gradlint.static.source.module import SyntaxSite
from gradlint.static.terms import subterms
from gradlint.static.values import Value

RULE = Rule("GL402", "unhandled-undefined-gradient", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    paths = [path for path in function.paths if path.all(KeepUndefined)]
    results = [path.gradients for path in paths if path.gradients]
    used = {index for result in results for index in result.term.depends_on("grad")}
    reported: set[int | SyntaxSite] = set()
    for path in paths:
        for index, site, problem, impact in (*_uses(path, used), *_drops(path, used)):
            if reported.isdisjoint((index, site)):
                reported |= {index, site}
                is_latent = uses_outputs_together(function.definition, used)
                yield RULE.finding(
                    problem,
                    subject=function.name,
                    location=site.location,
                    related=[
                        Related(path.all(KeepUndefined)[0].site.location, "unused outputs get None")
                    ],
                    evidence={"output": index},
                    impact=f"{impact} as soon as a caller leaves an output out of the loss",
                    help="replace a None with zeros, or skip only the term that it belongs to",
                    severity=Severity.NOTE if is_latent else None,
                )


def _uses(path: Path, used: set[int]) -> Iterator[tuple[int, SyntaxSite, str, str]]:
    """Computing with a gradient that may be None while another one keeps backward running."""
    for use in path.all(NoneUse, Phase.BACKWARD):
        if use.value not in path.incoming or _is_tested_somehow(path, use.value):
            continue
        index = use.value.born.data
        is_one_of_many = path.has_star_incoming and use.value is path.incoming[-1]
        if is_one_of_many or any(other != index for other in _live(path) & used):
            which = "an incoming gradient" if is_one_of_many else f"the gradient of output {index}"
            yield index, use.site, f"{which} may be None here", "backward raises"


def _drops(path: Path, used: set[int]) -> Iterator[tuple[int, SyntaxSite, str, str]]:
    """Giving up because one gradient is None, while another may still be there."""
    result = path.gradients
    undefined = [index for index, value in enumerate(path.incoming) if path.is_none(value)]
    if not result or not result.site or not undefined or not result.slots:
        return
    if not all(slot.is_none for slot in result.slots):
        return
    if any(term.op != "is_none" or term.args[0].op != "grad" for term in path.decisions):
        return
    for index in sorted(_live(path) & used)[:1]:
        problem = (
            f"the gradient of output {index} is dropped when that of output {undefined[0]} is None"
        )
        yield undefined[0], result.site, problem, "the inputs silently get no gradient"


def _live(path: Path) -> set[int]:
    """The outputs whose gradient may be defined on this path."""
    slots = (path.outputs.slots if path.outputs else None) or []
    constant = {
        index
        for index, output in enumerate(slots)
        if output.is_const or path.is_marked("mark_non_differentiable", output)
    }
    return {
        index for index, value in enumerate(path.incoming) if not path.is_none(value)
    } - constant


def _is_tested_somehow(path: Path, gradient: Value) -> bool:
    """Whether a condition that is not understood, such as `torch.is_tensor(grad)`, looks at it."""
    unread = [term for term in path.decisions if term.op in ("opaque", "is_tensor", "grad")]
    return gradient.born in set(subterms(unread))
