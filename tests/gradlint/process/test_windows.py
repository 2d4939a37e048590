"""What differs on Windows, with stand-ins."""

import ntpath
import os
import signal
import sys
from unittest import mock

import click
import pytest

from gradlint.cli import main
from gradlint.core import findings
from gradlint.process import supervisor


def test_ctrl_c_is_not_forwarded_and_sighup_is_not_needed(monkeypatch):
    monkeypatch.setattr(supervisor, "sys", mock.Mock(platform="win32"))
    monkeypatch.delattr(signal, "SIGHUP")
    child = mock.Mock()
    with supervisor.caught_signals():
        supervisor._let_program_react(child, mock.Mock(), [signal.SIGINT])
    child.send_signal.assert_not_called()


@pytest.mark.parametrize(("command", "seen"), [("trace", "*.py"), ("check", "a.py")])
def test_globs_are_expanded_for_check_only(command, seen, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").touch()
    monkeypatch.setattr(click.core, "os", mock.Mock(wraps=os))
    click.core.os.name = "nt"
    monkeypatch.setattr(sys, "argv", ["gradlint", command, "*.py"])
    parse = mock.Mock(side_effect=LookupError)
    monkeypatch.setattr(main, "make_context", parse)
    with pytest.raises(LookupError):
        main()
    assert parse.call_args.args[1] == [command, seen]


def test_a_path_on_another_drive_stays_absolute(monkeypatch):
    monkeypatch.setattr(findings, "os", mock.Mock(path=ntpath))
    assert findings.relative_path(r"D:\code\a.py", r"C:\work") == r"D:\code\a.py"
    assert findings.relative_path(r"C:\code\a.py", r"C:\work") == r"..\code\a.py"
