"""Finds wrong and missing gradients in PyTorch code.

PYTEST_DONT_REWRITE: under `gradlint trace -m pytest`, this is imported before pytest could.
"""

from __future__ import annotations

import os

from gradlint.version import __version__

# Not `typing.TYPE_CHECKING`: every Python process under `gradlint trace` imports this package.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from contextlib import AbstractContextManager
    from os import PathLike
    from typing import Any

    from gradlint.report import GradientError, Report

__all__ = ["GradientError", "__version__", "trace", "verify"]

# In a clone, `rules/` and `runtime/` lie beside this package, and the clone hides an installed
# copy from any `python -m` that is run there.
if not os.path.isdir(os.path.join(os.path.dirname(__file__), "rules")):
    __path__.append(os.path.dirname(os.path.dirname(__file__)))


def __getattr__(name: str) -> type[GradientError]:
    if name != "GradientError":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gradlint.report import GradientError

    return GradientError


def trace(
    *,
    select: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    order: int = 1,
    quick: bool = False,
    only: Sequence[str] = (),
    start_step: int = 1,
    time_budget: float | None = None,
    repro: str | PathLike[str] | None = None,
    require_verified: bool = False,
    watch: bool = False,
    explore: bool = False,
    expect_independent: int | str | Sequence[int | str] | None = None,
    expect_causal: int | str | Sequence[int | str] | None = None,
) -> AbstractContextManager[Report]:
    """Check every backward inside a `with` block; its forward must run in the block too.

    The arguments mean the same as the flags of `gradlint trace`. With `require_verified`, leaving
    the block raises `GradientError` if a custom Function ran and was not decided.
    """
    from gradlint.core.expectations import CAUSAL, INDEPENDENT, parse_expectations
    from gradlint.core.options import TraceOptions
    from gradlint.process.block import trace_block

    expected = {INDEPENDENT: expect_independent, CAUSAL: expect_causal}
    options = TraceOptions(
        select=None if select is None else tuple(select),
        ignore=tuple(ignore),
        order=order,
        quick=quick,
        only=tuple(only),
        start_step=start_step,
        time_budget=time_budget,
        repro=None if repro is None else str(repro),
        require_verified=require_verified,
        watch=watch,
        explore=explore,
        expectations=tuple(
            expectation
            for kind, given in expected.items()
            if given is not None
            for expectation in parse_expectations(kind, given)
        ),
    )
    return trace_block(options)


def verify(
    function: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    explore: bool = False,
    order: int = 1,
) -> Report:
    """Check the gradients of one call of a Function class, a callable or a module.

    `args` is a tuple of arguments, or a single one. `reference` is a plain implementation with the
    same signature, against which outputs and gradients are held too. `explore` also tries other
    sizes, layouts and options, and `order=2` the second derivative.

    Raises `GradientError` on a failing finding, and if anything was left undecided.
    """
    __tracebackhide__ = True
    from gradlint.core.options import TraceOptions
    from gradlint.process.block import verify_call

    options = TraceOptions(order=order, explore=explore, spares_packages=False)
    return verify_call(function, args, kwargs, reference, options)
