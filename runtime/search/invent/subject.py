"""A Function or op that `gradlint test` has found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.autograd.graph import Node

from gradlint.runtime import internals
from gradlint.runtime.record.callee import Callee, function_callee, torch_callee


@dataclass(frozen=True)
class Subject:
    name: str
    """The Function's key in the report: `module.Name`, or `namespace::op`."""
    target: Any
    """The Function class, or the op."""
    module: str
    """Where it is defined."""

    @property
    def is_class(self) -> bool:
        return isinstance(self.target, type)

    @property
    def short_name(self) -> str:
        return str(self.target.__name__) if self.is_class else self.callee.short_name

    @property
    def callee(self) -> Callee:
        """As the tracer knows it."""
        target = self.target
        return function_callee(target, target.apply) if self.is_class else torch_callee(target)

    @property
    def forward(self) -> Any:
        """None for an op that is not written in Python."""
        return self.target.forward if self.is_class else internals.implementation_of(self.name)

    def made(self, node: Node) -> bool:
        function = internals.function_of(node)
        if self.is_class:
            return function is self.target
        if operator := function and internals.operator_behind(function):
            return operator == self.callee.name
        # An op's own kernel for the Autograd key applies a Function, in Python or in C++.
        return self.forward is None and (function is not None or "CppNode" in node.name())
