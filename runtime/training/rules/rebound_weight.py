"""An update by hand assigns to its loop variable, so the weights stay as they were."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from gradlint.runtime.codes import parameter_not_updated
from gradlint.runtime.sites import Line
from gradlint.runtime.source import staging
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import OptimiserState
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.updates import Update
from gradlint.runtime.training.wording import LoopFault


class ReboundWeight(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._has_moved = False
        self._fault: LoopFault | None = None

    def after_update(self, state: OptimiserState | None, updates: Sequence[Update]) -> None:
        self._has_moved = True

    def before_pass(self) -> None:
        line = self.history.used_at
        if self._fault is None and line is not None and _rebinds_loop_variable(line):
            self._fault = LoopFault(
                parameter_not_updated.RULE,
                "{names} got gradients, and did not change: this assigns to the loop variable only",
                line,
                self.history.passes[-1].number,
                [each.leaf() for each in self.history.passes[-1].leaves],
                help="update in place under `no_grad`, as in `weight -= rate * weight.grad`",
            )

    def faults(self) -> Iterator[LoopFault]:
        if self._fault is not None and not self._has_moved:
            yield self._fault


def _rebinds_loop_variable(line: Line) -> bool:
    """Whether the line is `p = p - ...`, for a loop variable `p` that is not read again."""
    around = staging.nodes_around(line)
    loop = next((node for node in reversed(around) if isinstance(node, ast.For)), None)
    match next((node for node in around if isinstance(node, ast.Assign)), None):
        case ast.Assign([ast.Name(name)], ast.BinOp(op=ast.Sub() | ast.Add())) as update if loop:
            uses = [n for n in ast.walk(loop) if isinstance(n, ast.Name) and n.id == name]
            is_read_later = any(each.lineno > (update.end_lineno or 0) for each in uses)
            return not is_read_later and any(each in uses for each in ast.walk(loop.target))
    return False
