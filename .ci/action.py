"""The step of the GitHub Action: installs this checkout of gradlint, and runs one command."""

import shlex
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1]
COMMANDS = ("check", "test", "trace")
BAD_USAGE = 2


def main(command: str, args: str) -> int:
    if command not in COMMANDS:
        return refuse(f"the input `command` must be one of {', '.join(COMMANDS)}, not {command!r}")
    try:
        arguments = shlex.split(args)
    except ValueError as error:
        return refuse(f"the input `args` cannot be split into words: {error}")
    with tempfile.TemporaryDirectory() as folder:
        # This environment also lends its pip to a project's that has none, as uv's do not.
        builder = venv.EnvBuilder(with_pip=True)
        builder.create(folder)
        own = builder.ensure_directories(folder).env_exe
        # `check` leaves the project's packages alone, and with -I imports none of its modules.
        python = [own, "-I"] if command == "check" else [sys.executable]
        pip = [own, "-I", "-m", "pip", "--python", python[0], "--disable-pip-version-check"]
        if subprocess.call([*pip, "install", "--quiet", "--no-compile", str(SOURCE)]):
            return refuse("pip could not install gradlint; its reason is in the log above")
        gradlint = [*python, "-m", "gradlint", command, "--output-format", "github"]
        return subprocess.call([*gradlint, *arguments])


def refuse(message: str) -> int:
    print(f"::error title=gradlint::{message}")
    return BAD_USAGE


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
