"""The hook, installed by pre-commit itself. This needs a package index."""

import os
import subprocess
import sys

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]


def commit_all(folder):
    for command in (
        ["init"],
        ["add", "."],
        ["commit", "--no-gpg-sign", "--no-verify", "-m", "All"],
    ):
        subprocess.run([*GIT, *command], cwd=folder, check=True, capture_output=True)


def test_the_hook(checkout, project, wrong, notebook, tmp_path_factory):
    home = tmp_path_factory.mktemp("pre-commit-home")

    def pre_commit(*args):
        command = [sys.executable, "-m", "pre_commit", *args]
        env = {**os.environ, "PRE_COMMIT_HOME": str(home)}
        return subprocess.run(command, capture_output=True, text=True, env=env)

    (project / "cells.ipynb").write_text(notebook)
    (project / "vendored.py").write_text(wrong("Vendored"))
    (project / "gradlint.toml").write_text('exclude = ["vendored.py"]')
    commit_all(checkout)
    revision = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=checkout, text=True)
    (project / ".pre-commit-config.yaml").write_text(
        f"repos: [{{repo: '{checkout}', rev: '{revision.strip()}', hooks: [id: gradlint]}}]"
    )
    commit_all(project)

    done = pre_commit("run", "--all-files")
    assert done.returncode == 1, done.stdout
    assert "ops.py:11:16 in Triple" in done.stdout
    assert "cells.ipynb:cell 2:11:16 in InCell" in done.stdout
    assert "Vendored" not in done.stdout

    done = pre_commit("run", "--files", "vendored.py")
    assert done.returncode == 0 and "Passed" in done.stdout, done.stdout
    installed = {path.name for path in home.glob("*/py_env*/lib/*/site-packages/*")}
    assert "libcst" in installed and "torch" not in installed
