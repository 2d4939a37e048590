import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from gradlint.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose_of(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_the_page_of_rules_is_current():
    generated = CliRunner().invoke(main, ["rule", "--all"]).stdout
    assert (ROOT / "docs/rules.md").read_text() == generated, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\((.*?)\)", PAGES[0].read_text())
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


def test_the_tests_that_the_method_cites_exist():
    cited = re.findall(r"`((?:\w+/)?test_\w+\.py)`", (ROOT / "docs/method.md").read_text())
    assert cited
    assert [name for name in cited if not (ROOT / "tests/runtime" / name).exists()] == []
