from pathlib import Path

from click.testing import CliRunner

from gradlint.cli import main

ROOT = Path(__file__).parents[2]


def test_the_page_of_rules_is_current():
    generated = CliRunner().invoke(main, ["rule", "--all"]).stdout
    assert (ROOT / "docs/rules.md").read_text() == generated, "run `make docs`"
