"""Measures what one forward and backward ran: instructions, and both sides of each tensor test."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlint.core import ops
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.sites import Origin, origin_of

_MOST_INSTRUCTIONS = 100_000
"""A solver has shown all its code long before."""
_LEAST_ITERATIONS = 4
_COMPARISONS = frozenset("gt ge lt le greater greater_equal less less_equal".split())
_EQUALITIES = frozenset({"eq", "ne", "not_equal"})
_BOUNDS = ops.CLAMPS | ops.EXTREMES | {"hardtanh", "threshold"}
_KINKS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys("relu leaky_relu prelu elu selu celu abs sign sgn".split(), (0.0,)),
    "relu6": (0.0, 6.0),
    "hardswish": (-3.0, 3.0),
    "hardsigmoid": (-3.0, 3.0),
}
"""Built-ins that branch, with the values at which they do."""
_SLICING = ("getitem", "narrow", "select", "split", "chunk", "unbind")
_WRITING_BY_INDEX = frozenset({"setitem", "scatter", "index_copy", "index_put", "put"})
_OF_MATRICES = re.compile(
    r"mm$|mv$|matmul|linear|linalg|solve|einsum|diag|tri[ul]|det$|inverse|cholesky|eig|svd|^(qr|lu|t)$"
    r"|trace|matrix|numpy|data_ptr"
)

Instruction = tuple[CodeType, int]


class TensorTest(NamedTuple):
    """A place where code treats the elements of a tensor in one of two ways."""

    at: Instruction
    number: int
    """A clamp makes two tests at one instruction."""
    is_bound: bool
    """A clamp or a kink inside one op, and not a comparison that the code spells out."""


@dataclass
class Coverage:
    forward: set[Instruction] = field(default_factory=set)
    backward: set[Instruction] = field(default_factory=set)
    sides: set[tuple[TensorTest, bool]] = field(default_factory=set)
    thresholds: dict[TensorTest, float] = field(default_factory=dict)
    """What a floating-point tensor was held against, where that was a single number."""
    sentinels: set[int] = field(default_factory=set)
    """What integer tensors were tested for being equal to."""
    operations: collections.Counter[str] = field(default_factory=collections.Counter)
    """How often forward ran each op."""
    namespaces: dict[CodeType, Mapping[str, Any]] = field(default_factory=dict)
    """The globals of each function that ran."""
    loops: bool = False
    """Forward ran one torch call again and again."""
    conjugates_reals: bool = False
    """The code takes the conjugate of a real tensor, which only code meant for complex ones
    does."""

    @property
    def reached(self) -> set[object]:
        return {*self.forward, *self.backward, *self.sides}

    @property
    def iterates(self) -> bool:
        """As a solver does, and not to work through the slices of a tensor."""
        return self.loops and sum(self.operations[each] for each in _SLICING) < _LEAST_ITERATIONS

    @property
    def writes_by_index(self) -> bool:
        return not _WRITING_BY_INDEX.isdisjoint(self.operations)

    @property
    def works_on_matrices(self) -> bool:
        """Or may do so, in code that torch does not see."""
        return any(map(_OF_MATRICES.search, self.operations)) or not self.operations

    def constants(self) -> Iterator[Any]:
        """The literals of the code that ran, and the values of the globals that it names."""
        for code, namespace in self.namespaces.items():
            yield from (*code.co_consts, *map(namespace.get, code.co_names))

    def one_sided(self) -> Iterator[tuple[TensorTest, bool]]:
        """The sides that no element took, of the tests that ran."""
        missing = {(test, not side) for test, side in self.sides} - self.sides
        return iter(sorted(missing, key=lambda each: (_line_of(each[0].at), each[0].number)))

    def add(self, other: Coverage) -> None:
        self.forward |= other.forward
        self.backward |= other.backward
        self.sides |= other.sides

    def branches(self) -> int:
        """How many ways out of its conditions and tensor tests were taken."""
        ran = self.forward | self.backward
        taken = {way for each in ran for way in _ways_out(*each) if way in ran}
        return len(taken) + len(self.sides)

    def never_ran_in_backward(self) -> list[tuple[str, int]]:
        """The file and line of each branch that was not taken, unless it only raises."""
        ran = self.forward | self.backward
        ways = {way for each in self.backward for way in _ways_out(*each)} - ran
        missed = {way for way in ways if not _raises(*way)}
        missed |= {test.at for test, _ in self.one_sided() if test.at in self.backward}
        return sorted({(os.path.basename(at[0].co_filename), _line_of(at)) for at in missed})


class CoverageMeter:
    """Follows the code of the user, and of the package that defines the Function."""

    def __init__(self, module: str) -> None:
        self.coverage = Coverage()
        self._package = module.partition(".")[0]
        self._ran = self.coverage.forward
        self._at: Instruction | None = None
        self._calls: collections.Counter[tuple[Instruction, str]] = collections.Counter()
        self._left = _MOST_INSTRUCTIONS

    @contextlib.contextmanager
    def following(self, phase: str) -> Iterator[None]:
        self._ran = self.coverage.forward if phase == "forward" else self.coverage.backward
        earlier = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 wants to be told before `settrace`.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        origin = origin_of(frame.f_code.co_filename)
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_own = origin is Origin.USER or (origin is Origin.PACKAGE and package == self._package)
        if not is_own or self._left <= 0:
            return None
        self.coverage.namespaces[frame.f_code] = frame.f_globals
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        return self._on_instruction

    def _on_instruction(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "opcode":
            self._at, self._left = (frame.f_code, frame.f_lasti), self._left - 1
            self._ran.add(self._at)
        return self._on_instruction

    def before_op(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Is shown each torch call of the code that is followed."""
        coverage, name, at = self.coverage, ops.canonical(name.strip("_")), self._at
        if at is None:
            return
        if self._ran is coverage.forward:
            coverage.operations[name] += 1
            self._calls[at, name] += 1
            coverage.loops |= self._calls[at, name] >= _LEAST_ITERATIONS
        subject = args[0] if args else None
        if type(subject) is not Tensor or subject.layout != torch.strided or subject.is_complex():
            return
        subject, others = subject.detach(), [*args[1:], *kwargs.values()]
        coverage.conjugates_reals |= name == "conj"
        if name in _EQUALITIES and not subject.is_floating_point():
            coverage.sentinels |= {each for each in others if type(each) is int}
        if name in _COMPARISONS or name in _EQUALITIES:
            self._note(
                TensorTest(at, 0, False), subject, others[0], is_equality=name in _EQUALITIES
            )
        elif name in _KINKS or (name in _BOUNDS and subject.is_floating_point()):
            # A whole number after the tensor of `max` or `min` is an axis.
            kinds = (Tensor,) if name in ops.EXTREMES else (Tensor, int, float)
            bounds = _KINKS.get(name) or [each for each in others if type(each) in kinds]
            for number, bound in enumerate(bounds[: 1 if name == "threshold" else 2]):
                self._note(TensorTest(at, number, True), subject, bound, is_equality=False)

    def _note(self, test: TensorTest, subject: Tensor, other: Any, *, is_equality: bool) -> None:
        if is_equality and subject.is_floating_point():
            return  # A test for an exact zero guards one point, which has no slope to measure.
        with contextlib.suppress(RuntimeError, TypeError):  # The op itself is about to raise.
            is_above = torch.eq(subject, other) if is_equality else torch.gt(subject, other)
            seen = [True] * bool(is_above.any()) + [False] * (not is_above.all())
            self.coverage.sides.update((test, side) for side in seen)
            if subject.is_floating_point() and torch.as_tensor(other).numel() == 1:
                self.coverage.thresholds[test] = float(torch.as_tensor(other).detach())


def is_guard(threshold: float) -> bool:
    """Whether a threshold lies just off zero or one, or far out where a format overflows."""
    near = (abs(threshold), abs(1 - abs(threshold)))
    return any(0 < each <= tolerances.LARGEST_GUARD for each in near) or not abs(threshold) < 1e3


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    return {each.offset: each for each in dis.get_instructions(code)}


def _from(code: CodeType, offset: int) -> Iterator[dis.Instruction]:
    listed = _instructions(code).values()
    return (each for each in listed if each.offset >= offset and each.opname != "NOT_TAKEN")


def _ways_out(code: CodeType, offset: int) -> list[Instruction]:
    """Where a conditional jump can lead; nowhere for any other instruction."""
    jump = _instructions(code).get(offset)
    if jump is None or "JUMP" not in jump.opname or "_IF_" not in jump.opname:
        return []
    return [(code, next(_from(code, start)).offset) for start in (offset + 1, jump.argval)]


def _raises(code: CodeType, offset: int) -> bool:
    ends = (each.opname for each in _from(code, offset))
    last = next((name for name in ends if name.startswith(("RAISE", "RERAISE", "RETURN"))), "")
    return "RAISE" in last


def _line_of(instruction: Instruction) -> int:
    code, offset = instruction
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno
