"""The findings that no one rank can make alone."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Mapping, Sequence

from gradlint.core.findings import Finding
from gradlint.results.checksums import are_finite, differ
from gradlint.results.process import Results
from gradlint.results.ranks import Crossing, Group, RankRecord
from gradlint.results.replicas import drifting_replicas


def findings_across_ranks(processes: Sequence[Results]) -> Iterator[tuple[Finding, Group]]:
    jobs: dict[Hashable, list[tuple[int, RankRecord]]] = collections.defaultdict(list)
    for results in processes:
        for (job, rank), record in results.jobs.items():
            jobs[job].append((rank, record))
    for members in jobs.values():
        # A rank that is there twice belongs to two jobs, which cannot be told apart.
        if len(ranks := dict(members)) == len(members):
            yield from drifting_replicas(ranks)
            yield from _wrong_crossings(ranks)


def _wrong_crossings(ranks: Mapping[int, RankRecord]) -> Iterator[tuple[Finding, Group]]:
    by_key: dict[Hashable, dict[int, Crossing]] = collections.defaultdict(dict)
    for rank, record in ranks.items():
        for key, crossing in record.crossings.items():
            by_key[key][rank] = crossing
    for crossings in by_key.values():
        checksums = [each.checksum for each in crossings.values() if each.checksum]
        if checksums and not (len(checksums) > 1 and are_finite(checksums)):
            continue
        is_different = bool(checksums) and differ(checksums)
        for rank, crossing in crossings.items():
            if finding := crossing.if_different if is_different else crossing.if_equal:
                yield finding, (rank,)
