"""`ctx.save_for_backward` is passed something that is neither a tensor nor None.

`apply` then raises whenever a graph is recorded. Numbers, shapes, lists and NumPy arrays belong on
ctx as attributes.

gradlint knows an input to be no tensor from a literal in an `.apply` call in the same
file. An annotation such as `int`, or a number for a default, gives a warning.

Bad:

```python
class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.shape)
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        (shape,) = ctx.saved_tensors
        return grad.expand(shape)
```

Good:

```python
class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape)
```
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.events import Save
from gradlint.static.model import FunctionModel, Path
from gradlint.static.source.scope import dotted_name
from gradlint.static.terms import subterms
from gradlint.static.values import Items, Value

RULE = Rule("GL211", "saves-non-tensor", Severity.ERROR, __doc__)
_PLAIN_TYPE = re.compile(r"int|float|bool|str|Size|dtype|device")
_CONTAINER = re.compile(r"(?:typing\.)?(?:tuple|list|dict)\b", re.IGNORECASE)


def check(function: FunctionModel) -> Iterator[Finding]:
    def faulty(path: Path) -> list[Save]:
        return path.all(Save)[-1:] if _positions(function, path) else []

    for save, path, severity in function.faults(faulty):
        position = _positions(function, path)[0]
        name, is_sure = save.names[position], _is_no_tensor(function, path, path.saved[position])
        yield RULE.finding(
            (f"`{name}`" if name else f"argument {position + 1}")
            + f" is saved, but is not {'' if is_sure else 'declared as '}a tensor",
            subject=function.name,
            location=save.site.location,
            evidence={"position": position},
            impact="`apply` raises TypeError",
            help="keep it as an attribute of ctx; spread a list of tensors with `*`",
            severity=severity if is_sure else Severity.WARNING,
        )


def _positions(function: FunctionModel, path: Path) -> list[int]:
    tests = (_is_no_tensor, _is_declared_otherwise)
    return [at for test in tests for at, v in enumerate(path.saved) if test(function, path, v)]


def _is_no_tensor(function: FunctionModel, path: Path, value: Value) -> bool:
    if value.born.op != "input":
        whole = value.born.args[0] if value.born.op in ("index", "unpack") else value.born
        is_metadata = whole.op in ("shape", "size", "dim", "numel", "len", "metadata")
        is_other = isinstance(value, Items) or value in path.arrays
        return is_metadata or is_other or (value.is_const and not value.is_none)
    slot = value.born.data
    passed = [
        call.argument(slot, function.inputs[slot].name) for call in function.definition.call_sites
    ]
    is_literal = any(isinstance(each, ast.Constant) and each.value is not None for each in passed)
    # A condition on the input may have told tensors from numbers.
    return is_literal and value.born not in subterms(path.decisions)


def _is_declared_otherwise(function: FunctionModel, path: Path, value: Value) -> bool:
    if value.born.op != "input" or path.is_none(value) or function.gets_gradient(value.born.data):
        return False
    slot, definition = value.born.data, function.definition
    declared = function.inputs[slot]
    if declared.annotation.endswith("Tensor") or not (declared.annotation or declared.has_default):
        return False
    type_tests = [term for term in path.decisions if term.op in ("opaque", "is_tensor")]
    if value.born in set(subterms(type_tests)):
        return False
    # An annotation can be wrong, and code that reads `scale.dtype` shows that it is.
    nodes = [
        node for each in (definition.forward, definition.backward) if each for node in each.nodes
    ]
    if any(isinstance(n, ast.Attribute) and dotted_name(n.value) == declared.name for n in nodes):
        return False
    if annotation := declared.annotation.strip("'\""):
        types = set(re.findall(r"\w+\b(?!\.)", annotation)) - {"Optional", "Union", "None"}
        is_container = _CONTAINER.match(annotation) and "|" not in annotation
        return bool(is_container or (types and all(map(_PLAIN_TYPE.fullmatch, types))))
    calls = definition.call_sites
    is_overridden = bool(calls) and all((call.count or slot + 1) > slot for call in calls)
    return declared.default_number is not None and not is_overridden
