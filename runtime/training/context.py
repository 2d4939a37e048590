"""What every rule of the loop may look at."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch.distributed as dist
from torch import Tensor

from gradlint.core.findings import Finding
from gradlint.core.monitor import Monitor
from gradlint.results.process import Results
from gradlint.results.ranks import RankRecord
from gradlint.runtime import internals
from gradlint.runtime.record.provenance import ProvenanceTable
from gradlint.runtime.record.recorder import Recorder
from gradlint.runtime.source.declarations import Declarations
from gradlint.runtime.source.parameter_names import assigned_name, parameter_names
from gradlint.runtime.training.communication import Wrapper
from gradlint.runtime.training.history import GradientHistory
from gradlint.runtime.training.wording import LoopFault


@dataclass
class LoopContext:
    recorder: Recorder
    results: Results
    monitor: Monitor
    declarations: Declarations
    history: GradientHistory = field(default_factory=GradientHistory)
    wrappers: list[Wrapper] = field(default_factory=list)
    """The program's `DistributedDataParallel` modules."""
    _names: dict[int, str] = field(default_factory=dict)
    _names_in_models: dict[int, str] = field(default_factory=dict)

    @property
    def provenances(self) -> ProvenanceTable:
        return self.recorder.detach_tracker.provenances

    def name_of(self, leaf: Tensor) -> str:
        if id(leaf) not in self._names:
            # From the heap: the module that ran may be only a part, as an agent's critic is.
            self._names |= parameter_names([], [leaf])
            self._names.setdefault(id(leaf), assigned_name(leaf, self.provenances))
        return self._names[id(leaf)]

    def names_in_models(self, parameters: Sequence[Tensor]) -> list[str]:
        """As the modules that ran know them. They are kept, since the heap is slow to search."""
        known = self._names_in_models
        if new := [each for each in parameters if id(each) not in known]:
            found = parameter_names(self.recorder.sites.models, new)
            known |= {id(p): found.get(id(p)) or assigned_name(p, self.provenances) for p in new}
        return [known[id(each)] for each in parameters]

    def rank_record(self) -> RankRecord | None:
        """Where this rank leaves what the supervisor compares. None in a single process."""
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return None
        return self.results.jobs.setdefault((internals.job(), dist.get_rank()), RankRecord())

    def draft(self, fault: LoopFault) -> Finding | None:
        """The finding for the supervisor to report if the ranks differ; None if it is silenced.

        Only a rank can read the comments and the configuration that would silence it.
        """
        finding = dataclasses.replace(
            fault.finding(str), message=fault.message, subject=fault.evidence.get("op", "")
        )
        return None if self.declarations.silence(fault.rule, finding, None) else finding
