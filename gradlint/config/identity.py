"""What makes a finding the same finding after its file has been edited."""

from __future__ import annotations

from typing import NamedTuple

from gradlint.core.findings import Finding


class Identity(NamedTuple):
    """Leaves out the position and the message, which holds line numbers and measurements."""

    path: str
    code: str
    severity: str
    subject: str
    source: str


def identity_of(finding: Finding, path: str) -> Identity:
    """`path` is the finding's file, spelt in a way that does not depend on the machine."""
    line = finding.location.source_line() if finding.location else ""
    # A formatter or a new comment must not make an old finding new.
    source = "".join((line.partition("#")[0].strip() or line).split()).replace("'", '"')
    return Identity(path, finding.code, finding.severity.value, finding.subject, source)
