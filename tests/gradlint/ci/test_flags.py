import os
import pty
import subprocess
import sys

import pytest

import gradlint
from gradlint.core.options import TORCH_MISSING

CHECK = [sys.executable, "-m", "gradlint", "check"]


def test_per_file_ignores_add_to_the_configuration(found, cli, project, wrong):
    (project / "sub").mkdir()
    (project / "sub/a.py").write_text(wrong())
    (project / "sub/b.py").write_text(wrong())
    (project / "sub/gradlint.toml").write_text('per-file-ignores = {"a.py" = ["GL101"]}')
    assert found("--per-file-ignores", "sub/b.py:GL2,GL1") == [("ops.py", "Triple")]
    assert found("--per-file-ignores", "!sub/*:GL1") == [("sub/b.py", "Triple")]
    cli("check", "--fix", "--unsafe-fixes", "--per-file-ignores", "ops.py:GL1,b.py:GL2")
    assert (project / "ops.py").read_text() == wrong() != (project / "sub/b.py").read_text()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--per-file-ignores", "ops.py"], "needs PATTERN:RULES"),
        (["--per-file-ignores", "ops.py:GL999"], "unknown rule `GL999`"),
        (["--extend-select", "GL999"], "unknown rule `GL999`"),
        (["-o", "ops.py/report"], "Not a directory"),
        (["--baseline", "a", "--write-baseline", "b"], "cannot be combined"),
        (["--diff", "--write-baseline", "b"], "`--diff` changes nothing"),
        (["--fix", "-"], "`-` cannot be combined"),
        (["--select", ","], "--select needs at least one rule"),
        (["--baseline", ""], "the baseline needs a file name"),
        (["--baseline", "ops.py/a"], "cannot read the baseline ops.py/a: Not a directory"),
        (["-o", ""], "--output-file needs a file name"),
    ],
)
def test_bad_usage_is_named_even_with_exit_zero(cli, args, cause):
    result = cli("check", "--exit-zero", *args)
    assert result.exit_code == 2
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("table", "args", "count"),
    [
        ('select = ["GL2"]', [], 0),
        ('select = ["GL2"]', ["--extend-select", "GL1"], 1),
        ('ignore = ["GL101"]', ["--extend-select", "GL1"], 1),
        ('ignore = ["GL101"]', ["--extend-select", "GL2"], 0),
        ('select = ["GL101"]', ["--ignore", "GL1"], 0),
        ("", ["--ignore", "GL1", "--extend-select", "GL101"], 1),
    ],
)
def test_the_command_line_outranks_the_file(found, project, table, args, count):
    (project / "gradlint.toml").write_text(table)
    assert len(found(*args)) == count


def test_statistics_replace_text_but_not_documents(cli, found, project, wrong):
    (project / "more.py").write_text(wrong() + wrong("Other").replace("* 2", "* 3, grad"))
    result = cli("check", "--statistics")
    assert result.stdout == "2  GL101  scale-mismatch\n1  GL403  too-many-gradients\n"
    assert result.exit_code == 1
    assert len(found("--statistics")) == 3


def test_exit_zero_still_reports(cli):
    result = cli("check", "--exit-zero")
    assert (result.exit_code, result.stdout[:12]) == (0, "error[GL101]")


@pytest.mark.parametrize(("no_color", "start"), [("", b"\x1b[1mops.py"), ("1", b"ops.py")])
def test_no_color_on_a_terminal(no_color, start):
    screen, terminal = pty.openpty()
    env = {**os.environ, "NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run([*CHECK, "--output-format", "concise"], stdout=terminal, env=env)
    assert os.read(screen, 100).startswith(start)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize(("args", "status"), [([], 1), (["--exit-zero"], 0)])
def test_a_closed_pipe_is_quiet_and_keeps_the_status(args, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*CHECK, *args], stdout=writer, stderr=subprocess.PIPE, text=True)
    both = subprocess.run([*CHECK, *args], stdout=writer, stderr=writer)
    os.close(writer)
    assert (done.returncode, both.returncode) == (status, status)
    assert done.stderr.startswith("Checked 1 Function") and done.stderr.count("\n") == 1


def test_help_lists_the_commands_and_another_is_refused(cli):
    listed = cli("--help").stdout.partition("Commands:\n")[2].splitlines()
    assert {"check", "trace", "test", "rule", "server"} <= {line.split()[0] for line in listed}
    assert (result := cli("console")).exit_code == 2 and "No such command" in result.stderr


def test_a_fault_in_gradlint_is_not_taken_for_a_finding(cli, monkeypatch):
    monkeypatch.setattr("gradlint.cli.check.check_all", lambda *_: 1 / 0)
    assert isinstance(cli("check").exception, ZeroDivisionError)
    monkeypatch.delenv("GRADLINT_DEBUG")
    result = cli("check")
    assert result.exit_code == 2 and "gradlint failed with ZeroDivisionError" in result.stderr


def test_what_is_read_only_is_named_and_left_alone(cli, project, wrong, monkeypatch):
    # File modes do not bind root, who runs the tests in a container.
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
    for args, cause in [(["-o", "out"], "Permission denied"), (["--fix"], "read-only")]:
        result = cli("check", "--unsafe-fixes", *args)
        assert result.exit_code == 2 and cause in result.stderr
    assert (project / "ops.py").read_text() == wrong()


def test_whatever_needs_torch_says_so(cli, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    for command in ("trace", "test"):
        result = cli(command, "ops.py")
        assert result.exit_code == 2
        assert TORCH_MISSING.replace("`trace`", f"`{command}`") in result.stderr
    assert pytest.main(["--gradlint"]) == 4 and TORCH_MISSING in capsys.readouterr().err
    for start in (lambda: gradlint.trace().__enter__(), lambda: gradlint.verify(abs, ())):
        with pytest.raises(ModuleNotFoundError) as raised:
            start()
        assert str(raised.value) == TORCH_MISSING


@pytest.mark.parametrize(
    ("option", "cause"), [({"order": 3}, "must be 1 or 2"), ({"start_step": 0}, "counts from 1")]
)
def test_a_block_refuses_what_the_flags_refuse(option, cause):
    with pytest.raises(ValueError, match=cause), gradlint.trace(**option):
        pass
