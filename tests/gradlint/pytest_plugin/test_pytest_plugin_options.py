"""The plugin's markers, limits and files."""

import json
import re
from xml.etree import ElementTree

import pytest

from tests.gradlint.pytest_plugin.test_pytest_plugin import OPS, listed

PRELUDE = "import pytest, torch\nfrom ops import *\n"
INTENT = """
class Writes(Good):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        result = x * x
        x.data.add_(1e-12)
        return result

def test_gradcheck_is_not_enough():
    assert torch.autograd.gradcheck(Writes.apply, torch.rand(3).double().requires_grad_())

@pytest.mark.parametrize("size", [2, 3])
def test_gradcheck_once(size):
    x = torch.rand(size).double().requires_grad_()
    state = torch.get_rng_state()
    assert torch.autograd.gradcheck(Gradchecked.apply, x)
    assert x.grad is None and torch.equal(state, torch.get_rng_state())

def test_gradcheck_refuses():
    x = torch.rand(3).double().requires_grad_()
    assert not torch.autograd.gradcheck(OptedOut.apply, x, raise_exception=False)

def test_asks_for_infinity():
    x = torch.zeros(2, requires_grad=True)
    assert torch.autograd.grad(x.sqrt().sum(), x)[0].isinf().all()

def test_trains_on_infinity():
    x = torch.zeros(2, requires_grad=True)
    for differentiate in (torch.autograd.grad, lambda loss, _: loss.backward()):
        differentiate(x.sqrt().sum(), x)

@pytest.mark.gradlint(ignore="GL50")
def test_ignored():
    run(Bad)

@pytest.mark.gradlint(ignore="GL517")
def test_ignores_another():
    run(Bad)

@pytest.mark.gradlint(expect=["incorrect-gradient"])
def test_expected():
    run(Bad)

@pytest.mark.gradlint(expect="GL501")
def test_expected_in_vain():
    run(Good)

@pytest.mark.gradlint(ignore="GL999")
def test_bad_marker(): ...

@pytest.mark.gradlint("GL501")
def test_marker_without_a_keyword(): ...

@pytest.mark.gradlint(expect=501)
def test_marker_with_a_number(): ...
"""


def test_gradchecks_markers_and_returned_infinities(run_pytest, tmp_path):
    (tmp_path / "gradlint.toml").write_text('[functions."ops.Godo"]\n[functions."ops.Unus*"]')
    files = ("--gradlint-output-format=junit", "--gradlint-output-file=out")
    done = run_pytest("--gradlint", "-rfE", *files, ops=OPS, test_intent=PRELUDE + INTENT)
    lines = done.stdout.splitlines()
    assert [line.split()[1].partition("::test_")[2] for line in lines if line[:6] == "FAILED"] == [
        "gradcheck_is_not_enough",
        "trains_on_infinity",
        "ignores_another",
        "expected_in_vain",
    ], done.stdout
    assert "gradlint did not find GL501" in done.stdout
    assert "in the marker's `ignore`: unknown rule `GL999`" in done.stdout
    assert "the marker takes `ignore` and `expect`" in done.stdout
    assert "the marker's `expect` takes rules" in done.stdout
    failures = ElementTree.parse(tmp_path / "out").iter("failure")
    assert {"GL501", "GL517"} <= set(re.findall(r"GL\d+", " ".join(f.text for f in failures)))
    assert "ops.Gradchecked (1 verified, " in done.stdout
    assert listed(done.stdout, "Functions run only through gradcheck") == ["ops.OptedOut"]
    (bad,) = [line for line in lines if line.startswith("  ops.Bad ")]
    assert ": GL501 backward" in bad and bad.endswith("(test_intent.py::test_expected)")
    (warning,) = [line for line in lines if line.startswith("warning: ")]
    assert "ops.Godo" in warning and "did you mean `ops.Good`" in warning


MANY = """
def test_loop():
    for _ in range(20):
        run(Good)

@pytest.mark.parametrize("size", range(2, 12))
def test_sizes(size):
    Good.apply(torch.rand(size, 2, requires_grad=True)).sum().backward()

@pytest.mark.parametrize("turn", range(4))
def test_bad(turn):
    run(Bad)
"""


@pytest.mark.parametrize("only", [(), ("--gradlint-only=custom",)])
def test_the_cap_holds_over_the_run_and_hides_no_known_fault(run_pytest, tmp_path, only):
    options = ("--gradlint-require-verified", "--gradlint-output-file=out.json", *only)
    done = run_pytest("--gradlint", *options, ops=OPS, test_many=PRELUDE + MANY)
    assert " 4 failed, 11 passed" in done.stdout, done.stdout
    assert listed(done.stdout, "Functions verified") == ["ops.Good"]
    summary = json.loads((tmp_path / "out.json").read_text())["summary"]
    # The loop's second call is checked too, and counts as a repeat.
    assert summary["custom_functions"]["ops.Good"] == {"verified": 7}
    assert (summary["capped"], summary["undecided_functions"]) == ({"ops.Good": 22}, {})


BUDGET = """
from gradlint.runtime.record.recording import Recording

def test_spent(monkeypatch):
    run(Good)
    monkeypatch.delattr(Recording, "finish")
    for _ in range(5):
        run(Good)
    run(Bad)
"""


def test_a_spent_budget_stops_recording(run_pytest):
    done = run_pytest("--gradlint", "--gradlint-time-budget=1e-9", ops=OPS, test_b=PRELUDE + BUDGET)
    assert " 1 passed" in done.stdout, done.stdout
    assert listed(done.stdout, "Functions verified") == ["ops.Good"]
    assert "ops.Bad: the time budget was spent" in done.stdout


def test_files_cover_all_workers(run_pytest, tmp_path):
    files = ("--gradlint-write-baseline=known.json", "--gradlint-output-file=out.html")
    options = ("--gradlint", "-n2", *files, "--gradlint-repro=repro")
    written = run_pytest(*options, ops=OPS, test_many=PRELUDE + MANY)
    assert (written.returncode, "Wrote 1 finding to" in written.stdout) == (0, True), written.stdout
    assert "GL501" in (tmp_path / "out.html").read_text()
    assert sorted(path.suffix for path in (tmp_path / "repro").iterdir()) == [".pt", ".py"]

    new = "def test_new():\n    torch.zeros(1, requires_grad=True).sqrt().backward()"
    files = ("--gradlint-baseline=known.json", "--gradlint-output-file=out.json")
    done = run_pytest("--gradlint", *files, test_new=PRELUDE + new)
    assert " 2 failed, 15 passed" in done.stdout, done.stdout
    assert "FAILED repro/" in done.stdout and "the baseline hid" in done.stdout
    (finding,) = json.loads((tmp_path / "out.json").read_text())["findings"]
    assert (finding["code"], finding["evidence"]["test"]) == ("GL517", "test_new.py::test_new")


def test_a_run_that_ends_early_writes_no_baseline(run_pytest, tmp_path):
    source = "import pytest\npytestmark = pytest.mark.skip\ndef test_a(): ...\nraise ValueError"
    done = run_pytest("--gradlint", "--gradlint-write-baseline=known.json", test_broken=source)
    assert "Did not write" in done.stdout and not (tmp_path / "known.json").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("max-calls=0", "positive number or `all`"),
        ("baseline=absent.json", "`--gradlint-write-baseline` makes one"),
        ("output-format=sarif", "needs --gradlint-output-file"),
        ("output-format=pdf", "unknown output format 'pdf'"),
        ("time-budget=0", "positive number of seconds"),
        ("baseline=a.json write-baseline=b.json", "cannot be combined"),
        ("write-baseline=", "--gradlint-write-baseline needs a name"),
        ("repro=ops.py", "needs a folder"),
        ("output-file=ops.py", "would overwrite the input"),
        ("output-file=a.json write-baseline=a.json", "would overwrite the baseline"),
    ],
)
def test_bad_options_are_usage_errors(options, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ops.py").touch()
    status = pytest.main(["--gradlint", *(f"--gradlint-{each}" for each in options.split())])
    assert (status, words in capsys.readouterr().err) == (4, True)


def test_a_report_that_cannot_be_written_fails_the_run(run_pytest):
    source = "import os\ndef test_a():\n    os.mkdir('out.json')"
    done = run_pytest("--gradlint", "--gradlint-output-file=out.json", test_a=source)
    assert done.returncode == 4 and "out.json: Is a directory" in done.stdout
    assert "No traced test ran a backward, so nothing was checked." in done.stdout
