import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import tomli
import trove_classifiers
from packaging.metadata import Metadata

from gradlint.version import __version__

ROOT = Path(__file__).parents[2]


def test_the_clone_needs_no_editable_install():
    code = "from gradlint.catalog import all_rules; assert {'GL101', 'GL501'} <= {*all_rules()}"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=ROOT, check=True)


def test_every_package_is_installed_and_below_gradlint():
    folders = [
        ".".join(path.parent.relative_to(ROOT).parts).removeprefix("gradlint")
        for top in ("gradlint", "rules", "runtime")
        for path in (ROOT / top).rglob("__init__.py")
    ]
    listed = tomli.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {f"gradlint.{name.lstrip('.')}".rstrip(".") for name in folders}


def test_the_version_is_the_changelogs_latest():
    versions = re.findall(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())
    assert versions[0] == __version__ and len(versions) == len(set(versions))


def test_the_source_distribution_is_whole_and_fit_for_an_index(tmp_path):
    for name in ("gradlint", "rules", "runtime"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    sources = {path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()}
    build = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    top = f"torch_gradlint-{__version__}"
    with tarfile.open(tmp_path / "dist" / f"{top}.tar.gz") as archive:
        assert sources <= {Path(name).relative_to(top) for name in archive.getnames()}
        metadata = Metadata.from_email(archive.extractfile(f"{top}/PKG-INFO").read())
    assert set(metadata.classifiers) <= trove_classifiers.classifiers
    assert metadata.description_content_type == "text/markdown"
    torch = [each for each in metadata.requires_dist if each.name == "torch"]
    assert [str(each.marker) for each in torch] == ['extra == "runtime"']


@pytest.mark.parametrize(("name", "needed"), [("pytest", "7.0"), ("pluggy", "1.2")])
def test_the_plugin_names_a_version_that_is_too_old(name, needed, tmp_path):
    (tmp_path / "conftest.py").write_text(f"import {name}; {name}.__version__ = '1.0.0'")
    command = [sys.executable, "-m", "pytest", "--gradlint"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 4
    assert done.stderr.strip().count("\n") == 0 and f"needs {name}>={needed}" in done.stderr
