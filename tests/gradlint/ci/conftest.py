import json

import pytest
from click.testing import CliRunner

from gradlint import config
from gradlint.cli import main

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
