import subprocess
import sys
from pathlib import Path

import pytest
import tomli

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


@pytest.mark.parametrize(("name", "needed"), [("pytest", "7.0"), ("pluggy", "1.2")])
def test_the_plugin_names_a_version_that_is_too_old(name, needed, tmp_path):
    (tmp_path / "conftest.py").write_text(f"import {name}; {name}.__version__ = '1.0.0'")
    command = [sys.executable, "-m", "pytest", "--gradlint"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 4
    assert done.stderr.strip().count("\n") == 0 and f"needs {name}>={needed}" in done.stderr
