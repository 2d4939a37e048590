"""The section at the end of the run: what was verified, and what the suite never reached."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from gradlint.output.coverage import function_counts, gaps, split
from gradlint.output.text import counted, harmless

if TYPE_CHECKING:
    from gradlint.pytest_plugin.traced_test import Digest

_VERIFIED = "Functions verified"
_NOT_VERIFIED = "Functions not verified"
_GRADCHECK = "Functions run only through gradcheck, which is not traced"
_NEVER = "Functions imported but never exercised"
_REMARKS_SHOWN = 20


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._digests: list[Digest] = []
        self._imported: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if digest := getattr(report, "gradlint", None):
            self._digests.append(digest)

    def pytest_sessionfinish(self) -> None:
        if "torch" in sys.modules:
            from gradlint.runtime.session.usage import own_functions

            self._imported |= own_functions()
        getattr(self._config, "workeroutput", {})["gradlint"] = sorted(self._imported)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """xdist's controller imports no test, so each worker tells it what they import."""
        self._imported.update(getattr(node, "workeroutput", {}).get("gradlint", ()))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._digests:
            terminalreporter.section("gradlint")
            for line in (self._totals(), *self._functions(), *self._remarks(), *self._gaps()):
                terminalreporter.line(harmless(line))

    def _totals(self) -> str:
        steps = [digest["steps"] for digest in self._digests if digest["steps"]]
        if not steps:
            return "No traced test ran a backward, so nothing was checked."
        passes = f"{sum(steps)} backward pass{'es' * (sum(steps) > 1)}"
        return f"Traced {passes} in {counted(len(steps), 'test')}. Nodes: {split(self._nodes())}."

    def _nodes(self) -> collections.Counter[str]:
        nodes: collections.Counter[str] = collections.Counter()
        for digest in self._digests:
            nodes.update(digest["nodes"])
        return nodes

    def _undecided(self) -> dict[str, str]:
        return dict(sorted(pair for each in self._digests for pair in each["undecided"].items()))

    def _resolution(self, name: str) -> float | None:
        """The coarsest of any test."""
        found = [each["resolutions"][name] for each in self._digests if name in each["resolutions"]]
        return max(found, default=None)

    def _functions(self) -> Iterator[str]:
        traced: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for digest in self._digests:
            for name, counts in digest["functions"].items():
                traced[name].update(counts)
        ran = {name for digest in self._digests for name in digest["ran"]}
        in_gradcheck = {name for digest in self._digests for name in digest["in_gradcheck"]}
        undecided = self._undecided()
        groups: dict[str, list[str]] = {
            _VERIFIED: [],
            _NOT_VERIFIED: [],
            _GRADCHECK: [],
            _NEVER: [],
        }
        for name in sorted({*traced, *undecided, *ran, *in_gradcheck, *self._imported}):
            nodes, reason = traced.get(name), undecided.get(name)
            if nodes:
                is_right = nodes["verified"] and not (nodes["failed"] or nodes["surrogate"])
                resolution = self._resolution(name) if is_right and not reason else None
                entry = f"{name} ({function_counts(nodes, resolution)})"
                heading = _VERIFIED if is_right and not reason else _NOT_VERIFIED
                groups[heading].append(f"{entry}: {reason}" if reason else entry)
            elif reason:
                groups[_NOT_VERIFIED].append(f"{name} (undecided): {reason}")
            elif name in ran:
                groups[_NOT_VERIFIED].append(f"{name} (it ran, but not as a traced node)")
            else:
                groups[_GRADCHECK if name in in_gradcheck else _NEVER].append(name)
        for heading, entries in groups.items():
            if entries:
                yield f"{heading}:"
                yield from (f"  {entry}" for entry in entries)

    def _remarks(self) -> Iterator[str]:
        remarks = sorted({line for digest in self._digests for line in digest["remarks"]})
        shown = remarks if self._config.option.verbose > 0 else remarks[:_REMARKS_SHOWN]
        if remarks:
            yield "Findings that failed no test:"
            yield from (f"  {line}" for line in shown)
        if len(shown) < len(remarks):
            yield f"  and {len(remarks) - len(shown)} more; -v lists them"
        for error in sorted({e for digest in self._digests for e in digest["tracer_errors"]}):
            yield f"A fault in gradlint left some calls unchecked: {error}"

    def _gaps(self) -> Iterator[str]:
        """Comes last, so that a green run does not end in false calm."""
        nodes = self._nodes()
        errors = collections.Counter(e for digest in self._digests for e in digest["tracer_errors"])
        summary = {"undecided_functions": self._undecided(), "tracer_errors": errors}
        found = list(gaps({**nodes, "nodes": nodes.total(), **summary}))
        if silenced := sum(digest["has_silenced"] for digest in self._digests):
            found.append(f"a node failed under a silenced rule in {counted(silenced, 'test')}")
        if found:
            yield f"Not all is verified: {' and '.join(found)}."
