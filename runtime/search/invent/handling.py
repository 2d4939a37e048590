"""Which contents of an input a Function's code was written for, so that they excuse nothing."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Sequence

from gradlint.runtime.search.invent.values import SQUARE, ArgumentSpec
from gradlint.runtime.source.usage import name_in

_SIGNED = (
    r"[<>]=? ?-?[01]\b|\b(abs|sign|sgn|copysign|\w*elu|silu|where|\w*tanh|sigmoid|softplus|erf|sin"
    r"|cos|clamp\w*|clip|maximum|minimum|threshold|heaviside|[gl][te])_?\("
)
_NORMALISING = r"norm|softmax|sqrt"
_OF_MATRICES = (
    r" @ |mm\b|mv\b|matmul|linalg|solve|einsum|diag|tri[ul]|\.m?[THt]\b|det\b|inverse|cholesky"
    r"|eig|svd|\b(qr|lu)\b|trace\(|transpose|matrix_"
)
_HANDLED_BY = {
    **dict.fromkeys(SQUARE),
    "positive": _SIGNED,
    "between 0 and 1": _SIGNED,
    "negative": _SIGNED,
    "of unit norm": _NORMALISING,
    "probabilities": rf"{_NORMALISING}|{_SIGNED}|/ ?\w+\.sum",
    "log-probabilities": r"softmax|logsumexp",
    "sorted": r"\b(arg)?sort\(",
    "zero or one": None,
}
"""Code that does this to an input was written for inputs without the property."""
_NEEDED_BY = {
    **dict.fromkeys(SQUARE, _OF_MATRICES),
    "negative": r"log",
    "log-probabilities": r"exp",
    "zero or one": r"(?i)target|label|mask|binary",
}
"""Code without this has no use for the property."""
_WEIGHT = re.compile(r"weights?|w\d?|kernel|bias|gamma|beta|[qkv]|query|key|value")
CONTENTS = tuple(_HANDLED_BY)


def is_weight(hole: ArgumentSpec) -> bool:
    """Training moves it freely, so it is neither a constant nor a special matrix."""
    return bool(_WEIGHT.fullmatch(hole.name))


class Handling:
    def __init__(self, scopes: Sequence[ast.AST]) -> None:
        """`scopes` are the Function and the helpers that it calls."""
        self._nodes = [node for scope in scopes for node in ast.walk(scope)]
        self.source = re.sub(r'(?s)""".*?"""', "", "\n".join(map(ast.unparse, scopes)))

    def may_require(self, hole: ArgumentSpec, contents: str) -> bool:
        if contents in SQUARE and is_weight(hole):
            return False
        if not re.search(_NEEDED_BY.get(contents, ""), self.source):
            return False
        handled = _HANDLED_BY[contents]
        uses = "\n".join(self._uses(hole.aliases | {hole.name})) or self.source
        return handled is None or not re.search(handled, uses)

    def _uses(self, names: Collection[str]) -> Iterator[str]:
        """The calls, comparisons and divisions that the input's values pass through."""
        derived, known = set(names), 0

        def reads(*nodes: ast.AST) -> bool:
            return any(name_in(each) in derived for node in nodes for each in ast.walk(node))

        while known < len(derived):
            known = len(derived)
            for node in self._nodes:
                # Tuples only pack and unpack what is saved, which would join all the inputs.
                if isinstance(node, ast.Assign) and not isinstance(node.value, ast.Tuple):
                    derived.update(
                        [name] if reads(node.value) and (name := name_in(node.targets[0])) else ()
                    )
        for node in self._nodes:
            match node:
                case ast.Call(ast.Attribute(attr=called) | ast.Name(called)) if reads(node):
                    yield f"{called}("
                case ast.Compare(left, [operator, *_], [right, *_]) if reads(left):
                    yield ast.unparse(ast.Compare(ast.Name("x"), [operator], [right]))
                case ast.BinOp(_, ast.Div(), divisor) if reads(divisor):
                    yield f"/ {ast.unparse(divisor)}"
                case ast.BinOp() if reads(node):
                    yield "arithmetic"
