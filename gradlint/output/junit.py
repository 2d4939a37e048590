"""JUnit XML: a suite for each file, and a test case for each finding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from gradlint.core.findings import Finding, Severity
from gradlint.output import full
from gradlint.output.hosted import placed
from gradlint.output.text import harmless
from gradlint.results.report_data import ReportData

_TOTALS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(
    report: ReportData,
    color: bool,
    fails: Callable[[Finding], bool] = lambda finding: finding.severity is not Severity.NOTE,
) -> str:
    root = Element("testsuites", name="gradlint")
    suites: dict[str, Element] = {}
    seen: Counter[tuple[str, str]] = Counter()

    def add_case(suite: str, name: str) -> Element:
        if suite not in suites:
            suites[suite] = SubElement(root, "testsuite", name=suite)
        # CI services follow a test by its name, so that holds no line, and is never repeated.
        seen[suite, name] += 1
        name += f" ({seen[suite, name]})" if seen[suite, name] > 1 else ""
        return SubElement(suites[suite], "testcase", name=name, classname=suite)

    for entry in placed(report):
        finding, path = entry.finding, harmless(entry.path)
        name = harmless(f"{finding.code} {finding.subject or finding.name}")
        case = add_case(path if finding.location else "gradlint", name)
        if finding.location:
            case.attrib |= {"file": path, "line": str(entry.line)}
        outcome = SubElement(case, "failure" if fails(finding) else "skipped")
        outcome.attrib |= {"message": harmless(entry.message), "type": finding.severity.value}
        outcome.text = full.render(ReportData([finding]), False).rstrip()
    for function, tested in report.summary.get("tested", {}).items():
        if tested["verdict"] != "failed":  # Those have their findings.
            case = add_case("gradlint", harmless(function))
            if tested["reason"]:
                SubElement(case, "skipped", message=harmless(tested["reason"]))
    if problem := report.summary.get("incomplete"):
        SubElement(add_case("gradlint", "complete run"), "error", message=harmless(problem))
    if not suites:
        add_case("gradlint", "no findings")  # Some services fail a report without any test.
    for element in (root, *suites.values()):
        element.attrib |= {key: str(len(list(element.iter(tag)))) for key, tag in _TOTALS.items()}
    indent(root)
    # ASCII is valid UTF-8 whatever the encoding of the stream that it goes to.
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "us-ascii").decode()}\n'
