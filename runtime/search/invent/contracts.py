"""Signs that a Function's arguments must agree with each other in a way that cannot be guessed."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import re
from collections.abc import Iterator

import torch

from gradlint.runtime.search.invent.attempt import Attempt, Runner, Stage
from gradlint.runtime.search.invent.entry_points import EntryPoints
from gradlint.runtime.search.invent.screening import plain_gap, singles_out_zeros
from gradlint.runtime.search.invent.values import ArgumentSpec, Code
from gradlint.runtime.source.origins import Origins


def contracts_of(
    attempt: Attempt, routes: EntryPoints, runner: Runner, *, is_scaled: bool
) -> Iterator[str]:
    """`is_scaled`: the gradient is off by the same factor on any values, which neither the
    choice of a function nor a link between tensors would cause."""
    spec = attempt.spec
    for hole in spec.holes:
        if isinstance(value := spec[hole], Code) and value.is_opaque and not is_scaled:
            yield f"`{hole.name}` was an arbitrary function"
        elif isinstance(value, Code) and re.fullmatch(r"-?\d+\.\d+", value.template):
            other = spec.given({hole: Code(str(float(value.template) / 2))})
            if _is_unread(attempt, runner.run(other)) and plain_gap(other) != plain_gap(spec):
                yield f"only backward reads `{hole.name}`, which may be there to set the gradient"
    if singles_out_zeros(spec):
        yield "forward singles out exact zeros, so an input may be meant to be binary"
    if is_scaled:
        return
    for hole, array in spec.arrays.items() if len(spec.arrays) > 1 else ():
        if array.is_float and _ignores(attempt, hole, runner):
            yield f"forward does not read `{hole.name}`, which others may have been computed from"
    if spec.route.caller is None:
        is_array = [hole in spec.arrays for hole in spec.route.holes]
        names = [hole.name for hole in spec.route.holes]
        for caller in routes.callers:
            for first, second in _derived_pairs(caller.definition, routes.names, is_array):
                yield f"`{caller.name}` computes `{names[first]}` and `{names[second]}` together"


def _ignores(attempt: Attempt, hole: ArgumentSpec, runner: Runner) -> bool:
    """A new scale is not proof enough: forward may divide weights by their sum."""
    spec, array = attempt.spec, attempt.spec.arrays[hole]
    scaled = runner.run(spec.given({hole: dataclasses.replace(array, factor=1.25)}))
    if not _is_unread(attempt, scaled):
        return False
    contents = "between 0 and 1" if array.contents == "positive" else "positive"
    redrawn = runner.run(spec.given({hole: dataclasses.replace(array, contents=contents)}))
    return redrawn.stage < Stage.FINITE or _is_unread(attempt, redrawn)


def _is_unread(attempt: Attempt, other: Attempt) -> bool:
    if other.stage < Stage.FINITE:
        return False
    pairs = zip(attempt.outputs, other.outputs, strict=False)
    return all(torch.equal(a.to_dense(), b.to_dense()) for a, b in pairs)


def _derived_pairs(
    caller: ast.FunctionDef, names: set[str], is_array: list[bool]
) -> Iterator[tuple[int, int]]:
    """The positions of two arguments of the Function, of which one is made from the other."""
    origins = Origins(caller)
    for call in ast.walk(caller):
        if isinstance(call, ast.Call) and names & set(ast.unparse(call.func).split(".")):
            arrays = [
                n for n, (_, is_one) in enumerate(zip(call.args, is_array, strict=False)) if is_one
            ]
            for first, second in itertools.combinations(arrays, 2):
                if origins.of(call.args[first]) & origins.of(call.args[second]):
                    yield first, second
