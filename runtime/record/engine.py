"""Routes every backward pass through a function of the tracer's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradlint.runtime import internals
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.sites import hide_own_frames


class _EngineProxy:
    def __init__(self, engine: Any, run_backward: Callable[..., Any]) -> None:
        self._engine = engine
        self._run_backward = run_backward

    @internals.never_compiled
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        compiler = internals.set_compiler(None)
        try:
            return self._run_backward(self._engine.run_backward, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise
        finally:
            internals.set_compiler(compiler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def intercept_engine(patches: Patches, run_backward: Callable[..., Any]) -> None:
    """`run_backward` is given the engine's own method, and then its arguments."""
    owner, name = internals.engine_slot()
    patches.set(owner, name, _EngineProxy(getattr(owner, name), run_backward))
