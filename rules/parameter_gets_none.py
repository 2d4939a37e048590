"""Backward returns None for an input that a caller passes an `nn.Parameter` to.

The output depends on that input, but its gradient is silently dropped, so the parameter never
trains. gradlint goes by the `.apply` calls in the same file, and stays silent if the file freezes
parameters or backward accumulates gradients itself.

Bad:

```python
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * gain, None


def run(x):
    gain = torch.nn.Parameter(torch.ones_like(x))
    return Scale.apply(x, gain)
```

Good:

```python
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * gain, grad * x


def run(x):
    gain = torch.nn.Parameter(torch.ones_like(x))
    return Scale.apply(x, gain)
```
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.events import Write
from gradlint.static.model import FunctionModel, Path
from gradlint.static.source.discover import source_of
from gradlint.static.source.scope import Scope, dotted_name

RULE = Rule("GL109", "parameter-gets-none", Severity.WARNING, __doc__)

_FREEZES = re.compile(r"requires_grad_\(\s*False|\.requires_grad\s*=(?!=|\s*True)")
_ACCUMULATES = re.compile(r"\.\w*grad\b(?<!autograd)|backward\(.*backward\(", re.DOTALL)


def check(function: FunctionModel) -> Iterator[Finding]:
    definition = function.definition
    text = definition.scope.module.text
    if "Parameter(" not in text or function.intent.surrogate:
        return
    if _ACCUMULATES.search(source_of(definition.backward)):
        return
    for slot, declared in enumerate(function.inputs):
        paths = [path for path in function.finished_paths if _shapes_output(path, slot)]
        if not paths or not function.gets_none(slot):
            continue
        for call in definition.call_sites:
            argument = call.argument(slot, declared.name)
            if argument is None or not _is_parameter(call.scope, argument):
                continue
            if _FREEZES.search(text):
                return
            assert paths[0].gradients
            yield RULE.finding(
                f"`{declared.name}` gets None, but is the parameter `{dotted_name(argument)}`",
                subject=function.name,
                location=paths[0].gradients.site_of(slot).location,
                related=[Related(call.site.location, "passed here")],
                evidence={"input": declared.name},
                impact="the parameter gets no gradient from this Function",
                help="return its gradient, or make it a buffer if it is not meant to train",
            )
            break


def _shapes_output(path: Path, slot: int) -> bool:
    depends = path.outputs is not None and slot in path.outputs.term.plain.depends_on("input")
    is_written = any(write.target.input_index == slot for write in path.all(Write))
    return depends and not is_written and not path.ctx_escapes and not path.hands_over_gradient


def _is_parameter(scope: Scope, argument: ast.expr) -> bool:
    """Whether every assignment to the name, or to the attribute of `self`, makes one."""
    name = dotted_name(argument) or ""
    values: list[object]
    if name.startswith("self.") and scope.parent:
        assignments = [n for n in ast.walk(scope.parent.node) if isinstance(n, ast.Assign)]
        values = [each.value for each in assignments if name in map(dotted_name, each.targets)]
    else:
        values = next(([*s.bindings[name]] for s in scope.visible() if name in s.bindings), [])
    return bool(values) and all(
        isinstance(value, ast.Call)
        and (dotted_name(value.func) or "").rpartition(".")[2] == "Parameter"
        and all(
            ast.unparse(flag) == "True"
            for flag in (*value.args[1:], *(k.value for k in value.keywords if k.arg != "data"))
        )
        for value in values
    )
