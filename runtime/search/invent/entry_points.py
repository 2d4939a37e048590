"""The ways to a Function: through the package's own wrappers and modules, or straight to it."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradlint.runtime import internals
from gradlint.runtime.search.invent.call_spec import EntryPoint
from gradlint.runtime.search.invent.choices import Chooser, can_be_built, parameters_of
from gradlint.runtime.search.invent.subject import Subject
from gradlint.runtime.search.invent.values import Code, Imported
from gradlint.runtime.source.callers import Caller, callers_of
from gradlint.runtime.source.definitions import syntax_tree
from gradlint.runtime.source.usage import Usages, kept_as_attributes, speaks_of_axes

_MOST_SUBCLASSES = 2


class EntryPoints:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._own = _definitions_of(subject.target if subject.is_class else subject.forward)
        names = {subject.short_name, *(getattr(each, "name", "") for each in self._own[:1])}
        names.add(subject.name.rpartition(".")[2])
        self.names, self.callers = names, callers_of(subject.module, names)
        self._parameters = _own_parameters(subject)
        self._signatures = {name: [each.name for each in self._parameters] for name in names}

    @functools.cached_property
    def takes_batches(self) -> bool:
        return speaks_of_axes(self._with_helpers(self._subject.module, self._own)[0])

    @functools.cached_property
    def kept_on_ctx(self) -> set[str]:
        """The parameters that forward keeps as they are, as in `ctx.alpha = alpha`."""
        return {name for scope in self._own for name in kept_as_attributes(scope)}

    def direct(self) -> EntryPoint:
        subject = self._subject
        scopes = [each.definition for each in self.callers[:3]]
        holes = self._chooser(subject.module, scopes).holes(self._parameters)
        if not subject.is_class:
            return EntryPoint(
                Code(f"torch.ops.{subject.name.replace('::', '.')}", self._home()), holes
            )
        name = subject.name.rpartition(".")[2]
        return EntryPoint(
            Code(name, Imported(subject.module, name, subject.target)), holes, "apply"
        )

    def _home(self) -> Imported:
        """Something to import from the module that registers an op."""
        return Imported(self._subject.module, "__name__", self._subject.module)

    def through_callers(self) -> Iterator[EntryPoint]:
        seen = set()
        for caller in self.callers:
            # A module that cannot be imported is one way less.
            with contextlib.suppress(Exception, SystemExit):
                for route in list(self._through(caller)):
                    if route.caller not in seen:
                        seen.add(route.caller)
                        yield dataclasses.replace(route, guards=caller.guards)

    def _through(self, caller: Caller) -> Iterator[EntryPoint]:
        name = (caller.owner or caller.definition).name
        found = getattr(importlib.import_module(caller.module), name)
        mentioned, method = Imported(caller.module, name, found), caller.definition.name
        chooser = self._chooser(caller.module, [caller.owner or caller.definition])
        if caller.owner is None:
            yield EntryPoint(
                Code(name, mentioned), chooser.holes(parameters_of(found)), caller=name
            )
        elif isinstance(vars(found)[method], (staticmethod, classmethod)):
            holes = chooser.holes(parameters_of(getattr(found, method)))
            yield EntryPoint(Code(name, mentioned), holes, method, caller.name)
        else:
            family = [found, *found.__subclasses__()[:_MOST_SUBCLASSES]]
            yield from (self._by_instance(each, method) for each in family if can_be_built(each))

    def _by_instance(self, cls: type, method: str) -> EntryPoint:
        entry = "forward" if issubclass(cls, torch.nn.Module) else "__call__"
        method = entry if method == "__init__" else method
        chooser = self._chooser(cls.__module__, _definitions_of(cls))
        holes = chooser.holes(parameters_of(getattr(cls, method))[1:])
        if method == entry:
            return EntryPoint(chooser.instance(cls), holes, caller=cls.__name__)
        return EntryPoint(chooser.instance(cls), holes, method, f"{cls.__name__}.{method}")

    def _chooser(self, module: str, scopes: Sequence[ast.AST]) -> Chooser:
        def usages_of(cls: type) -> Usages:
            return self._usages(cls.__module__, _definitions_of(cls))

        usages = self._usages(module, [*scopes, *self._own])
        return Chooser(usages, vars(sys.modules[module]), usages_of)

    def _usages(self, module: str, scopes: Sequence[ast.AST]) -> Usages:
        return Usages(*self._with_helpers(module, scopes))

    def _with_helpers(
        self, module: str, scopes: Sequence[ast.AST]
    ) -> tuple[list[ast.AST], dict[str, list[str]]]:
        """The scopes and the helpers that they call, and the parameters of each helper."""
        scopes, signatures = list(scopes), dict(self._signatures)
        names = [n.id for s in scopes for n in ast.walk(s) if isinstance(n, ast.Name)]
        for name in dict.fromkeys(names):
            helper = vars(sys.modules[module]).get(name)
            is_own = str(getattr(helper, "__module__", "")).startswith(module.partition(".")[0])
            if is_own and name not in signatures and (found := _definitions_of(helper)):
                scopes += found[:1]
                signatures[name] = [each.name for each in parameters_of(helper)]
        return scopes, signatures


def _own_parameters(subject: Subject) -> list[inspect.Parameter]:
    if subject.is_class:
        has_ctx = subject.target.setup_context is torch.autograd.Function.setup_context
        return parameters_of(subject.forward)[has_ctx:]
    return [
        inspect.Parameter(
            each.name,
            inspect.Parameter.KEYWORD_ONLY
            if each.kwarg_only
            else inspect.Parameter.POSITIONAL_ONLY,
            default=each.default_value if each.has_default_value() else inspect.Parameter.empty,
            annotation=str(each.type),
        )
        for each in internals.schema_of(subject.target).arguments
    ]


def _definitions_of(target: Any) -> list[ast.AST]:
    """The syntax trees of a function, or of a class and of its bases outside torch."""
    found: list[ast.AST] = []
    for each in target.__mro__ if isinstance(target, type) else [target]:
        module = str(getattr(each, "__module__", ""))
        path = getattr(sys.modules.get(module), "__file__", None)
        if path and path.endswith(".py") and not module.startswith("torch.nn.modules.module"):
            if module == torch.autograd.Function.__module__:
                break
            name = getattr(each, "__name__", None)
            kinds = (ast.ClassDef, ast.FunctionDef)
            nodes = [n for n in ast.walk(syntax_tree(path)) if isinstance(n, kinds)]
            found += [node for node in nodes if node.name == name][:1]
    return found
