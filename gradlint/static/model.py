"""The model of one Function, which is all that a rule sees."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from gradlint.core.findings import Severity
from gradlint.static.events import Event
from gradlint.static.paths import FunctionPaths, Path, Returned

if TYPE_CHECKING:
    import libcst as cst

    from gradlint.static.derive.verdict import Derivation, Judgement
    from gradlint.static.derive.witness import Witness
    from gradlint.static.kernels.usage import KernelUsage

__all__ = ["FunctionModel", "Path", "Returned"]

E = TypeVar("E", bound=Event)


@dataclass
class FunctionModel(FunctionPaths):
    forward_mode: FunctionModel | None = None
    """The same Function with `jvp` for its backward, and tangents for its incoming gradients."""
    undecorated: FunctionModel | None = None
    """The same Function without its unknown decorators. It shows only what no decorator could
    change, such as the names that a method binds."""

    @property
    def name(self) -> str:
        return self.definition.name

    @functools.cached_property
    def judgement(self) -> Judgement:
        from gradlint.static.derive.verdict import judge

        return judge(self)

    @property
    def verdicts(self) -> list[Derivation]:
        """For each input whose gradient is within reach: how it compares with the derivative."""
        return self.judgement.verdicts

    @functools.cached_property
    def jvp_verdicts(self) -> list[Derivation]:
        """For each input whose gradient is right, and along which `jvp` is wrong."""
        from gradlint.static.derive.verdict import judge_jvp

        return judge_jvp(self, self.forward_mode, self.verdicts) if self.forward_mode else []

    @functools.cached_property
    def kernels(self) -> KernelUsage | None:
        """How it calls Triton and C kernels; None if it reaches none."""
        from gradlint.static.kernels.reach import may_reach_kernel

        if not may_reach_kernel(self.definition):
            return None
        from gradlint.static.kernels.calls import follow

        return follow(self.definition)

    def in_every_mode(self) -> FunctionModel:
        """The same Function, if a backward may follow whatever its mode options say."""
        paths = [replace(p, is_plausible=True) if p.mode_option else p for p in self.paths]
        return replace(self, paths=paths)

    def domain_that_explains(self, verdict: Derivation) -> tuple[str, str] | None:
        from gradlint.static.derive.verdict import domain_that_explains

        return domain_that_explains(verdict, self.intent)

    def witness(self, verdict: Derivation) -> Witness | None:
        from gradlint.static.derive.witness import find_witness

        return find_witness(verdict.problem, verdict.failed)

    def gets_none(self, slot: int) -> bool:
        """Whether backward is known to return None for the input on every path."""
        returned = [path.gradients.slots for path in self.paths if path.gradients]
        return bool(returned) and all(
            slots and slot < len(slots) and slots[slot].is_none for slots in returned
        )

    def is_likely(self, path: Path) -> bool:
        """Plausible, or taken as soon as one input is frozen while another still trains."""
        if path.is_plausible or any(term.op != "needs_grad" for term in path.decisions):
            return path.is_plausible
        slots = range(len(path.inputs))
        frozen = [slot for slot in slots if path.needs_grad(slot) is False]
        others_train = any(self.gets_gradient(slot) for slot in slots if slot not in frozen)
        return others_train and len(frozen) == list(path.decisions.values()).count(False) == 1

    def faults(self, on_path: Callable[[Path], Iterable[E]]) -> Iterator[tuple[E, Path, Severity]]:
        """Each faulty event once: an error if every path that gets there has it, a warning if a
        likely path has it, and otherwise not at all."""
        hits: dict[cst.CSTNode, dict[Path, E]] = {}
        for path in self.paths:
            for event in on_path(path):
                hits.setdefault(event.site.node, {}).setdefault(path, event)
        for node, events in hits.items():
            reaching = [path for path in self.paths if id(node) in path.reached]
            well_sampled = self.is_exhaustive or len(reaching) > len(self.paths) // 2
            plausible = [path for path in events if self.is_likely(path)]
            path = (plausible or list(events))[0]
            if well_sampled and all(each in events for each in reaching):
                yield events[path], path, Severity.ERROR
            elif plausible:
                yield events[path], path, Severity.WARNING
