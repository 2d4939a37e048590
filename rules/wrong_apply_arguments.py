"""An `.apply` call does not fit forward's parameters.

It passes too few or too many arguments, or a keyword that no version of torch accepts: one for a
keyword-only parameter or `**kwargs`, one that skips an earlier default where forward takes ctx, or
any through `custom_fwd`.

Bad:

```python
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gain, None


def run(x):
    return Scale.apply(x)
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


def run(x):
    return Scale.apply(x, 2.0)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.output.text import counted
from gradlint.static.model import FunctionModel
from gradlint.static.source.discover import CallSite, decorators_of

RULE = Rule("GL406", "wrong-apply-arguments", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    for call in function.definition.call_sites if function.paths else ():
        if problem := _problem(function, call):
            yield RULE.finding(
                f"`{function.name}.apply` {problem}",
                subject=function.name,
                location=call.site.location,
                related=[
                    Related(each.site.location, "forward's inputs") for each in function.inputs[:1]
                ],
                impact="the call raises TypeError",
                help="pass each of forward's inputs, by position; ctx is passed for you",
            )


def _problem(function: FunctionModel, call: CallSite) -> str | None:
    if call.count is None:
        return None
    definition, names = function.definition, [each.name for each in function.inputs]
    positional, keywords = len(call.call.args), [each.arg for each in call.call.keywords]
    if positional > len(names) and not function.has_star_inputs:
        return f"is passed {counted(positional, 'argument')}, but forward takes {len(names)}"
    for keyword in keywords:
        if keyword not in names[positional:]:
            return f"cannot take `{keyword}` as a keyword"
    if keywords and any("custom_fwd" in name for name in decorators_of(definition.forward)):
        return "cannot pass keywords through `custom_fwd`"
    for index, each in enumerate(function.inputs[positional:], positional):
        is_skipped = index < call.count and not definition.is_split
        if each.name not in keywords and (is_skipped or not each.has_default):
            return f"is not passed `{each.name}`"
    return None
