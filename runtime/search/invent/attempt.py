"""Runs a call spec, untraced, and says how far it got."""

from __future__ import annotations

import ast
import enum
import inspect
import linecache
import os
import re
import sys
import time
import traceback
import warnings
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradlint.core.domains import Declared
from gradlint.runtime import internals
from gradlint.runtime.domains import resolve
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.record import ownership
from gradlint.runtime.replay.layout import laid_out
from gradlint.runtime.search.invent.call_spec import CallSpec
from gradlint.runtime.search.invent.subject import Subject
from gradlint.runtime.sites import summarise
from gradlint.runtime.source.definitions import syntax_tree

_LARGEST_OUTPUT = 1 << 18
_OF_BROKEN_CODE = re.compile(
    r"incorrect number of gradients|Backward' object has no|backward\(\) (takes|missing)"
)


class Stage(enum.IntEnum):
    NOTHING = 0
    BUILT = 1
    ENTERED = 2
    """The Function's forward began."""
    RETURNED = 3
    IN_GRAPH = 4
    FINITE = 5
    DIFFERENTIATED = 6
    FINITE_GRADIENT = 7
    ALIVE = 8
    """Some gradient is not zero."""


class _TooSlow(BaseException):
    """No `except Exception` of the code's own may swallow it."""


@dataclass
class Attempt:
    spec: CallSpec
    stage: Stage = Stage.NOTHING
    lines: int = 0
    """How many of the package's lines ran: the further, the fewer checks are left to pass."""
    cost: int = 0
    """How many calls and lines ran. Unlike the time, it is the same in every run."""
    has_neighbours: bool = False
    """Whether other custom Functions are in the graph."""
    error: str = ""
    is_error_certain: bool = False
    """No choice of values explains it."""
    words: frozenset[str] = frozenset()
    """The words of the error, and of the lines that raised it."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """What reached the Function's forward."""
    outputs: list[Tensor] = field(default_factory=list)

    @property
    def is_broken(self) -> bool:
        """Whether its backward could never run."""
        route = self.spec.route
        # How many tensors a starred parameter takes is a guess.
        is_guess = not route.caller and any(hole.is_starred for hole in route.holes)
        return self.stage is Stage.FINITE and self.is_error_certain and not is_guess

    @property
    def progress(self) -> tuple[int, int]:
        # A call that ends well without the Function is no nearer to it for having done more.
        return self.stage, self.lines if self.error else sys.maxsize


class Runner:
    def __init__(self, subject: Subject, declared: Declared, deadline: float) -> None:
        self._declared = declared
        self._subject, self.deadline = subject, deadline
        self._forward = getattr(inspect.unwrap(subject.forward), "__code__", None)
        package = sys.modules.get(subject.module.partition(".")[0])
        folders = [os.path.join(each, "") for each in getattr(package, "__path__", ())]
        self._roots = (*folders, getattr(sys.modules[subject.module], "__file__", None) or "\0")

    def run(self, spec: CallSpec) -> Attempt:
        attempt, lines = Attempt(spec), set[tuple[object, int]]()
        # A loop that never ends for these values must leave time for others.
        limit = (time.thread_time() + self.deadline) / 2 + 0.1

        def on_line(frame: FrameType, event: str, result: object) -> Any:
            if time.thread_time() > limit:
                raise _TooSlow
            attempt.cost += 1
            lines.add((frame.f_code, frame.f_lineno))
            if event == "return" and frame.f_code is self._forward and result is not None:
                attempt.stage = max(attempt.stage, Stage.RETURNED)
            return on_line

        def on_call(frame: FrameType, event: str, result: object) -> Any:
            attempt.cost += 1
            if frame.f_code is self._forward and attempt.stage < Stage.ENTERED:
                attempt.stage, attempt.arguments = Stage.ENTERED, dict(frame.f_locals)
            return on_line if frame.f_code.co_filename.startswith(self._roots) else None

        earlier = sys.gettrace()
        try:
            with warnings.catch_warnings(), torch.enable_grad():
                warnings.simplefilter("ignore")
                sys.settrace(on_call)
                self._run(attempt)
        except _TooSlow:
            attempt.error = "it did not return in time; raise `--timeout`"
        except (Exception, SystemExit) as error:
            sys.settrace(earlier)
            attempt.error, attempt.words = summarise(error), self._words(error)
            is_unbound = type(error) is NameError and not _may_be_imported(error)
            attempt.is_error_certain = is_unbound or bool(_OF_BROKEN_CODE.search(attempt.error))
        finally:
            sys.settrace(earlier)
        attempt.lines = len(lines)
        return attempt

    def _run(self, attempt: Attempt) -> None:
        function, args, kwargs = attempt.spec.invocation()
        attempt.stage = max(attempt.stage, Stage.BUILT)
        args, kwargs = replace_leaves((args, kwargs), Tensor, writable)
        outputs = [each for each in tensors_in(function(*args, **kwargs)) if each.requires_grad]
        attempt.outputs = [each.detach() for each in outputs]
        nodes = list(ownership.walk(each.grad_fn for each in outputs))
        own = [node for node in nodes if self._subject.made(node)]
        attempt.has_neighbours = sum(bool(internals.function_of(n)) for n in nodes) > len(own)
        if not own or not 0 < sum(each.numel() for each in outputs) <= _LARGEST_OUTPUT:
            return
        for name, domains in self._declared:
            given = attempt.arguments.get(name)
            if isinstance(given, Tensor) and resolve(domains, given) is None:
                raise ValueError(f"`{name}` is outside its declared domain")
        attempt.stage = Stage.IN_GRAPH
        if not _all_finite(attempt.outputs):
            return
        attempt.stage, returned = Stage.FINITE, []
        for node in own:
            node.register_hook(lambda gradients, _: returned.extend(tensors_in(gradients)))
        torch.autograd.backward(outputs, [_random_like(each) for each in attempt.outputs])
        attempt.stage = Stage.DIFFERENTIATED
        if _all_finite(returned):
            is_alive = any(each.to_dense().any() for each in returned)
            attempt.stage = Stage.ALIVE if is_alive else Stage.FINITE_GRADIENT

    def _words(self, error: BaseException) -> frozenset[str]:
        texts = [
            linecache.getline(frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_code.co_filename.startswith(self._roots)
        ]
        return frozenset(re.findall(r"\w+", " ".join([*texts[-2:], summarise(error)])))


def _may_be_imported(error: NameError) -> bool:
    """An optional dependency that is missing leaves its name unbound."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    imports = [
        alias.asname or alias.name.partition(".")[0]
        for node in ast.walk(syntax_tree(frame.f_code.co_filename))
        if isinstance(node, (ast.Import, ast.ImportFrom))
        for alias in node.names
    ]
    return error.name in imports or "*" in imports


def writable(tensor: Tensor) -> Tensor:
    is_dense_leaf = tensor.requires_grad and tensor.layout == torch.strided
    return internals.writable_alias(tensor) if is_dense_leaf else tensor


def _random_like(output: Tensor) -> Tensor:
    values = torch.randn_like(output.to_dense())
    return values if output.layout == torch.strided else laid_out(values, output)


def _all_finite(tensors: list[Tensor]) -> bool:
    return all(bool(each.to_dense().isfinite().all()) for each in tensors)
