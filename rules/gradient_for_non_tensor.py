"""Backward returns something other than None for an input that is not a tensor.

autograd raises on that, and also on a plain number in any slot, even 0. gradlint knows an input to
be no tensor from a literal in an `.apply` call in the same file. It warns where forward allows the
input to be None, but backward returns a tensor for it regardless.

Bad:

```python
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gain, 0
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

import ast
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.events import NoneUse
from gradlint.static.model import FunctionModel, Path

RULE = Rule("GL404", "gradient-for-non-tensor", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    # A path that computes with None never gets as far as returning.
    paths = [path for path in function.finished_paths if not path.all(NoneUse)]
    for slot, declared in enumerate(function.inputs):
        if fault := _fault(function, paths, slot):
            path, problem, related, severity = fault
            assert path.gradients
            yield RULE.finding(
                f"backward returns {problem.format(declared.name)}",
                subject=function.name,
                location=path.gradients.site_of(slot).location,
                related=related,
                evidence={"input": declared.name},
                impact="backward raises",
                help="return None in this slot whenever the input is not a tensor",
                severity=severity,
            )


def _fault(
    function: FunctionModel, paths: list[Path], slot: int
) -> tuple[Path, str, list[Related], Severity] | None:
    tensors = []
    for path in paths:
        gradient = path.gradient(slot)
        if gradient and gradient.is_const and (path.is_plausible or len(paths) == 1):
            return path, "a plain value, not a tensor or None, for `{}`", [], Severity.ERROR
        if gradient and gradient.is_surely_tensor and not path.needs_grad(slot):
            tensors.append(path)
    if tensors and len(tensors) == len(function.paths) and function.is_exhaustive:
        for call in function.definition.call_sites:
            argument = call.argument(slot, function.inputs[slot].name)
            if isinstance(argument, ast.Constant):
                related = [Related(call.site.location, f"this call passes {argument.value!r}")]
                return tensors[0], "a tensor for `{}`, which is not one", related, Severity.ERROR
    for path in tensors:
        if path.is_plausible and path.is_none(path.inputs[slot]):
            return path, "a tensor for `{}` even when it is None", [], Severity.WARNING
    return None
