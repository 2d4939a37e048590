"""Each fixture gets exactly the findings that its `# expect:` markers name."""

import re
from pathlib import Path

import pytest

from gradlint.static import check_file

FIXTURES = Path(__file__).parents[2] / "fixtures" / "static"


@pytest.mark.parametrize("path", sorted(FIXTURES.rglob("*.py")), ids=lambda path: path.stem)
def test_findings_match_the_markers(path):
    expected = {
        (number, marker)
        for number, line in enumerate(path.read_text().splitlines(), 1)
        for marker in re.findall(r"\w+\[GL\d+\]", line.partition("# expect:")[2])
    }
    found = {(each.line, f"{each.severity}[{each.code}]") for each in check_file(str(path))}
    assert found == expected
