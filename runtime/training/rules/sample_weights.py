"""Samples weigh differently within an update, or from one update to the next.

Any weighting may be meant, so only the patterns that slips in accumulation leave are reported.
"""

from __future__ import annotations

import ast
import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradlint.runtime.codes import uneven_weights
from gradlint.runtime.sites import Line
from gradlint.runtime.source import staging
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Gradient, OptimiserState, Pass
from gradlint.runtime.training.reductions import Term
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_WINDOWS_KEPT = 16
_LEAST_WINDOWS = 2
_LEAST_LENGTH = 3
"""Any two weights fit some pattern."""
_UNEVEN = 1.25
_SHOWN = 6


class _Slip(NamedTuple):
    words: str
    cure: str


_MEAN_OF_MEANS = _Slip(
    "each micro-batch is averaged over its own count",
    "sum the losses, and divide by the count of the whole window",
)
_BY_POSITION = _Slip(
    "each micro-batch is divided by its position in the window", "divide by the window's length"
)
_PARTLY_DIVIDED = _Slip(
    "only some micro-batches are divided by the window's length", "divide each of them"
)
_DIVIDED_TWICE = _Slip(
    "each micro-batch is divided by the window's length twice",
    "divide once; a trainer that accumulates for you does it itself",
)
_SUMMED_AGAIN = _Slip(
    "each backward pass starts from the running sum of the window's losses",
    "call backward on each micro-batch's own loss, or once on the sum",
)


class _Window(NamedTuple):
    """The passes that one step has applied."""

    passes: list[Pass]
    terms: dict[object, list[Term]]
    """The terms from one line that reach the same parameters, in the order of their passes."""


class SampleWeights(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._windows: dict[OptimiserState, list[_Window]] = collections.defaultdict(list)
        self._found: dict[OptimiserState, LoopFault | None] = {}
        self._reworked: set[Pass] = set()
        """The passes whose gradients the program had computed with when the next was added."""

    def before_pass(self) -> None:
        last = self.history.passes[-1] if self.history.passes else None
        if last is not None and last.is_used and not last.appliers:
            self._reworked.add(last)

    def after_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        windows, reworked, self._reworked = self._windows[state], self._reworked, set()
        since = windows[-1].passes[-1].number if windows else 0
        passes = [p for p in self.history.passes if state in p.appliers and p.number > since]
        if not passes or len(windows) >= _WINDOWS_KEPT or not reworked.isdisjoint(passes):
            return
        terms: dict[object, list[Term]] = collections.defaultdict(list)
        for each in passes:
            for term in each.terms.read():
                terms[term.key, frozenset(each.leaves)].append(term)
        windows.append(_Window(passes, terms))
        leaves = [each.leaf() for each in gradients]
        fault = self._found[state] = (
            _summed_again(windows[-1])
            or _within_windows(windows)
            or _across_windows(state, windows)
        )
        if fault is not None:
            fault.step, fault.leaves = state.steps, leaves

    def faults(self) -> Iterable[LoopFault]:
        return filter(None, self._found.values())

    @property
    def wants_more_steps(self) -> bool:
        """One window may be chance, and an inverted test looks healthy until a window ends."""
        return any(
            state.steps < _WINDOWS_KEPT
            and (fault.is_note if fault else bool(_inverted_test(state)))
            for state, fault in self._found.items()
        )


def _summed_again(window: _Window) -> LoopFault | None:
    """The first of N losses is reached by N passes, the second by one less, and so on."""
    by_call: dict[int, list[Term]] = collections.defaultdict(list)
    for term in sorted((t for each in window.terms.values() for t in each), key=lambda t: t.call):
        by_call[term.call].append(term)
    for line in {each[0].line for each in by_call.values()}:
        repeats = [each for each in by_call.values() if each[0].line == line]
        if len(repeats) >= _LEAST_LENGTH and [*map(len, repeats)] == [*range(len(repeats), 0, -1)]:
            terms = [dataclasses.replace(r[0], share=sum(t.share for t in r)) for r in repeats]
            return _fault_within(_SUMMED_AGAIN, terms, line, window)
    return None


def _within_windows(windows: Sequence[_Window]) -> LoopFault | None:
    for key, latest in windows[-1].terms.items():
        series = [window.terms[key] for window in windows if len(window.terms.get(key, ())) > 1]
        sizes = [term.size for terms in series for term in terms]
        # Where most batches are full, the others are the short ones at the end of an epoch.
        full = max(sizes) if sizes and 2 * sizes.count(max(sizes)) >= len(sizes) else 0
        slips = [_slip_in(terms, full) for terms in series]
        slip = max(filter(None, slips), key=slips.count, default=None)
        is_masked = slip is _MEAN_OF_MEANS and len(set(sizes)) == 1
        if slip is None or (2 * slips.count(slip) < len(slips) and not is_masked):
            continue
        # A weight of 1/16 on one term of several is a choice.
        if slip is _DIVIDED_TWICE and any(
            _slip_in(t, 0) is not slip for t in windows[-1].terms.values()
        ):
            continue
        fault = _fault_within(slip, series[slips.index(slip)], latest[0].line, windows[-1])
        fault.is_note = slips.count(slip) < _LEAST_WINDOWS
        return fault
    return None


def _slip_in(terms: Sequence[Term], full_size: int) -> _Slip | None:
    length, shares = len(terms), [each.share for each in terms]
    if min(shares) <= 0:
        return None
    if _are_alike(shares):
        counts = [each.count for each in terms if each.size >= full_size]
        if counts and max(counts) >= _UNEVEN * min(counts):
            return _MEAN_OF_MEANS
        is_twice = length >= _LEAST_LENGTH and _are_alike([shares[0] * length**2, 1])
        return _DIVIDED_TWICE if is_twice else None
    if length < _LEAST_LENGTH or _are_alike([each.weight for each in terms]):
        return None
    if _are_alike([share * position for position, share in enumerate(shares, 1)]):
        return _BY_POSITION
    *others, last = shares
    is_partly = _are_alike([*others, last * length]) or _are_alike([*others, last / length])
    return _PARTLY_DIVIDED if is_partly else None


def _fault_within(
    slip: _Slip, terms: Sequence[Term], line: Line | None, window: _Window
) -> LoopFault:
    weights = [each.weight for each in terms]
    counts = (
        f" ({_figures(each.count for each in terms)} elements)" if slip is _MEAN_OF_MEANS else ""
    )
    return LoopFault(
        uneven_weights.RULE,
        f"{slip.words}{counts}, so their elements weigh {_figures(weights)} in one update",
        line if slip is _MEAN_OF_MEANS else window.passes[0].line,
        0,
        related=[(line, "the reduction"), (window.passes[0].line, "the backward pass")],
        evidence={"weights": weights},
        help=slip.cure,
    )


def _across_windows(state: OptimiserState, windows: Sequence[_Window]) -> LoopFault | None:
    lengths = [len(each.passes) for each in windows]
    if (test := _inverted_test(state)) and max(lengths) == 2 and lengths.count(1) > 1:
        return LoopFault(
            uneven_weights.RULE,
            f"successive steps apply {_figures(lengths[-_SHOWN:])} batches: `{ast.unparse(test)}` "
            "holds for every batch but the one that ends a window",
            state.stepped_at,
            0,
            evidence={"batches": lengths},
            help="step when the remainder is zero",
        )
    keys = windows[0].terms.keys()
    if len(windows) < _LEAST_LENGTH or not keys or any(w.terms.keys() != keys for w in windows):
        return None
    # A schedule changes one term. A slip changes all of them together.
    for key in keys:
        shares = [term.share for window in windows for term in window.terms[key]]
        by_step = [window.terms[key][0].share for window in windows]
        if not any(_falls_as_one_over_n(each) for each in (shares, by_step)):
            return None
    totals = [sum(term.share for term in window.terms[next(iter(keys))]) for window in windows]
    return LoopFault(
        uneven_weights.RULE,
        "the loss is divided by the number of batches so far, so successive updates weigh "
        f"{_figures(totals)}",
        windows[-1].passes[0].line,
        0,
        evidence={"weights": totals},
        help="differentiate the batch's own loss, and average a detached copy for the log",
    )


def _falls_as_one_over_n(shares: Sequence[float]) -> bool:
    return min(shares) > 0 and _are_alike([share * n for n, share in enumerate(shares, 1)])


def _inverted_test(state: OptimiserState) -> ast.expr | None:
    """The condition of the step, if it holds whenever a remainder is not zero."""
    if (line := state.stepped_at) is None:
        return None
    ifs = (node for node in staging.nodes_around(line) if isinstance(node, ast.If))
    tests = (node.test for node in ifs if line.number <= (node.body[-1].end_lineno or 0))
    return next(filter(_holds_for_a_remainder, tests), None)


def _holds_for_a_remainder(test: ast.expr) -> bool:
    match test:
        case ast.BinOp(op=ast.Mod()):
            return True
        case ast.Compare(ast.BinOp(op=ast.Mod()), [ast.NotEq() | ast.Gt()], [ast.Constant(0)]):
            return True
    return False


def _are_alike(numbers: Sequence[float]) -> bool:
    """To within the rounding of bfloat16."""
    return math.isclose(min(numbers), max(numbers), rel_tol=0.02)


def _figures(numbers: Iterable[float]) -> str:
    texts = [f"{each:.3g}" for each in numbers]
    return ", ".join(texts[:_SHOWN]) + (", ..." if len(texts) > _SHOWN else "")
