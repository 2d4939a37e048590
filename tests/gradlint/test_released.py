"""What the released version wrote, and what was written for it, still works."""

import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import gradlint
from gradlint import config
from gradlint.catalog import all_rules
from gradlint.cli import main
from gradlint.static import check_file

RELEASED = Path(__file__).parents[2] / "fixtures/released"
NEW_FAULT = """

class Fivefold(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 5

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


Fivefold.apply(torch.ones(3, requires_grad=True)).sum().backward()
"""
REPAIRS = {
    "return grad * 2": "return grad * 3",
    "grad * x.sin()": "grad * x.cos()",
    "Square.x = x": "ctx.save_for_backward(x)",
    "grad * Square.x": "grad * ctx.saved_tensors[0]",
    "ctx.result = x.exp()": "ctx.save_for_backward(result := x.exp())",
    "return ctx.result": "return result",
    "grad.mul_(ctx.result)": "grad * ctx.saved_tensors[0]",
}


@pytest.fixture
def faults(tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "faults", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def configured(tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "configured", tmp_path, dirs_exist_ok=True)
    (tmp_path / ".gitignore").write_text("scratch\n")
    monkeypatch.chdir(tmp_path)


def run(command, *options):
    """The exit status and the JSON document."""
    arguments = [command, "--output-format", "json", "-o", "today.json", *options]
    if command == "check":
        config.refresh()
        status = CliRunner().invoke(main, arguments).exit_code
    else:
        line = [sys.executable, "-m", "gradlint", *arguments, "train.py"]
        status = subprocess.run(line, timeout=300).returncode
    return status, read("today.json")


def read(path):
    return json.loads(Path(path).read_text())


def found(document):
    return sorted((each["path"], each["code"], each["subject"]) for each in document["findings"])


def lost_keys(then, now, where=""):
    """The keys of `then`, at any depth, that `now` lacks or holds with another type."""
    if then is None:
        return []
    if type(then) is not type(now):
        return [where]
    if isinstance(then, list):
        then, now = dict(enumerate(then)), dict(enumerate(now))
    if not isinstance(then, dict):
        return []
    lost = [f"{where}/{key}" for key in then if key not in now]
    shared = [key for key in then if key in now]
    return lost + [each for k in shared for each in lost_keys(then[k], now[k], f"{where}/{k}")]


@pytest.mark.parametrize("command", ["check", "trace"])
def test_a_baseline_silences_its_findings_and_no_other(command, faults):
    baseline = f"{command}-baseline.json"
    with open("train.py", "a") as script:
        script.write(NEW_FAULT)
    status, document = run(command, "--baseline", baseline)
    assert document["summary"]["baselined"] == len(read(baseline)["findings"])
    assert [each["subject"] for each in document["findings"]] == ["Fivefold"]
    assert status == 1


@pytest.mark.parametrize("command", ["check", "trace"])
def test_a_report_keeps_its_keys_and_its_findings(command, faults):
    then, (status, now) = read(f"{command}-report.json"), run(command)
    assert (status, now["version"]) == (1, then["version"])
    assert lost_keys(then, now) == []
    stable = ("code", "name", "severity", "subject", "path", "line", "column", "end_column")
    for old, new in zip(then["findings"], now["findings"], strict=True):
        assert [old[key] for key in stable] == [new[key] for key in stable]


def test_the_reproducers_fail_until_their_faults_are_mended(faults, run_pytest):
    options = ("-q", "-rf", "repro")
    tests = sorted(Path("repro").glob("test_*.py"))
    output = run_pytest(*options).stdout
    assert f"{len(tests)} failed" in output
    sections = dict(zip(tests, output.split("\n____")[1:], strict=True))
    for test, section in sections.items():
        code = test.stem.split("_")[2].upper()
        assert "GradientError" in section and f"[{code}]" in section, section

    source = Path("ops.py").read_text()
    for fault, repair in REPAIRS.items():
        source = source.replace(fault, repair)
    output = run_pytest(*options, ops=source).stdout
    assert f"{len(tests)} passed" in output, output


CHECKED = [
    ("ops.py", "GL103", "Round"),
    ("scratch/triple.py", "GL101", "Triple"),
    ("unused.py", "GL204", "Keeps"),
]


def test_check_reads_the_configuration_as_it_did(configured):
    assert found(run("check")[1]) == CHECKED


@pytest.mark.parametrize(
    ("setting", "difference"),
    [
        ("select", ("unused.py", "GL302", "Writes")),
        ("extend-select", ("unused.py", "GL204", "Keeps")),
        ("ignore", ("unused.py", "GL102", "Sine")),
        ("exclude", ("vendor/triple.py", "GL101", "Triple")),
        ("extend-exclude", ("generated/triple.py", "GL101", "Triple")),
        ("respect-gitignore", ("scratch/triple.py", "GL101", "Triple")),
        ('"legacy/*"', ("legacy/triple.py", "GL101", "Triple")),
        ("surrogate", ("ops.py", "GL101", "Deliberate")),
        ("scale", ("ops.py", "GL101", "Halved")),
        ("rtol", ("ops.py", "GL101", "Approximate")),
        ('ignore = ["GL101",', ("ops.py", "GL101", "Known")),
    ],
)
def test_each_setting_has_its_effect(setting, difference, configured):
    lines = Path("gradlint.toml").read_text().splitlines()
    lines.remove(next(line for line in lines if line.startswith(f"{setting} ")))
    Path("gradlint.toml").write_text("\n".join(lines))
    assert set(found(run("check")[1])) ^ set(CHECKED) == {difference}


def test_trace_reads_the_configuration_as_it_did(configured):
    status, document = run("trace")
    assert found(document) == [("ops.py", "GL514", "Round")]
    assert status == 1, "`fail-on` makes the note fail"
    assert document["summary"]["custom_functions"] == {
        "ops.Approximate": {"surrogate": 1},
        "ops.Counted": {"skipped": 1},
        "ops.Deliberate": {"surrogate": 1},
        "ops.Halved": {"surrogate": 1},
        "ops.Known": {"failed": 1},
        "ops.Round": {"surrogate": 1},
    }


def test_flags_arguments_and_rules_are_only_added():
    released = read(RELEASED / "interface.json")
    for name, flags in released["flags"].items():
        parameters = main.get_command(click.Context(main), name).params
        assert set(flags) <= {flag for p in parameters for flag in (*p.opts, *p.secondary_opts)}
    assert set(released["trace_arguments"]) <= set(inspect.signature(gradlint.trace).parameters)
    assert released["rules"].items() <= {r.code: r.name for r in all_rules().values()}.items()


def test_attributes_keep_their_names():
    finding, *_ = check_file(str(RELEASED / "faults/ops.py"))
    written, *_ = json.loads((RELEASED / "faults/check-report.json").read_text())["findings"]
    assert (finding.line, finding.column) == (written["line"], written["column"])
