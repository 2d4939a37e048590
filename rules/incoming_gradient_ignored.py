"""A gradient that backward returns does not depend on the incoming gradient.

The chain rule makes every gradient linear in the incoming one. Without it, the result is right only
if the output is the final loss, unscaled: loss weights, gradient accumulation and AMP's scaler all
break it. This is an error where gradlint can also derive the true gradient. An identity forward
that injects an auxiliary gradient is not reported.

Bad:

```python
class Energy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().sum()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * x
```

Good:

```python
class Energy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().sum()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * x * grad
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.events import AttributeSet, Phase
from gradlint.static.model import FunctionModel, Path
from gradlint.static.terms import Term, subterms

RULE = Rule("GL104", "incoming-gradient-ignored", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    if function.intent.surrogate:
        return
    for slot, declared in enumerate(function.inputs):
        paths = [path for path in function.finished_paths if path.gradient(slot)]
        ignoring = [path for path in paths if _ignores(path, slot)]
        if len(ignoring) < len(paths):
            ignoring = [path for path in ignoring if path.is_plausible]
        verdict = next((v for v in function.verdicts if v.problem.slot == slot), None)
        is_proven = bool(
            verdict and verdict.fails and not verdict.problem.gradient.depends_on("grad")
        )
        if verdict and is_proven:
            ignoring = [verdict.problem.path]
        elif verdict and verdict.kind:
            continue
        for path in ignoring[:1]:
            assert path.gradients
            yield RULE.finding(
                f"the gradient of `{declared.name}` does not depend on the incoming gradient",
                subject=function.name,
                location=path.gradients.site_of(slot).location,
                evidence={"input": declared.name, "declaration": "surrogate"},
                impact="it is wrong whenever the output is scaled, or is not the final loss",
                help="multiply by the incoming gradient, or declare `# gradlint: surrogate`",
                severity=Severity.ERROR if is_proven else None,
            )


def _ignores(path: Path, slot: int) -> bool:
    assert path.gradients and path.outputs
    gradient = path.gradients.terms[slot]
    if gradient.depends_on("grad") or not gradient.sources or path.ctx_escapes:
        return False
    # A test of the incoming gradient, such as for 1.0 or None, may make up for its absence.
    if any(term.op == "grad" for term in subterms(path.decisions)):
        return False
    computed = [
        v for v in path.output_values if v.born.plain.op != "same" and v.input_index is None
    ]
    if not any(slot in value.term.depends_on("input") for value in computed):
        return False
    if any(_is_zero(factor) for factor in _factors(gradient)):
        return False
    is_unknown = any(term.op in ("opaque", "attribute", "touched") for term in subterms([gradient]))
    return not (is_unknown and (path.hands_over_gradient or _stores_gradient(path)))


def _factors(product: Term) -> set[Term]:
    pending, seen = [product], set()
    while pending:
        term = pending.pop()
        if term not in seen:
            seen.add(term)
            pending += term.args if term.op in ("mul", "same", "neg") else ()
    return seen


def _is_zero(term: Term) -> bool:
    return term.op in ("zeros", "zeros_like", "new_zeros") or (term.op, term.data) == ("const", 0)


def _stores_gradient(path: Path) -> bool:
    stored = [store.value.term for store in path.all(AttributeSet, Phase.BACKWARD)]
    return any(term.depends_on("grad") for term in stored)
