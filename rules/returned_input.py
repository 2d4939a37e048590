"""Forward returns one of its inputs as it came.

That is legal, and usual for an identity: the caller gets a view of the input. But autograd refuses
any later in-place change to that view, such as `y += 1` or `nn.ReLU(inplace=True)`. This is a note,
unless `setup_context` also saves the input, which always raises and is an error.

Bad:

```python
class Watch(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad
```

Good:

```python
class Watch(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.events import (
    Phase,
    Save,
)
from gradlint.static.model import FunctionModel, Path

RULE = Rule("GL301", "returned-input", Severity.NOTE, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    if function.definition.is_op:
        return
    # One finding to a Function is enough: the most severe.
    returns = [(path, slot) for path in function.paths for slot in _returned_inputs(path)]
    raising = [each for each in returns if _saves(*each) and each[0].is_plausible]
    for path, slot in (raising or returns)[:1]:
        assert path.outputs and path.outputs.slots
        name = function.inputs[path.outputs.slots[slot].born.data].name
        saves = _saves(path, slot) if raising else []
        yield RULE.finding(
            f"forward returns its input `{name}` as it came"
            + (", and `setup_context` saves it" if saves else ""),
            subject=function.name,
            location=path.outputs.site_of(slot).location,
            related=[Related(save.site.location, "saved here") for save in saves],
            evidence={"input": name},
            impact="`apply` raises" if saves else "an in-place change to the result will raise",
            help=f"return `{name}.clone()`"
            + (f" or `{name}.view_as({name})`" if saves else " if callers may change it in place"),
            severity=Severity.ERROR if saves else None,
        )


def _returned_inputs(path: Path) -> Iterator[int]:
    if path.outputs is None or path.ctx_escapes:
        return
    for slot, value in enumerate(path.outputs.slots or ()):
        if value not in path.inputs or path.is_none(value) or path.is_marked("mark_dirty", value):
            continue
        if value.is_tensor or path.gradient(value.born.data):
            yield slot


def _saves(path: Path, slot: int) -> list[Save]:
    assert path.outputs and path.outputs.slots
    value = path.outputs.slots[slot]
    return [save for save in path.all(Save, Phase.SETUP)[-1:] if value in (save.values or ())]
