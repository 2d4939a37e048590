"""A launch grid rounds down, and nothing ensures that the size is a multiple of the block.

The last, partial block gets no program. Its part of the result is never written, and holds whatever
`empty` left there. Tests at round sizes do not show it.

A size that is padded, or whose remainder the Function or its caller looks at, is not reported. This
is a warning if the kernel masks its offsets against that very size, which shows that it expects a
partial block. Otherwise it is a note, since sizes such as a head's often divide by construction.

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
        double[(count // 256,)](grad.contiguous(), out, count, 256)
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
from gradlint.static.kernels.usage import KernelCall, KernelUsage
from gradlint.static.model import FunctionModel
from gradlint.static.source import facts
from gradlint.static.source.scope import Scope
from gradlint.static.terms import Term, subterms

RULE = Rule("GL310", "grid-rounds-down", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    if not (usage := function.kernels):
        return
    definition = function.definition
    if facts.calls_any(definition.forward, conventions.PADDING_FUNCTIONS):
        return  # Backward's sizes are those that forward has padded.
    for call in usage.calls:
        quotients = _quotients(call.grid) if call.grid else ()
        sizes = [each[0] for each in quotients if _drops_a_block(usage, call, *each)]
        if sizes and not any(_sees_to_remainder(site.scope) for site in definition.call_sites):
            yield RULE.finding(
                f"the grid of `{call.name}` rounds down, and the size may not divide",
                subject=function.name,
                location=call.site.location,
                related=call.in_helper,
                impact="the last, partial block is never computed",
                help="use `triton.cdiv` and mask the tail, or assert that the size divides",
                severity=None if any(_masks(call, size) for size in sizes) else Severity.NOTE,
            )


def _sees_to_remainder(caller: Scope) -> bool:
    takes_remainder = any(isinstance(node, ast.Mod) for node in caller.nodes)
    return takes_remainder or facts.calls_any(caller, conventions.PADDING_FUNCTIONS)


def _masks(call: KernelCall, size: Term) -> bool:
    return call.body is not None and size in map(call.arguments.get, call.body.limits)


def _quotients(term: Term) -> Iterator[tuple[Term, ...]]:
    """The size and the divisor of each rounded quotient that a grid is made of."""
    if term.op == "FloorDiv":
        yield term.args
    elif term.data in ("int", "floor") and [each.op for each in term.args] == ["Div"]:
        yield term.args[0].args
    elif term.op in ("tuple", "Mult") or (term.op, term.data) == ("call", "max"):
        for each in term.args:
            yield from _quotients(each)


def _drops_a_block(usage: KernelUsage, call: KernelCall, size: Term, block: Term) -> bool:
    if not _is_any_size(size, block) or not _is_block(call, block):
        return False
    # Backward's sizes are forward's under other names, so any remainder by this block counts.
    if any(size in each.args or _is_multiple(each.args[-1], block) for each in usage.remainders):
        return False
    return not any(_fixes(term, size) for term in subterms(usage.requirements))


def _is_multiple(divisor: Term, block: Term) -> bool:
    if divisor.op == block.op == "const" and type(divisor.data) is type(block.data) is int:
        return bool(block.data) and divisor.data % block.data == 0
    return block.op == "parameter" or block in subterms([divisor])


def _fixes(condition: Term, size: Term) -> bool:
    """Whether the condition names the values that the size may have."""
    if condition.op not in ("Eq", "NotEq", "In", "NotIn") or size not in condition.args:
        return False
    return any(not each.sources and each.data != 0 for each in condition.args)


def _is_any_size(size: Term, block: Term) -> bool:
    """A tensor's size as it came: not rounded up, padded, or made of blocks."""
    if size.op == "Mult":
        return all(each is not block and _is_any_size(each, block) for each in size.args)
    if size.op not in ("shape", "numel") and (size.op, size.data) != ("call", "len"):
        return False
    return bool(size.args) and not any(
        t.op == "FloorDiv"
        or (t.op == "call" and (t.data == "cdiv" or t.data in conventions.PADDING_FUNCTIONS))
        for t in subterms([size])
    )


def _is_block(call: KernelCall, divisor: Term) -> bool:
    """Other divisors, such as a row's width or a number of heads, divide by construction."""
    if divisor.op == "shape" or divisor.data == 1 or (call.body and call.body.loops_over_grid):
        return False
    if call.body is None:
        is_fixed = divisor.op == "const" and divisor in call.arguments.values()
        return is_fixed or divisor.op == "parameter"
    sizes = call.body.block_sizes
    is_named = divisor.op in ("const", "parameter") and divisor.data in sizes
    return is_named or any(
        call.arguments.get(size) is divisor for size in sizes if isinstance(size, str)
    )
