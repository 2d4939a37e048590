"""Backward returns None for an input that a caller passes an `nn.Parameter` to.

The output depends on that input, but its gradient is silently dropped, so the parameter never
trains. gradlint goes by the `.apply` calls in the same file, and stays silent if the file freezes
parameters or backward accumulates gradients itself. A parameter that is made `empty` and never
initialised is there to be loaded, as a quantised layer's scales are, and gets a note.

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
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core import conventions
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.events import Write
from gradlint.static.model import FunctionModel, Path
from gradlint.static.source import facts
from gradlint.static.source.scope import Scope, dotted_name

RULE = Rule("GL109", "parameter-gets-none", Severity.WARNING, __doc__)
_OF_AUTOGRAD = ("needs_input_grad", "requires_grad", "no_grad")


def check(function: FunctionModel) -> Iterator[Finding]:
    definition = function.definition
    if function.intent.surrogate or definition.backward is None:
        return
    for slot, declared in enumerate(function.inputs):
        paths = [path for path in function.finished_paths if _shapes_output(path, slot)]
        if not paths or not function.gets_none(slot):
            continue
        for call in definition.call_sites:
            argument = call.argument(slot, declared.name)
            if argument is None or not _is_parameter(call.scope, argument):
                continue
            if _accumulates(definition.backward) or _file_freezes(definition.scope):
                return
            assert paths[0].gradients
            is_loaded = _is_never_initialised(call.scope, argument)
            yield RULE.finding(
                f"`{declared.name}` gets None, but is the parameter `{dotted_name(argument)}`",
                subject=function.name,
                location=paths[0].gradients.site_of(slot).location,
                related=[Related(call.site.location, "passed here")],
                evidence={"input": declared.name},
                impact="the parameter gets no gradient from this Function",
                help="return its gradient, or make it a buffer if it is not meant to train",
                severity=Severity.NOTE if is_loaded else None,
            )
            break


def _accumulates(backward: Scope) -> bool:
    """Whether backward may leave gradients on the parameters itself."""
    attributes = [node.attr for node in backward.nodes if isinstance(node, ast.Attribute)]
    return any(
        name == "backward" or name in conventions.GRADIENT_ATTRIBUTES
        for name in attributes
        if name not in _OF_AUTOGRAD
    )


def _file_freezes(scope: Scope) -> bool:
    for _, node in facts.nodes_near(scope, "requires_grad"):
        match node:
            case ast.Call(func=ast.Attribute(attr="requires_grad_")):
                flags = [*node.args, *(keyword.value for keyword in node.keywords)]
            case ast.Assign(targets=[*_, ast.Attribute(attr="requires_grad")]):
                flags = [node.value]
            case _:
                continue
        if not all(facts.is_constant(flag, True) for flag in flags):
            return True
    return False


def _shapes_output(path: Path, slot: int) -> bool:
    depends = path.outputs is not None and slot in path.outputs.term.plain.depends_on("input")
    is_written = any(write.target.input_index == slot for write in path.all(Write))
    return depends and not is_written and not path.ctx_escapes and not path.hands_over_gradient


def _is_never_initialised(scope: Scope, argument: ast.expr) -> bool:
    """Whether the attribute is made `empty`, and then only passed on."""
    uses = [n for n in (scope.parent or scope).nodes if dotted_name(n) == dotted_name(argument)]
    return len(uses) == 2 and any(
        uses[0] in node.targets and "empty" in map(facts.last_name, ast.walk(node.value))
        for node in (scope.parent or scope).nodes
        if isinstance(node, ast.Assign)
    )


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
        and facts.last_name(value) == "Parameter"
        and all(
            ast.unparse(flag) == "True"
            for flag in (*value.args[1:], *(k.value for k in value.keywords if k.arg != "data"))
        )
        for value in values
    )
