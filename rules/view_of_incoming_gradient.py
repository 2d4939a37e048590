"""Backward merges dimensions of the incoming gradient with `view`.

The gradient has whatever strides the next operation's backward gave it. After a transpose, a slice
or a `cat` it is not contiguous, and `view` raises. A `view` that only adds or splits dimensions
always works, and is not reported.

Bad:

```python
class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        return x + bias

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.view(-1, grad.shape[-1]).sum(0)
```

Good:

```python
class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        return x + bias

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.reshape(-1, grad.shape[-1]).sum(0)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.derive import elementwise
from gradlint.static.events import Operation, Phase
from gradlint.static.kernels.reach import may_make_contiguous
from gradlint.static.model import FunctionModel, Path
from gradlint.static.terms import Term, subterms

RULE = Rule("GL307", "view-of-incoming-gradient", Severity.WARNING, __doc__)
_FLAT = "sum mean mm addmm flatten dot mv norm linalg.norm linalg.vector_norm".split()
_KEEP_RANK = ("same", "softmax", "log_softmax", "cumsum", "matmul")


def check(function: FunctionModel) -> Iterator[Finding]:
    views = [
        (path, view) for path in function.paths for view in path.all(Operation, Phase.BACKWARD)
    ]
    views = [(path, view) for path, view in views if _merges(path, view)]
    backward = function.definition.backward
    if not views or backward is None or may_make_contiguous(backward):
        return
    for _, view in views[:1]:
        yield RULE.finding(
            "`view` is called on the incoming gradient, which may not be contiguous",
            subject=function.name,
            location=view.site.location,
            evidence={"output": view.operand.born.data},
            impact="backward raises when a transpose, slice or `cat` follows the Function",
            help="use `reshape`",
        )


def _merges(path: Path, view: Operation) -> bool:
    if view.name != "view" or view.operand not in path.incoming:
        return False
    asked = [term for term in subterms(path.decisions) if term.data in ("is_contiguous", "stride")]
    if view.operand.born in subterms(asked):
        return False
    output = path.output_values[view.operand.born.data :][:1]
    if output and _may_be_flat(output[0].born):
        return False
    sizes = [leaf.term for each in view.arguments for leaf in each.leaves()]
    if any(size.op == "const" and size.data == 1 for size in sizes):
        return False
    ranks = [_rank(path, each.born) for each in (view.operand, *output)]
    if any(rank is not None and rank <= len(sizes) for rank in ranks):
        return False
    return any(size.op == "mul" or (size.data == -1 and len(sizes) <= 2) for size in sizes)


def _rank(path: Path, term: Term, depth: int = 6) -> int | None:
    """The number of dimensions, where an unpacked shape or the operation shows it."""
    term = term.plain
    if term in path.ranks:
        return path.ranks[term]
    if term.op in ("view", "reshape") and len(term.args) > 2:
        return len(term.args) - 1
    if not depth or not (term.op in elementwise.OPERATIONS or term.op in _KEEP_RANK):
        return None
    ranks = [_rank(path, arg, depth - 1) for arg in term.args if arg.sources]
    return None if None in ranks else max(filter(None, ranks), default=None)


def _may_be_flat(output: Term) -> bool:
    """A reduction or a matrix, scaled or not, has no dimensions left to merge."""
    if output.op in ("neg", "mul", "div", "add", "sub", "same"):
        return all(_may_be_flat(arg) for arg in output.args if arg.sources)
    return output.op in _FLAT
