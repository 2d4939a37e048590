"""The table, the formats and the exit status, for outcomes that need no workers."""

import ast
import collections
import json
from xml.etree import ElementTree

import pytest
import tomli
from click.testing import CliRunner

from gradlint.cli import main
from gradlint.core.findings import Location
from gradlint.discover.inventory import Case, PackageOutcome
from gradlint.discover.messages import Listed, WorkerSetting
from gradlint.output import FORMATS
from gradlint.results.examination import Examination
from gradlint.results.status import NodeGroup, Status
from gradlint.results.undone import Undone
from gradlint.runtime.codes import incorrect_gradient


def reached(name, **counts):
    examination = Examination(origin="invented")
    results = examination.results
    results.steps = 1
    results.functions[f"ops.{name}"] = collections.Counter(
        {Status(s): n for s, n in counts.items()}
    )
    for status, nodes in counts.items():
        why = (name, "it is too noisy") if status == "inconclusive" else ()
        results.nodes[NodeGroup(Status(status), *why)] = nodes
    if "failed" in counts:
        where = Location("ops.py", 1, 1, 1, 2)
        results.add((name,), incorrect_gradient.RULE.finding("wrong", subject=name, location=where))
    return Case(f"ops.{name}", Listed(f"ops.{name}"), examination, was_searched=True)


def unreached(name, reason="no input fits"):
    listed = Listed(f"ops.{name}", parameters=("x", "dim"))
    return Case(f"ops.{name}", listed, Examination(reason=reason), was_searched=True)


@pytest.fixture
def run(project, monkeypatch):
    project.write({"ops.py": project.function("F")})

    def run(cases, *words):
        outcome = PackageOutcome(cases, WorkerSetting("cpu", False, "2"), False, Undone())
        monkeypatch.setattr("gradlint.cli.test.run_all", lambda *_: outcome)
        return CliRunner().invoke(main, ["test", "ops.py", *words])

    return run


@pytest.mark.parametrize(
    ("cases", "words", "status", "ending"),
    [
        ([reached("A", verified=2)], [], 0, "1 verified. Found no problems."),
        ([reached("A", verified=1), unreached("B")], [], 0, "1 of 2 Functions went unchecked."),
        ([reached("A", verified=1, inconclusive=1)], [], 3, "ran and could not be decided."),
        ([reached("A", verified=1), unreached("B")], ["--require-verified"], 3, "went undecided."),
        ([unreached("B")], [], 3, "No Function could be decided."),
        ([reached("A", failed=1)], [], 1, "1 failed. Found 1 error."),
        ([reached("A", failed=1)], ["--per-file-ignores", "ops.py:GL5"], 0, "that is silenced."),
    ],
)
def test_the_last_line_and_the_status(run, cases, words, status, ending):
    result = run(cases, *words)
    assert result.exit_code == status
    assert result.stderr.endswith(f"{ending}\n")


def test_the_table_keeps_users_text_as_text(run):
    lines = run([reached("A", verified=1), unreached("Long", "\x1b[2Jgone")]).stderr.splitlines()
    assert lines[:4] == [
        "Function  Verdict       Inputs",
        "ops.A     verified      invented",
        "ops.Long  skipped       none",
        "    \\x1b[2Jgone",
    ]


@pytest.mark.parametrize("file", ["pyproject.toml", "gradlint.toml"])
def test_the_snippets_can_be_pasted(project, run, file):
    project.write({file: ""})
    text = run([unreached("_TopK")]).stderr.partition(f"In {file}:")[2]
    entry, _, rest = text.partition("And in gradlint_examples.py")
    table = tomli.loads(entry)
    functions = (table["tool"]["gradlint"] if file == "pyproject.toml" else table)["functions"]
    assert functions == {"ops._TopK": {"example": "gradlint_examples.py:make_top_k"}}
    maker = ast.parse(rest.partition(":")[2].partition("Tested")[0]).body[-1]
    assert (maker.name, ast.unparse(maker.body[-1])) == ("make_top_k", "return (x, dim)")


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_has_the_finding(project, run, format):
    result = run([reached("A", failed=1), unreached("B")], "--output-format", format, "-o", "out")
    text = (project.folder / "out").read_text()
    assert result.exit_code == 1 and "GL501" in text
    if format == "sarif":
        assert json.loads(text)["runs"][0]["automationDetails"]["id"] == "gradlint/test/"
    if format == "junit":
        assert ElementTree.fromstring(text).find(".//skipped").get("message") == "no input fits"


def test_a_baseline_hides_only_what_it_knows(run):
    assert run([reached("A", failed=1)], "--write-baseline", "known.json").exit_code == 0
    known = run([reached("A", failed=1)], "--baseline", "known.json")
    assert known.exit_code == 0 and known.stderr.endswith("the baseline hid 1 finding.\n")
    assert run([reached("B", failed=1)], "--baseline", "known.json").exit_code == 1
