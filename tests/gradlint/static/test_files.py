import os
import random
import subprocess

import pytest

from gradlint.static import check_file
from gradlint.static.files import Discovery

FOLDERS = ["", "a/", "b/", "a/a/", "a/b/", "a/b/out/", "out/", "out/a/", "d.py/", "caf\xe9 x/"]
FILES = [folder + name for folder in FOLDERS for name in ("a.py", "z.py", "#n.py", "m_gen.py")]
GLOBS = ["*", "*", "**", "a", "b", "out", "*.py", "a.py", "?.py", "[a-c]*", "[!a].py", "*_gen.*"]
GLOBS += ["\\#n.py", "#n.py", "d.py", "caf\xe9 x", "[y-b]", "[", "a\\", ""]


def git(folder, *arguments):
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True)
    return set(os.fsdecode(done.stdout).split("\0")[:-1])


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def found(root, below=""):
    return {os.path.relpath(path, root) for path in Discovery().files([str(root / below)])}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    git(tmp_path, "init", "-q")
    write(tmp_path, dict.fromkeys(FILES, ""))
    return tmp_path


def ignore_file(rng):
    def line():
        body = "/".join(rng.choices(GLOBS, k=rng.choice((1, 1, 1, 2, 2, 3))))
        return rng.choice(("", "", "!", "!", "/", "!/")) + body + rng.choice(("", "", "/", " "))

    return rng.choice(("\n", "\r\n")).join(line() for _ in range(rng.randrange(6)))


@pytest.mark.parametrize("has_git", [True, False])
def test_random_ignore_files_agree_with_git(has_git, repository, monkeypatch):
    rng = random.Random(has_git)
    for _ in range(60):
        names = (".gitignore", "a/.gitignore", "a/b/.gitignore", ".git/info/exclude")
        ignores = {name: ignore_file(rng) for name in names}
        write(repository, ignores)
        ignored = git(repository, "ls-files", "-z", "--others", "--ignored", "--exclude-standard")
        kept = set(FILES) - ignored
        with monkeypatch.context() as patch:
            if not has_git:
                patch.setenv("PATH", "")
            assert found(repository) == kept, ignores
            if below := {name for name in kept if name.startswith("a/")}:
                assert found(repository, "a") == below, ignores


@pytest.mark.parametrize("text", ["*\n!*/\n!*.py\n", "[y-b]\n", "\\\n!\n"])
def test_outside_a_repository_too_these_hide_no_source(text, tmp_path):
    write(tmp_path, {".gitignore": text, "a/b/op.py": ""})
    assert found(tmp_path) == {"a/b/op.py"}


def test_a_tracked_file_is_never_ignored(repository):
    write(repository, {".gitignore": "*\n"})
    git(repository, "add", "-f", "out/a/z.py")
    assert found(repository) == found(repository, "out") == {"out/a/z.py"}


def test_a_nested_repository_has_its_own_rules_even_in_a_hook(repository, monkeypatch):
    git(repository / "b", "init", "-q")
    write(repository, {".gitignore": "*.py\n", "b/.gitignore": "?.py\n"})
    monkeypatch.setenv("GIT_DIR", str(repository / ".git"))
    assert found(repository) == {"b/#n.py", "b/m_gen.py"}


def test_a_link_to_itself_is_passed_over_unless_it_is_named(tmp_path):
    write(tmp_path, {"op.py": "", "Model.IPYNB": ""})
    for name in ("loop.py", "loop", ".gitignore", "pyproject.toml"):
        (tmp_path / name).symlink_to(name)
    assert found(tmp_path) == {"op.py", "Model.IPYNB"}
    assert [finding.code for finding in check_file(str(tmp_path / "loop.py"))] == ["GL001"]


def test_a_folder_that_cannot_be_listed_is_a_finding(tmp_path, monkeypatch):
    def scandir(folder, real=os.scandir):
        if folder.endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return real(folder)

    write(tmp_path, {"locked/a.py": "", "op.py": ""})
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        assert found(tmp_path) == {"locked", "op.py"}
    assert [finding.code for finding in check_file(str(tmp_path / "locked"))] == ["GL001"]
