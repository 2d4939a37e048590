import contextlib
import re
import runpy

import pytest

import gradlint
from gradlint.catalog import all_rules

# Their examples need a flag or two ranks, so the tests of leaks and replicas run them.
ELSEWHERE = {"GL610", "GL611", "GL612", "GL613", "GL614"}
EXAMPLES = {
    code: re.findall(r"```python\n(.*?)```", rule.doc, re.DOTALL)
    for code, rule in all_rules().items()
    if code >= "GL5" and code not in ELSEWHERE and "```python" in rule.doc
}
BAD_EXAMPLE_RAISES = {"GL504": ValueError, "GL512": RuntimeError}


def trace_example(source, path, raises=None):
    ending = pytest.raises(raises) if raises else contextlib.nullcontext()
    path.write_text(source)
    with gradlint.trace() as report, ending:
        runpy.run_path(str(path))
    return report


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_bad_example_gets_this_finding_alone(code, tmp_path):
    report = trace_example(EXAMPLES[code][0], tmp_path / "bad.py", BAD_EXAMPLE_RAISES.get(code))
    assert [finding.code for finding in report.findings] == [code]
    assert report.findings[0].path.endswith("bad.py")


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_good_example_is_decided_and_silent(code, tmp_path):
    report = trace_example(EXAMPLES[code][1], tmp_path / "good.py")
    assert report.findings == []
    assert report.summary["verified"] + report.summary["surrogate"] == report.summary["nodes"] > 0


@pytest.mark.parametrize("code", EXAMPLES)
def test_impact_and_help_are_lower_case_fragments(code):
    rule = all_rules()[code]
    for text in (rule.impact, rule.help):
        assert text[0].islower()
        assert not re.search(r"\.( |$)", text)
