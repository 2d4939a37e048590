import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from gradlint import config
from gradlint.cli import main

ROOT = Path(__file__).parents[3]
FUNCTION = """\
import torch


class {name}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        return grad * 2
"""


@pytest.fixture
def wrong():
    """The source of a Function whose line 11 is wrong."""
    return lambda name="Triple": FUNCTION.format(name=name)


@pytest.fixture
def notebook(wrong):
    cells = [
        {"cell_type": "markdown", "source": "# Title"},
        {"cell_type": "code", "source": wrong("InCell")},
    ]
    return json.dumps({"nbformat": 4, "cells": cells})


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, wrong):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ops.py").write_text(wrong())
    return tmp_path


@pytest.fixture
def checkout(tmp_path_factory):
    """A copy of gradlint's repository, which may be an archive or hold uncommitted work."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("gradlint", "rules", "runtime", ".ci"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".pre-commit-hooks.yaml", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def cli():
    def run(*args):
        config.refresh()
        return CliRunner().invoke(main, args)

    return run


@pytest.fixture
def found(cli):
    """The path and subject of each finding of `check`."""

    def run(*args):
        findings = json.loads(cli("check", "--output-format", "json", *args).stdout)["findings"]
        return [(finding["path"], finding["subject"]) for finding in findings]

    return run
