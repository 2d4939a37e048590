"""A kernel gets a tensor's memory with neither `contiguous()` nor the strides that it needs.

An incoming gradient has whatever strides the next operation's backward gave it: all zero after
`sum()`, swapped after a transpose. The kernel then reads the wrong elements, or past the end.
`view` and `reshape` do not help, since they keep the strides when they can.

Decorators and four levels of helpers are followed. A tensor whose strides the code tests on any
branch is not reported. A decorator whose source is not in the project, and an extension that is
given whole tensors, are taken to make them contiguous.

An input is a note, since its callers may all pass contiguous tensors. It is a warning if a call
passes a transpose, if only backward lacks the `contiguous()`, or if forward's kernel reads it and
the Function is public, with no wrapper in its file. A name such as `weight` keeps it a note.

Bad:

```python
import triton
import triton.language as tl


@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, 2 * tl.load(source + at, at < count), at < count)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        out, count = grad.new_empty(grad.shape), grad.numel()
        double[(triton.cdiv(count, 256),)](grad, out, count, 256)
        return out
```

Good:

```python
import triton
import triton.language as tl


@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, 2 * tl.load(source + at, at < count), at < count)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        out, count = grad.new_empty(grad.shape), grad.numel()
        double[(triton.cdiv(count, 256),)](grad.contiguous(), out, count, 256)
        return out
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core import conventions
from gradlint.core.findings import Finding, Severity
from gradlint.static.events import Phase
from gradlint.static.kernels.reach import may_make_contiguous, sees_to_layout
from gradlint.static.kernels.usage import KernelCall, KernelUsage, leaves, strided_source
from gradlint.static.model import FunctionModel
from gradlint.static.source import facts
from gradlint.static.terms import Term, subterms

RULE = Rule("GL309", "kernel-assumes-contiguous", Severity.WARNING, __doc__)

_TRANSPOSES = ("T", "mT", "t", "transpose", "permute", "expand")


def check(function: FunctionModel) -> Iterator[Finding]:
    # Without a backward, nothing tells its data from its packed weights and tables.
    if function.definition.backward is None or not (usage := function.kernels):
        return
    asked = [term.args[0] for term in subterms(usage.conditions) if term.op == "stride"]
    tested = set(subterms(asked))
    # One finding for the inputs and one for the gradients: the first of the gravest.
    found: dict[str, Finding] = {}
    for call in usage.calls:
        for tensor, lacks in _exposed(usage, call):
            severity = None if tensor in tested else _severity(function, usage, call, tensor)
            earlier = found.get(tensor.op)
            if severity and (not earlier or (severity is Severity.WARNING is not earlier.severity)):
                found[tensor.op] = _finding(function, usage, call, tensor, lacks, severity)
    yield from found.values()


def _finding(
    function: FunctionModel,
    usage: KernelUsage,
    call: KernelCall,
    tensor: Term,
    lacks: str,
    severity: Severity,
) -> Finding:
    is_input, name = tensor.op == "input", usage.name_of(tensor)
    kind = "input" if is_input else "incoming gradient"
    when = "the input is a transpose or a slice" if is_input else "`sum()` or a transpose follows"
    message = f"the {kind} `{name}` reaches `{call.name}` with neither `contiguous()` nor {lacks}"
    if is_input and severity is Severity.NOTE and name in conventions.PARAMETER_INPUTS:
        message += " (harmless if it is a module's parameter, as its name suggests)"
    return RULE.finding(
        message,
        subject=function.name,
        location=call.site.location,
        related=call.in_helper,
        evidence={"input" if is_input else "output": tensor.data},
        impact=f"the kernel reads the wrong elements when {when}",
        help=f"pass `{name}.contiguous()`",
        severity=severity,
    )


def _exposed(usage: KernelUsage, call: KernelCall) -> Iterator[tuple[Term, str]]:
    """Each tensor that the kernel reads as if it were contiguous, and what the kernel lacks."""
    # An extension may be told the strides in another call.
    given = subterms(call.arguments.values()) if call.grid else usage.strides
    strided = {strided_source(term.args[0]) for term in given if term.op == "stride"}
    for parameter, argument in call.arguments.items():
        for leaf in leaves(argument):
            is_pointer = leaf.op == "data_ptr"
            if not (tensor := strided_source(leaf.args[0] if is_pointer else leaf)):
                continue
            if call.body and isinstance(parameter, str):
                if tensor not in strided and call.body.indexes(parameter):
                    yield tensor, "its strides"
                elif call.body.assumes_unit_stride(parameter):
                    yield tensor, "its last stride"
            elif tensor not in strided and (is_pointer or (call.grid and tensor.op == "grad")):
                yield tensor, "its strides"


def _severity(
    function: FunctionModel, usage: KernelUsage, call: KernelCall, tensor: Term
) -> Severity | None:
    slot, name, sites = tensor.data, usage.name_of(tensor), function.definition.call_sites
    if tensor.op == "grad":
        outputs = [each.born for path in function.paths for each in path.output_values[slot:][:1]]
        is_scalar = all(each.op in ("sum", "mean") and len(each.args) == 1 for each in outputs)
        return None if outputs and is_scalar else Severity.WARNING
    # Indices and tables are contiguous in practice, and a wrapper may see to the rest.
    if function.gets_none(slot):
        return None
    passed = [site.argument(slot, name) for site in sites]
    if any(
        isinstance(each, ast.Call | ast.Attribute) and facts.last_name(each) in _TRANSPOSES
        for each in passed
    ):
        return Severity.WARNING
    if any(sees_to_layout(each.scope) or may_make_contiguous(each.scope) for each in sites):
        return None
    if name in conventions.PARAMETER_INPUTS:
        return Severity.NOTE
    if call.phase is Phase.BACKWARD:
        forward = [each for each in usage.calls if each.phase is Phase.FORWARD]
        given_to_forward = subterms(term for each in forward for term in each.arguments.values())
        is_sure = any(
            t.data == "contiguous" and tensor in map(strided_source, t.args)
            for t in given_to_forward
        )
    else:
        is_wrapped = any(isinstance(site.scope.node, ast.FunctionDef) for site in sites)
        is_sure = not (
            is_wrapped or function.definition.is_op or conventions.is_private(function.name)
        )
    return Severity.WARNING if is_sure else Severity.NOTE
