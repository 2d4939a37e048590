"""Runs the scenarios of fixtures/ranks/replicas.py on gloo ranks, against its inline markers."""

import re
import sys
from pathlib import Path

import pytest

from gradlint.results.checksums import Checksum, differ

SOURCE = (Path(__file__).parents[3] / "fixtures/ranks/replicas.py").read_text()
MARKER = re.compile(r"# expect: (GL\d+) ?(\w*)")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the scenarios fork")


def expected(names):
    scenario = None
    for number, line in enumerate(SOURCE.splitlines(), 1):
        scenario = line[4:].partition("(")[0] if line.startswith("def ") else scenario
        if (marker := MARKER.search(line)) and (not names or scenario in names):
            yield number, *marker.groups()


def as_marked(finding):
    detail = "note" if finding["severity"] == "note" else finding["evidence"].get("cause", "")
    return finding["line"], finding["code"], detail


FOUR = ["bypass", "data_parallel_within_pairs", "spliced_but_not_scaled", "spliced_and_scaled"]


@pytest.mark.parametrize(("world", "names"), [(2, []), (4, FOUR)], ids=["two", "four"])
def test_each_scenario_gets_its_finding_and_no_other(world, names, run_trace):
    target = ("train.py", str(world), "fork", *names)
    run = run_trace(SOURCE, "--steps", "all", target=target, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert (run.summary["program_status"], run.summary["tracer_errors"]) == (0, {}), run.stderr
    assert [*map(as_marked, run.findings)] == [*expected(names)]
    assert all(f["evidence"]["ranks"] == list(range(world)) for f in run.findings)


def test_steps_under_no_sync_may_be_local_sgd_when_the_trace_cuts_them_short(run_trace):
    target = ("train.py", "2", "fork", "never_synced")
    run = run_trace(SOURCE, target=target, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert [(f["code"], f["severity"]) for f in run.findings] == [("GL612", "note")]
    assert (run.status, run.summary["optimiser_steps"]) == (0, 6)


@pytest.mark.parametrize(
    ("other", "is_different"),
    [
        (Checksum(1.001, (0.002, -0.5)), False),
        (Checksum(1.0, (0.0, 0.5)), True),
        (Checksum(2.0, (0.0, -1.0)), True),
        (Checksum(float("inf"), (0.0, -0.5)), False),
    ],
    ids=["rounding", "sign", "scale", "overflow"],
)
def test_what_counts_as_a_difference(other, is_different):
    assert differ([Checksum(1.0, (0.0, -0.5)), other]) is is_different
