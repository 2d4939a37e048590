"""The Markdown that `--output-format github` adds to a job's summary."""

from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from gradlint.core.findings import Finding, Location, Severity
from gradlint.output import job_summary
from gradlint.report import Report

HOSTILE = r"<img src=x> a|b \| *c* _d_ ~~e~~ [f](g) ![h](i) &amp; $j$ # k \ "


def rows_of(markdown):
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)
    page = ElementTree.fromstring(f"<div>{html}</div>")
    allowed = {"div", "h3", "p", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert {each.tag for each in page.iter()} <= allowed
    return [["".join(cell.itertext()) for cell in row] for row in page.iterfind(".//tbody/tr")]


def summary_of(findings):
    return job_summary.render(Report(findings, {"files": 1, "functions": 1}))


@pytest.mark.parametrize("end", ["one ` tick", "`x|y`"])
def test_users_text_stays_text(end):
    where = Location(f"{HOSTILE}`.py", 3, 1, 3, 2)
    finding = Finding("GL101", "name", Severity.ERROR, f"{HOSTILE}\n{end}", "F", where)
    shown = end if end.count("`") == 1 else end.strip("`")
    row = ["error", "GL101 name", f"{HOSTILE}`.py:3", f"{HOSTILE} {shown}"]
    assert rows_of(summary_of([finding])) == [row]


def test_a_long_summary_keeps_the_errors_and_fits_githubs_limit():
    notes = [Finding("GL1", "name", Severity.NOTE, "*" * 5000, "F", None)] * 3000
    markdown = summary_of([*notes, Finding("GL2", "name", Severity.ERROR, "wrong", "F", None)])
    assert len(markdown.encode()) < 2**20 and "The log has 2,901 more." in markdown
    assert rows_of(markdown)[0] == ["error", "GL2 name", "", "F: wrong"]


def test_only_the_github_format_adds_to_the_summary(cli, project, monkeypatch):
    file = project / "summary.md"
    file.write_text("Earlier.\n\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(file))
    cli("check", "--write-baseline", "known.json")
    assert cli("check", "--output-format", "github", "--baseline", "known.json").exit_code == 0
    assert file.read_text().split("\n\n") == [
        "Earlier.",
        "### gradlint",
        "Read 1 Function in 1 file: no findings.",
        "The baseline hid 1 finding.",
        "",
    ]


def test_a_summary_that_cannot_be_written_is_named(cli, project, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project))
    result = cli("check", "--output-format", "github")
    assert result.exit_code == 2 and f"cannot write {project}" in result.stderr
