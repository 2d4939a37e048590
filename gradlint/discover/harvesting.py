"""Runs the tests and scripts that `--calls-from` names, so that their real calls are kept."""

from __future__ import annotations

import os
import subprocess
import sys

from gradlint.core.marks import FOLDER_VARIABLE, traced_environment
from gradlint.core.processes import death, marked
from gradlint.undo.guardian import end_writers

CALLS_FOLDER = os.path.join(".gradlint", "calls")
"""Beside the configuration."""
_SECONDS = 1800
"""A guard against a hang."""


def harvest(path: str, folder: str, run_folder: str) -> str | None:
    """What went wrong, if anything. The calls that were made until then are kept."""
    command = [sys.executable, "-m", "gradlint.runtime.examine.harvest", folder, path]
    environment = traced_environment({**os.environ, FOLDER_VARIABLE: run_folder}, run_folder)
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"`{path}` was ended after {_SECONDS // 60} minutes"
    finally:
        end_writers(marked(run_folder), run_folder)
    last_line = done.stdout.strip().rpartition("\n")[2]
    return f"`{path}` {death(done.returncode)}: {last_line}" if done.returncode else None
