"""The gradient is not the derivative, in a way that is usually deliberate.

These shapes get this note in place of an error: a step function, quantiser or clamp with a
pass-through or smooth backward; an identity forward whose backward scales, reverses or clips; an
epsilon that guards only one of the two; auxiliary outputs that count as constants; a gradient in a
tangent space, which is one component short.

Declare `# gradlint: surrogate` on the class to say that it is meant, or
`# gradlint: scale=-1` to have a factor verified.

Bad:

```python
class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad
```

Good:

```python
class Round(torch.autograd.Function):  # gradlint: surrogate
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.model import FunctionModel

RULE = Rule("GL103", "undeclared-surrogate", Severity.NOTE, __doc__)

_SHAPES = {
    "step": "forward is a step function or quantiser, and backward lets a gradient through",
    "clamp": "backward lets a gradient through where forward is flat",
    "identity": "forward is the identity, and backward changes the gradient",
    "epsilon": "it is the derivative only if an epsilon is negligible",
    "tangent": "backward leaves out the last component, as for a gradient in a tangent space",
    "auxiliary": "it is the derivative only if forward's auxiliary outputs count as constants",
}


def check(function: FunctionModel) -> Iterator[Finding]:
    verdict = next((verdict for verdict in function.verdicts if verdict.kind), None)
    if verdict is None or verdict.kind is None:
        return
    factor, shape, declaration = verdict.factor, _SHAPES[verdict.kind], "surrogate"
    evidence: dict[str, object] = {"kind": verdict.kind, "input": verdict.input_name}
    if factor and verdict.kind == "identity":
        shape = f"forward is the identity, and backward returns {factor} times the gradient"
        shape += factor.legend
        evidence["factor"] = str(factor) if factor.powers else factor.number
        declaration = declaration if factor.powers else f"scale={factor}"
    yield RULE.finding(
        f"`{verdict.input_name}` gets a surrogate gradient: {shape}",
        subject=function.name,
        location=verdict.site.location,
        evidence=evidence | {"declaration": declaration},
        help=f"if this is meant, declare `# gradlint: {declaration}` on the class",
    )
