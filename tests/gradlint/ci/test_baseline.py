import json
import os
import shutil

import pytest

KNOWN = ("--baseline", "known.json")


@pytest.fixture
def record(cli, project):
    def run(*paths):
        assert cli("check", "--write-baseline", "known.json", *paths).exit_code == 0
        return json.loads((project / "known.json").read_text())["findings"]

    return run


def test_only_new_findings_fail_after_lines_move(cli, found, record, project, wrong, notebook):
    (project / "a.ipynb").write_text(notebook)
    before = record()
    (project / "ops.py").write_text("\n\n" + wrong().replace("grad * 2", "grad*2  # Hmm."))
    result = cli("check", *KNOWN)
    assert (result.exit_code, result.stdout) == (0, "")
    assert "Left out 2 findings known to known.json." in result.stderr
    assert result.stderr.endswith("nothing new, but the baseline hid 2 findings.\n")
    assert record() == before
    (project / "ops.py").write_text(wrong("New") + wrong())
    assert found(*KNOWN) == [("ops.py", "New")]
    assert cli("check", *KNOWN).exit_code == 1


def test_duplicates_are_counted(found, record, project, wrong):
    (project / "ops.py").write_text(wrong() * 2)
    assert [entry["count"] for entry in record()] == [2]
    assert found(*KNOWN) == []
    (project / "ops.py").write_text(wrong() * 3)
    assert found(*KNOWN) == [("ops.py", "Triple")]


def test_of_twins_the_one_with_a_new_message_is_new(cli, record, project, wrong):
    record()
    (project / "ops.py").write_text(wrong().replace("x * 3", "x * 5") + wrong())
    assert cli("check", "--output-format", "concise", *KNOWN).stdout.startswith("ops.py:11:")


def test_it_holds_in_another_checkout_and_folder(found, record, project):
    record()
    (project / "copy").mkdir()
    for name in ("ops.py", "known.json"):
        shutil.copy(name, "copy")
    assert found("--baseline", "copy/known.json") == [("ops.py", "Triple")]


def test_writing_keeps_the_files_that_were_not_checked(record, project, wrong):
    (project / "other.py").write_text(wrong())
    record()
    (project / "ops.py").write_text("")
    assert [entry["path"] for entry in record("ops.py")] == ["other.py"]
    (project / "other.py").unlink()
    assert record("ops.py") == []


@pytest.mark.parametrize("command", [("check", "ops.py"), ("trace", "ran.py")])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"<<<<<<< HEAD", "not JSON"),
        (b"\xff\xfe", "not JSON"),
        (b"[]", "not written by"),
        (b'{"version": 1, "findings": [], "summary": {}}', "not written by"),
        (b'{"version": 2}', "upgrade gradlint"),
        (b'{"format": "gradlint-baseline", "version": 1, "findings": [3]}', "finding 1 needs"),
        (b'{"format": "gradlint-baseline", "version": 1}', "`findings` must be a list"),
    ],
)
def test_a_bad_baseline_is_refused_before_anything_runs(cli, project, command, content, cause):
    (project / "ran.py").write_text("open('ran', 'w')")
    if content is not None:
        (project / "known.json").write_bytes(content)
    for flag in ["--baseline", "--write-baseline"] if content else ["--baseline"]:
        result = cli(command[0], flag, "known.json", command[1])
        assert result.exit_code == 2
        assert cause in result.stderr and "known.json" in result.stderr
    assert not (project / "ran").exists()
    assert content is None or (project / "known.json").read_bytes() == content


def test_the_report_cannot_overwrite_the_baseline(cli, record):
    record()
    assert "would overwrite" in cli("check", *KNOWN, "-o", "./known.json").stderr


def test_a_count_that_was_edited_to_zero_is_refused(cli, record, project):
    record()
    known = project / "known.json"
    known.write_text(known.read_text().replace('"count": 1', '"count": 0'))
    assert "finding 1 needs a positive whole number" in cli("check", *KNOWN).stderr


def test_a_failed_write_leaves_the_old_baseline_and_no_draft(cli, record, project, monkeypatch):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    record()
    (project / "ops.py").write_text("")
    before = {path: path.read_bytes() for path in project.iterdir()}
    monkeypatch.setattr(os, "replace", disk_full)
    result = cli("check", "--write-baseline", "known.json")
    assert result.exit_code == 2 and "No space left" in result.stderr
    assert {path: path.read_bytes() for path in project.iterdir()} == before
