"""Which of a Function's gradients `check` has derived, and what stopped it on the others."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from gradlint.core.conventions import TRANSPARENT_DECORATORS
from gradlint.core.names import quoted

if TYPE_CHECKING:
    from gradlint.static.model import FunctionModel


class Coverage(NamedTuple):
    name: str
    derived: list[str]
    """The inputs whose gradient was compared with the derivative of forward."""
    obstacles: list[str]

    @property
    def is_complete(self) -> bool:
        return bool(self.derived) and not self.obstacles

    def __str__(self) -> str:
        done = [f"derived for {quoted(self.derived)}"] if self.derived else []
        left = [f"stopped by {', and by '.join(self.obstacles)}"] if self.obstacles else []
        return f"{self.name}: {'; '.join(done + left)}"


def coverage_of(function: FunctionModel) -> Coverage:
    derived = [verdict.input_name for verdict in function.verdicts]
    obstacles = list(dict.fromkeys(function.judgement.obstacles.values()))
    if derived and function.has_star_inputs:
        obstacles.append("starred inputs")
    if derived and not function.is_exhaustive:
        obstacles.append("more branches than it follows")
    return Coverage(function.name, derived, obstacles or ([] if derived else [_obstacle(function)]))


def _obstacle(function: FunctionModel) -> str:
    """For a Function of which no input's gradient could even be singled out."""
    from gradlint.static.derive.evaluate import needs_sizes
    from gradlint.static.derive.tensor import OutOfReach
    from gradlint.static.source.discover import decorators_of

    definition = function.definition
    if function.intent.surrogate:
        return "its declaration as a surrogate"
    if not definition.is_complete:
        return "a base class or a method whose source cannot be read"
    if not definition.forward or not definition.backward:
        return f"the lack of a {'backward' if definition.forward else 'forward'}"
    for method in (definition.forward, definition.setup_context, definition.backward):
        for name in decorators_of(method):
            if name not in TRANSPARENT_DECORATORS:
                return f"the decorator `{name}`"
    results = [path.gradients for path in function.paths if path.gradients]
    if not results:
        return "code that raises, or cannot be followed to its end"
    try:
        needs_sizes(result.term for result in results)
    except OutOfReach as obstacle:
        return str(obstacle)
    if function.has_star_inputs or any(result.slots is None for result in results):
        return "a number of gradients that is not known"
    return "a backward that returns no gradient"
