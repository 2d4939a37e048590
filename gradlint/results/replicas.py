"""Finds the parameters whose copies were equal, got different gradients, and drifted apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from gradlint.core.extent import Extent, ParameterPlace
from gradlint.core.findings import Finding, Severity
from gradlint.core.names import quoted
from gradlint.results.checksums import differ
from gradlint.results.ranks import Copy, Group, ParameterKey, RankRecord, RankStep, Tie

_NAMES_KEPT = 100
_NOISE = 1e-5
"""A gradient below this share of the step's largest may be nothing but rounding."""


def drifting_replicas(ranks: Mapping[int, RankRecord]) -> Iterator[tuple[Finding, Group]]:
    seen: set[tuple[ParameterKey, Group]] = set()
    for at in sorted({at for record in ranks.values() for at in record.steps}):
        found: dict[tuple[object, ...], tuple[Finding, dict[str, None], set[int]]] = {}
        for group in sorted(_groups(ranks, at)):
            present = tuple(rank for rank in group if rank in ranks and at in ranks[rank].steps)
            comparison = _Comparison([ranks[rank] for rank in present], group, at)
            for key, finding in comparison.drifting() if len(present) > 1 else ():
                if (key, group) not in seen:
                    seen.add((key, group))
                    cause = (finding.location, finding.message)
                    _, names, where = found.setdefault(cause, (finding, {}, set()))
                    names[key[0]] = None
                    where.update(present)
        for finding, names, where in found.values():
            yield _named(finding, list(names)), tuple(where)


def _groups(ranks: Mapping[int, RankRecord], at: tuple[int, int]) -> set[Group]:
    steps = [record.steps[at] for record in ranks.values() if at in record.steps]
    return {group for step in steps for _, group in step.ties}


class _Comparison:
    """Compares the parameters of one step among the ranks of one group."""

    def __init__(self, records: Sequence[RankRecord], group: Group, at: tuple[int, int]) -> None:
        self._records, self._group, self._at = records, group, at
        self._steps = [record.steps[at] for record in records]
        self._ties = {tie for step in self._steps for tie, among in step.ties if among == group}
        # What differed when training began is a shard, whatever has drifted since.
        first = [min(key for key in record.steps if key[0] == at[0]) for record in records]
        starts = [record.steps[key] for record, key in zip(records, first, strict=True)]
        keys = {key for step in starts for key in step.copies}
        self._shards = {key for key in keys if not _start_equal(_copies(starts, key))}

    def drifting(self) -> Iterator[tuple[ParameterKey, Finding]]:
        if any(record.averages_weights for record in self._records):
            return
        own = self._steps[0].copies
        largest = max((each.gradient.norm for each in own.values() if each.gradient), default=0)
        for key, copy in own.items():
            copies = _copies(self._steps, key)
            gradients = [each.gradient for each in copies if each.gradient]
            findings = [each.finding for each in copies if each.finding]
            if (
                key not in self._shards
                and len(gradients) == len(findings) == len(self._steps)
                and differ(gradients)
                and max(each.norm for each in gradients) > _NOISE * largest
                and len({each.after for each in copies}) > 1
                and self._is_replica(key, copy)
                and not self._meet_again(key)
            ):
                yield key, self._weighed(findings[0])

    def _weighed(self, finding: Finding) -> Finding:
        record, (own, number) = self._records[0], self._at
        since = [step for (by, at), step in record.steps.items() if by == own and at >= number]
        may_yet_average = record.is_cut_short and all(step.looks_like_local_sgd for step in since)
        return dataclasses.replace(finding, severity=Severity.NOTE) if may_yet_average else finding

    def _meet_again(self, key: ParameterKey) -> bool:
        """Copies that ever return to one value are being kept together."""
        records, were_apart = self._records, False
        for at in sorted(set.intersection(*(set(record.steps) for record in records))):
            copies = _copies([record.steps[at] for record in records], key)
            for weights in ({each.before for each in copies}, {each.after for each in copies}):
                if were_apart and len(weights) == 1 and None not in weights:
                    return True
                were_apart |= len(weights) > 1
        return False

    def _is_replica(self, key: ParameterKey, copy: Copy) -> bool:
        """Shards, too, may start equal: from one seed, or as zeros or ones."""
        if copy.wrapper is not None:
            return copy.wrapper == self._group
        if copy.is_declared_local:
            return False
        role, is_scalar = copy.role, not copy.dimensions
        if not self._shards:
            # All from one seed. Only in plain data parallelism is there no room for a shard.
            if is_scalar or self._ties != {Tie.GRADIENTS}:
                return is_scalar and Tie.GRADIENTS in self._ties and Tie.ROUTING not in self._ties
            # Zeros with an optimiser or a table of their own may be learnt for each sample.
            return role is None or (copy.dimensions == 1 and self._has_random_weights())
        if role is None:
            return True
        if Tie.ROUTING in self._ties:
            return False
        is_apart = role.is_in_norm and self._shards.isdisjoint(role.neighbours)
        return is_scalar or role.is_shared_by_heads or is_apart

    def _has_random_weights(self) -> bool:
        return any(each.wrapper or not each.role for each in self._steps[0].copies.values())


def _copies(steps: Sequence[RankStep], key: ParameterKey) -> list[Copy]:
    """None at all, unless every rank has one."""
    is_everywhere = all(key in step.copies for step in steps)
    return [step.copies[key] for step in steps] if is_everywhere else []


def _start_equal(copies: Sequence[Copy]) -> bool:
    weights = {each.before for each in copies}
    return len(weights) == 1 and None not in weights


def _named(finding: Finding, names: list[str]) -> Finding:
    return dataclasses.replace(
        finding,
        message=finding.message.replace("{names}", quoted(names)),
        subject=names[0],
        evidence={**finding.evidence, "parameters": names[:_NAMES_KEPT]},
        extent=Extent(parameters=frozenset(ParameterPlace("", name) for name in names)),
    )
