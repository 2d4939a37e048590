import os
import subprocess
import sys
import textwrap

import pytest

from gradlint.core.marks import FOLDER_VARIABLE, traced_environment
from gradlint.core.processes import marked
from gradlint.undo.guardian import Guardian, end_writers

PRELUDE = "import os, sys, shutil, pathlib\nfrom gradlint.undo.recorder import note_training\n"


class Project:
    """A working directory, in which programs run as they do under gradlint, but without torch."""

    def __init__(self, folder, run_folder):
        self.folder, self._run_folder = folder, str(run_folder)

    def fill(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def contents(self):
        def content(path):
            if path.is_symlink():
                return os.readlink(path)
            return path.read_bytes() if path.is_file() else None

        return {str(p.relative_to(self.folder)): content(p) for p in self.folder.rglob("*")}

    def stop(self, source, meanwhile=None):
        """Runs the program to its last line, kills it there, and undoes what it wrote."""
        guardian = Guardian(self._run_folder)
        program = PRELUDE + textwrap.dedent(source) + "\nprint('done', flush=True); input()"
        environment = {**os.environ, FOLDER_VARIABLE: self._run_folder}
        with subprocess.Popen(
            [sys.executable, "-c", program],
            cwd=self.folder,
            env=traced_environment(environment, self._run_folder),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as child:
            try:
                assert child.stdout.readline() == b"done\n"
                if meanwhile:
                    meanwhile()
            finally:
                end_writers(marked(self._run_folder), self._run_folder)
                undone = guardian.undo()
        return undone


@pytest.fixture
def project(tmp_path):
    for name in ("project", "run"):
        (tmp_path / name).mkdir()
    return Project(tmp_path / "project", tmp_path / "run")
