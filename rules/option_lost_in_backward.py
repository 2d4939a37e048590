"""The forward kernel gets an option from the caller, and the backward kernel does not.

Backward passes a constant in its place, or never reads what forward kept on ctx. For any other
value of the option, the gradient is that of another function.

This is a warning only if forward keeps the option on ctx, which shows that backward is meant to get
it, and backward passes a constant all the same. The other forms are notes: an option may only
choose what forward returns. An unread option is not reported if its effect may be in a saved result
of the kernel, as that of `eps` is in a norm's reciprocal.

Bad:

```python
import fused


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, causal):
        ctx.save_for_backward(x)
        ctx.causal = causal
        return fused.attention(x, causal=causal)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return fused.attention_backward(grad, x, causal=True), None
```

Good:

```python
import fused


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, causal):
        ctx.save_for_backward(x)
        ctx.causal = causal
        return fused.attention(x, causal=causal)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return fused.attention_backward(grad, x, causal=ctx.causal), None
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.events import Phase
from gradlint.static.kernels.usage import KernelCall, KernelUsage, leaves, strided_source
from gradlint.static.model import FunctionModel
from gradlint.static.terms import Term, subterms

RULE = Rule("GL311", "option-lost-in-backward", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    usage = function.kernels
    backward = [call for call in usage.calls if call.phase is Phase.BACKWARD] if usage else []
    if not usage or not backward or usage.ctx_escapes:
        return
    recalled, tested = set(subterms(usage.recalled)), set(subterms(usage.conditions))
    is_pair = len({(call.phase, call.name) for call in usage.calls}) == 2
    for option, keys in _options(usage).items():
        if function.gets_gradient(option.data) or _is_pinned(usage, option):
            continue
        name = usage.name_of(option)
        kept = [place for value, place in usage.stored.values() if _bare(value) is option]
        # Backward can apply a number itself, but a flag only by branching on it.
        fixed = [
            (call, value.data)
            for call in backward
            for key, value in _keyed(call)
            if key in keys and value.op == "const" and (kept or value.data is not None)
            # A place alone is weak evidence, and none unless the two kernels are a pair.
            if isinstance(key, str) or (type(value.data) is bool and is_pair)
            if option not in recalled or (type(value.data) is bool and option not in tested)
            if option not in map(_bare, call.arguments.values())
        ]
        if fixed:
            (call, constant), severity = fixed[0], Severity.WARNING if kept else Severity.NOTE
            fault = f"but `{call.name}` gets `{constant!r}`"
            place, related = call.site, call.in_helper
        elif kept and option not in recalled and not _may_be_folded(usage, backward):
            fault = "which is kept on ctx, but backward never reads it"
            place, related, severity = kept[0], [], Severity.NOTE
        else:
            continue
        yield RULE.finding(
            f"forward's kernel gets the caller's `{name}`, {fault}",
            subject=function.name,
            location=place.location,
            related=related,
            evidence={"input": option.data},
            impact=f"the gradient is wrong if it depends on `{name}`",
            help=f"hand `{name}` to backward's kernel through ctx",
            severity=severity,
        )


def _options(usage: KernelUsage) -> dict[Term, set[str | int]]:
    """The inputs that forward's kernels get as they are, with the keys that they go by."""
    found: dict[Term, set[str | int]] = {}
    for call in usage.calls:
        for key, value in _keyed(call):
            if call.phase is Phase.FORWARD and (option := _bare(value)).op == "input":
                found.setdefault(option, {usage.name_of(option).lower()}).add(key)
    return found


def _keyed(call: KernelCall) -> Iterator[tuple[str | int, Term]]:
    """Arguments by name, or by their place from the end, where both kernels have their options."""
    count = sum(isinstance(key, int) for key in call.arguments)
    for key, value in call.arguments.items():
        yield key.lower() if isinstance(key, str) else key - count, value


def _bare(term: Term) -> Term:
    """The option itself, under a cast, a decorator or a default."""
    if term.op == "guarded" or (term.data in ("int", "float", "bool") and len(term.args) == 1):
        return _bare(term.args[0])
    inputs = (
        [each for each in map(_bare, term.args) if each.op == "input"]
        if term.data == "either"
        else []
    )
    return inputs[0] if len(inputs) == 1 else term


def _is_pinned(usage: KernelUsage, option: Term) -> bool:
    """Whether the code may raise for all but one value."""
    ranges = ("Lt", "LtE", "Gt", "GtE")
    return option in subterms(each for each in usage.requirements if each.op not in ranges)


def _may_be_folded(usage: KernelUsage, backward: list[KernelCall]) -> bool:
    """Whether forward saves a result of its kernel, which may carry the effect of an option."""
    options = {_bare(value) for value, _ in usage.stored.values()} & set(_options(usage))
    extensions = [call for call in backward if not call.grid]
    if any(_bare(value) in options for call in extensions for value in call.arguments.values()):
        return False
    saved = [each for items in usage.saved for each in leaves(items)]
    saved = [each.args[0] if each.data == "contiguous" and each.args else each for each in saved]
    return any(not strided_source(_bare(each)) for each in saved)
