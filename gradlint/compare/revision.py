"""Checks a git revision out beside the work tree, which stays as it is, and so does the index."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path


class BadRevision(ValueError):
    """The revision cannot be checked out."""


@dataclass(frozen=True)
class Checkout:
    work_tree: Path
    root: Path

    @property
    def directory(self) -> Path:
        """The counterpart of the working directory."""
        return self.root / Path.cwd().resolve().relative_to(self.work_tree)

    def counterpart(self, word: str) -> str:
        """The word of a command line, with an absolute path into the work tree turned to here."""
        return word.replace(os.path.join(self.work_tree, ""), os.path.join(self.root, ""))


def check_out(revision: str, scratch: Path) -> Checkout:
    """What git does not track, such as data and built extensions, is linked into the checkout."""
    work_tree = Path(_git(Path.cwd(), "rev-parse", "--show-toplevel").rstrip("\n")).resolve()
    try:
        tree = _git(work_tree, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{tree}}")
    except BadRevision as error:
        raise BadRevision(f"git knows no revision `{revision}`") from error
    checkout = Checkout(work_tree, scratch.resolve() / "revision" / work_tree.name)
    checkout.directory.mkdir(parents=True)
    index = {"GIT_INDEX_FILE": str(scratch / "index")}
    _git(work_tree, "read-tree", "--no-sparse-checkout", tree.strip(), **index)
    _git(work_tree, "checkout-index", "--all", f"--prefix={checkout.root}{os.sep}", **index)
    entries = _git(work_tree, "ls-files", "-z", "--stage").split("\0")
    submodules = [entry.partition("\t")[2] for entry in entries if entry.startswith("160000")]
    untracked = _git(work_tree, "ls-files", "-z", "--others", "--directory").split("\0")
    for name in filter(None, (*submodules, *untracked)):
        _link(work_tree / name, checkout.root / name)
    return checkout


def _link(source: Path, link: Path) -> None:
    if source.name == "__pycache__":
        return
    if link.is_dir() and source.is_dir():
        for child in source.iterdir():
            _link(child, link / child.name)
    elif not os.path.lexists(link):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source, source.is_dir())


def _git(directory: Path, *arguments: str, **variables: str) -> str:
    environment = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", **variables}
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=directory, env=environment, capture_output=True
        )
    except OSError as error:
        raise BadRevision(f"--since needs git: {error.strerror}") from error
    if done.returncode != 0:
        raise BadRevision(f"--since: {os.fsdecode(done.stderr).strip().removeprefix('fatal: ')}")
    return os.fsdecode(done.stdout)
