"""Functions of pybind extensions, which unlike `torch.ops` tell no mode that they were called."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from torch.overrides import handle_torch_function

from gradlint.runtime import internals
from gradlint.runtime.internals.patches import Patches


def intercept_extensions(patches: Patches, wake: Callable[[], None]) -> None:
    def wrap_functions(module: ModuleType) -> None:
        for name, value in list(vars(module).items()):
            if isinstance(value, BuiltinFunctionType) and "torch.Tensor" in (value.__doc__ or ""):
                patches.set(module, name, _visible(value, f"{module.__name__}.{name}", wake))

    execute = ExtensionFileLoader.exec_module

    def execute_and_wrap(loader: ExtensionFileLoader, module: ModuleType) -> None:
        execute(loader, module)
        if _is_foreign_extension(module):
            wrap_functions(module)

    patches.set(ExtensionFileLoader, "exec_module", execute_and_wrap)
    # `cpp_extension.load` leaves its modules out of `sys.modules`, but not out of the script.
    loaded = [*sys.modules.values(), *_globals_on_stack()]
    modules = frozenset(each for each in loaded if type(each) is ModuleType)
    for module in _foreign_extensions(modules):
        wrap_functions(module)


@functools.lru_cache(maxsize=1)
def _foreign_extensions(modules: frozenset[ModuleType]) -> list[ModuleType]:
    """A test suite starts a trace for every test."""
    return list(filter(_is_foreign_extension, modules))


def _globals_on_stack() -> list[Any]:
    found: list[Any] = []
    frame = sys._getframe(1)
    while frame.f_back is not None:
        frame = frame.f_back
        found += [*frame.f_globals.values(), *frame.f_locals.values()]
    return found


def _is_foreign_extension(module: object) -> bool:
    if type(module) is not ModuleType:
        return False
    is_native = isinstance(vars(module).get("__loader__"), ExtensionFileLoader)
    package = module.__name__.partition(".")[0]
    return (
        is_native and package not in ("torch", "numpy") and package not in sys.stdlib_module_names
    )


def _visible(
    function: Callable[..., Any], name: str, wake: Callable[[], None]
) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            wake()
        if internals.has_active_mode():
            return handle_torch_function(call, (), *args, **kwargs)
        return function(*args, **kwargs)

    vars(call)["extension_name"] = name
    return call
