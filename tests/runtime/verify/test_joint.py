"""Calls that span ranks. One program runs every step, on two and on four gloo ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[3] / "fixtures/ranks/joint.py"
RIGHT = {
    2: """gather gather_in_bfloat16 reduce_scatter mean all_to_all broadcast functional megatron
    split_and_gather split_and_gather_rescaled torchs_own torchs_functional weight_averaged
    batch_norm vocabulary custom_op dtensor to_local flat_shards raises_in_float64
    sends_more_in_float64 reduce_to_root megatron_in_place lists uneven operator_in_place
    functional_broadcast read_early too_large_in_float64""",
    4: "ring megatron_in_pairs dtensor_on_a_mesh",
}
RIGHT = [(size, name) for size, names in RIGHT.items() for name in names.split()]
WRONG = [
    (2, "gather_unsummed", "Tested", "is not summed over the 2 ranks"),
    (2, "gather_unsummed_in_bfloat16", "Tested", "is not summed over the 2 ranks"),
    (2, "broadcast_unsummed", "Tested", "is not summed over the 2 ranks"),
    (2, "functional_averaged", "Tested", "is 1/2 of the true one"),
    (2, "operator_in_place_averaged", "Tested", "is 1/2 of the true one"),
    (2, "mean_undivided", "Tested", "is 2 times the true one"),
    (2, "all_to_all_flipped", "Tested", "is not the derivative"),
    (2, "identity_on_own_data", "Tested", "their values differ"),
    (2, "megatron_averaged", "Enter", "is 1/2 of the true one"),
    (2, "megatron_summed_twice", "Leave", "is 2 times the true one"),
    (2, "split_misordered", "Enter", "is not the derivative"),
    (2, "batch_norm_local", "Normalise", "is not the derivative"),
    (2, "vocabulary_unmasked", "CrossEntropy", "is not the derivative"),
    (2, "dtensor_in_a_wrong_function", "Wrong", "wrong gradient for `x`"),
    (4, "gather_averaged", "Tested", "is 1/4 of the true one"),
    (4, "ring_one_way", "Tested", "is not the derivative"),
    (4, "gather_unsummed_in_pairs", "Tested", "is not summed over the 2 ranks"),
]
UNDECIDED = [
    (2, "clipped", "surrogate", "clips or compresses"),
    (2, "quantised", "inconclusive", "no slope"),
    (2, "selected", "inconclusive", "no slope"),
    (2, "zero_gradient", "inconclusive", "convention is unknown"),
    (2, "to_local_unsummed", "inconclusive", "grad_placements"),
    (2, "stale", "inconclusive", "another gradient"),
    (2, "irreproducible", "inconclusive", "another output"),
    (2, "right_for_this_loss", "inconclusive", "only for the incoming gradient"),
    (2, "accumulated_elsewhere", "inconclusive", "may accumulate itself"),
    (2, "unequal_weights", "inconclusive", "differs between ranks"),
    (2, "from_anyone", "inconclusive", "cannot be replayed"),
    (2, "other_calls", "skipped", "equally often"),
    (2, "out_of_time", "skipped", "another rank"),
    (2, "absent", "skipped", "did not join"),
    (2, "after_absence", "skipped", "did not join"),
    (4, "absent_in_pairs", "skipped", "did not join"),
    (4, "out_of_memory_in_pairs", "skipped", "did not join"),
    (4, "dies", "skipped", "did not join"),
]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Of one step, from each rank that lived to write them."""
    folder, steps = tmp_path_factory.mktemp("ranks"), [(2, "residual_overwritten"), *RIGHT]
    steps += [*WRONG, *UNDECIDED]
    jobs = [f"{size}:" + ",".join(s[1] for s in steps if s[0] == size) for size in (2, 4)]
    environment = {**os.environ, "GRADLINT_DEBUG": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [sys.executable, PROGRAM, folder, *jobs], check=True, timeout=400, env=environment
    )

    def of(size, name):
        files = sorted((folder / str(size)).glob("*.json"))
        assert len(files) == {2: 2, 4: 3}[size]
        found = [json.loads(file.read_text())[name] for file in files]
        assert all(report["is_unchanged"] for report in found)
        return found

    return of


@pytest.mark.parametrize(("size", "name"), RIGHT)
def test_every_node_of_a_right_step_is_verified(size, name, reports):
    for report in reports(size, name):
        assert (report["findings"], report["summary"]["reasons"]) == ([], [])
        assert report["summary"]["verified"] > 4


@pytest.mark.parametrize(("size", "name", "subject", "words"), WRONG)
def test_a_wrong_backward_is_named_with_its_cause(size, name, subject, words, reports):
    for report in reports(size, name):
        (finding,) = report["findings"]
        assert (finding["code"], finding["subject"]) == ("GL501", subject)
        assert words in finding["message"]


def test_a_reduction_in_place_is_reported_where_it_does_harm(reports):
    (finding,) = reports(2, "residual_overwritten")[0]["findings"]
    assert "another branch has yet to read" in finding["message"]


def test_the_finding_is_at_the_line_to_edit(reports):
    (finding,) = reports(2, "batch_norm_local")[0]["findings"]
    assert "return (grad - shift" in PROGRAM.read_text().splitlines()[finding["line"] - 1]


@pytest.mark.parametrize(("size", "name", "status", "words"), UNDECIDED)
def test_what_cannot_be_decided_gets_its_reason(size, name, status, words, reports):
    report = reports(size, name)[0]
    assert (report["findings"], report["summary"][status] > 0) == ([], True)
    assert all(words in each["reason"] for each in report["summary"]["reasons"])


def test_a_rank_that_comes_late_skips_the_call_too(reports):
    (reason,) = reports(2, "after_absence")[1]["summary"]["reasons"]
    assert "did not join" in reason["reason"]


def test_a_rank_that_runs_out_of_memory_says_so(reports):
    (reason,) = reports(4, "out_of_memory_in_pairs")[2]["summary"]["reasons"]
    assert "memory" in reason["reason"]
