"""Makes one report of the results of all the processes of a run."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from gradlint.core.expectations import expectations_to_json
from gradlint.core.findings import Finding, in_source_order
from gradlint.report import Report
from gradlint.results.across_ranks import findings_across_ranks
from gradlint.results.evidence import to_json
from gradlint.results.process import Key, Results
from gradlint.results.status import Status
from gradlint.results.undecided import undecided_functions


def merge(processes: Sequence[Results]) -> Report:
    """One report for all the processes of a run."""
    total = Results()
    ranks: dict[Key, set[int]] = collections.defaultdict(set)
    processes = sorted(processes, key=lambda results: results.rank or 0)
    for results in processes:
        total.absorb(results)
        for key in results.provisional | results.findings:
            ranks[key] |= set() if results.rank is None else {results.rank}
    for finding, group in findings_across_ranks(processes):
        key = (finding.code, finding.path, finding.line)
        total.add(key, finding, 0)
        ranks[key].update(group)
    findings = [
        _with_spread(finding, total.occurrences[key], ranks[key])
        for key, finding in total.findings.items()
    ]
    summary = _summary(total, undecided_functions(total, processes))
    if traced := {
        results.rank for results in processes if results.steps and results.rank is not None
    }:
        summary["ranks"] = sorted(traced)
    # The graphs are combined only when they are drawn, as a block merges after every change.
    graphs = tuple(results.graph for results in processes)
    return Report(in_source_order(findings), summary, graphs)


def _with_spread(finding: Finding, occurrences: int, ranks: set[int]) -> Finding:
    evidence = dict(finding.evidence)
    if occurrences > 1:
        evidence["occurrences"] = occurrences
    if len(modules := finding.extent.modules) > 1:
        evidence["modules"] = modules
    if ranks:
        evidence["ranks"] = sorted(ranks)
        label = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"
        finding = dataclasses.replace(finding, message=f"{finding.message} (on {label})")
    return dataclasses.replace(finding, evidence=evidence)


def _summary(results: Results, undecided: dict[str, str]) -> dict[str, Any]:
    by_status = dict.fromkeys((status.value for status in Status), 0)
    for group, nodes in results.nodes.items():
        by_status[group.status.value] += nodes
    explained = [(group, nodes) for group, nodes in results.nodes.items() if group.cause]
    explained.sort(key=lambda each: (-each[1], each[0].reason, each[0].status))
    return {
        "nodes": sum(by_status.values()),
        **by_status,
        "repeated": results.repeated,
        "failed_again": {
            "nodes": results.failed_again.total(),
            "custom_functions": {
                name: nodes for name, nodes in results.failed_again.items() if name and nodes
            },
        },
        "steps": results.steps,
        "optimiser_steps": results.updates,
        "optimisers": results.optimisers,
        "watched": results.watched,
        "reasons": [
            {
                "status": group.status.value,
                "reason": group.reason,
                "subject": group.subject,
                "cause": group.cause,
                "nodes": nodes,
            }
            for group, nodes in explained
        ],
        "custom_functions": {
            name: {status.value: nodes for status, nodes in counts.items()}
            for name, counts in sorted(results.functions.items())
        },
        "evidence": {name: to_json(entries) for name, entries in sorted(results.evidence.items())},
        "undecided_functions": undecided,
        "undeclared_surrogates": dict(sorted(results.undeclared.items())),
        "unreached_functions": sorted(
            results.defined - {*results.functions, *results.evidence, *undecided}
        ),
        "unmatched_only": [pattern for pattern, found in results.only_matches.items() if not found],
        "expectations": list(expectations_to_json(results.expectations)),
        "partial_cuts": [dataclasses.asdict(cut) for cut in results.partial_cuts.values()],
        "tracer_errors": dict(results.internal_errors),
        "torch": results.torch_version,
        "program_status": None,
    }
