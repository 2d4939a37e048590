"""What the pytest files written by `--repro` call. Stored files rely on every name here."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import linecache
import os
import re
import sys
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import gradlint
from gradlint.report import Report
from gradlint.runtime.domains import move_into as move_into
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.replay.layout import as_intermediate, laid_out
from gradlint.runtime.reporting.reproducers import FORMAT_VERSION

Function = Callable[..., Any]
_REGISTERS = re.compile("register_(autograd|vmap)")


def load(name: str, *, path: Path | None = None, module: str | None = None) -> Function:
    """A Function's `apply`, a function or an op, as it is defined now.

    Of the file at `path`, only what the definition needs is run: the rest may be a training run.
    """
    namespace: dict[str, Any] = {"torch": torch, "Tensor": Tensor}
    if module is not None:
        with _importable(os.getcwd()):
            namespace = vars(importlib.import_module(module))
    elif path is not None:
        namespace = _run_definitions(path.resolve(), name)
    if "::" in name:
        namespace, name = {"ops": torch.ops}, "ops." + name.replace("::", ".")
    root, *attributes = name.split(".")
    found = functools.reduce(getattr, attributes, namespace[root])
    function: Function = getattr(found, "apply", found) if isinstance(found, type) else found
    return function


@contextlib.contextmanager
def _importable(folder: str) -> Iterator[None]:
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def _run_definitions(path: Path, name: str) -> dict[str, Any]:
    linecache.checkcache(str(path))
    with tokenize.open(path) as file:
        tree = ast.parse(file.read())
    kinds = (ast.ClassDef, ast.FunctionDef)
    named = [node for node in ast.walk(tree) if isinstance(node, kinds) and node.name == name]
    registrations = [s for s in tree.body if "::" in name and _REGISTERS.search(ast.dump(s))]
    needed: list[ast.stmt] = [*named[-1:], *registrations]
    for statement in needed:
        used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        needed += [each for each in tree.body if each not in needed and used & _bound_by(each)]
    futures = [s for s in tree.body if isinstance(s, ast.ImportFrom) and s.module == "__future__"]
    body = sorted({*futures, *needed}, key=lambda statement: statement.lineno)
    namespace = {"__name__": path.stem, "__file__": str(path), "torch": torch}
    with _importable(str(path.parent)):
        exec(compile(ast.Module(body, []), str(path), "exec"), namespace)
    return namespace


def _bound_by(statement: ast.stmt) -> set[str]:
    """The names that a top-level definition, import or plain assignment binds."""
    if isinstance(statement, (ast.ClassDef, ast.FunctionDef)):
        return {statement.name}
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Try):
        return {name for inner in statement.body for name in _bound_by(inner)}
    is_constant = isinstance(statement, (ast.Assign, ast.AnnAssign)) and not any(
        isinstance(node, ast.Attribute) and node.attr == "apply" for node in ast.walk(statement)
    )
    names = [n for n in ast.walk(statement) if isinstance(n, ast.Name)] if is_constant else []
    return {each.id for each in names if isinstance(each.ctx, ast.Store)}


class Reproducer:
    """One recorded call. Each method traces it in the situation in which it failed."""

    def __init__(self, path: Path) -> None:
        self._saved = torch.load(path, weights_only=True)
        if self._saved["version"] > FORMAT_VERSION:
            raise ValueError(f"{path} was written by a newer gradlint")

    def trace(self, function: Function) -> Report:
        with gradlint.trace() as report:
            self._backward(self._call(function)[1])
        return _decided(report)

    def trace_with_create_graph(self, function: Function) -> Report:
        with gradlint.trace() as report:
            inputs, outputs = self._call(function)
            wanted = [tensor for tensor in inputs if tensor.requires_grad]
            used, incoming = self._seeds(outputs)
            torch.autograd.grad(used, wanted, incoming, create_graph=True, allow_unused=True)
        return _decided(report)

    def trace_two_calls(self, function: Function) -> Report:
        # The second call only disturbs the first, and halving may take it out of a domain.
        with gradlint.trace(ignore=["domain-not-met"]) as report:
            first, second = self._call(function)[1], self._call(function, scale=0.5)[1]
            for outputs in (first, second):
                self._backward(outputs)
        return _decided(report)

    def trace_with_changed_inputs(self, function: Function) -> Report:
        """A Function that saves properly makes backward refuse, which counts as fixed."""
        with gradlint.trace(ignore=["saved-tensor-overwritten"]) as report:
            inputs, outputs = self._call(function)
            with torch.no_grad():
                for tensor in inputs:
                    if tensor.is_floating_point():
                        tensor.mul_(0.5)
            try:
                self._backward(outputs)
            except RuntimeError as error:
                if "modified by an inplace operation" not in str(error):
                    raise
        return report

    def trace_with_changed_outputs(self, function: Function) -> Report:
        with gradlint.trace() as report:
            for output in self._call(function)[1]:
                output.add_(0)
        return report

    def _call(self, function: Function, scale: float = 1.0) -> tuple[list[Tensor], list[Tensor]]:
        @functools.cache
        def fresh(saved: Tensor) -> Tensor:
            values = saved.detach() * scale if saved.requires_grad else saved
            copy = laid_out(values, saved.detach(), with_context=True)
            # An intermediate, unlike a leaf, may be written to.
            is_intermediate = saved.requires_grad and saved.layout == torch.strided
            copy.requires_grad_(saved.requires_grad)
            return as_intermediate(copy) if is_intermediate else copy

        args, kwargs = replace_leaves((self._saved["args"], self._saved["kwargs"]), Tensor, fresh)
        with contextlib.ExitStack() as stack:
            for device_type, dtype in self._saved["autocast"].items():
                stack.enter_context(torch.autocast(device_type, dtype))
            result = function(*args, **kwargs)
        return tensors_in((args, kwargs)), tensors_in(result)

    def _seeds(self, outputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        saved = self._saved["incoming"] or {n: torch.ones_like(o) for n, o in enumerate(outputs)}
        used = [position for position in saved if outputs[position].requires_grad]
        incoming = [laid_out(saved[n], saved[n], with_context=True) for n in used]
        return [outputs[position] for position in used], incoming

    def _backward(self, outputs: list[Tensor]) -> None:
        torch.autograd.backward(*self._seeds(outputs))


def _decided(report: Report) -> Report:
    undecided = [r["reason"] for r in report.summary["reasons"] if r["status"] != "surrogate"]
    if undecided and not report.failing():
        raise AssertionError(f"the call could not be checked: {undecided[0]}")
    return report
