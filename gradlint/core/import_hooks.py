"""Runs a callback once a module has been imported, without importing it."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _Finder:
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    self.cancel()
                    self._callback(module)

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec

    def cancel(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> Callable[[], None]:
    """Calls back at once if the module is there already. Returns a function that cancels."""
    finder = _Finder(name, callback)
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, finder)
    return finder.cancel
