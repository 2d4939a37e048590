"""Gives a finding on an invented call the program that made it, where it has no witness yet."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path

from gradlint.core.findings import Finding, Severity
from gradlint.core.options import TraceOptions
from gradlint.runtime.search.invent.call_spec import CallSpec
from gradlint.undo.recorder import unrecorded

_TEST = '''\
"""Fails while gradlint's finding stands, and passes once it is fixed."""

{definitions}


def test_{name}():
    # {code}: {message}
{body}
'''


def with_witness(finding: Finding, spec: CallSpec, options: TraceOptions) -> Finding:
    """The tracer can write down tensors and plain values; only the call spec knows the modules."""
    if finding.severity is Severity.NOTE:
        return finding
    explore = ", explore=True" if "varied" in finding.evidence else ""
    order = ", order=2" if options.order == 2 else ""
    script = spec.script(explore + order)
    evidence = {"witness": script, **finding.evidence}
    if options.repro is not None and not os.path.isfile(str(evidence.get("repro", ""))):
        evidence["repro"] = _write(finding, script, Path(options.repro))
    return dataclasses.replace(finding, evidence=evidence)


def _write(finding: Finding, script: str, folder: Path) -> str:
    name = re.sub(r"\W+", "_", f"{finding.subject}_{finding.code}_line_{finding.line}").lower()
    definitions, _, body = script.rpartition("\n\n")
    source = _TEST.format(
        definitions=definitions,
        name=name,
        code=finding.code,
        message=ascii(finding.message)[1:-1],
        body="\n".join(f"    {line}" for line in body.splitlines()),
    )
    test = folder / f"test_{name}.py"
    try:
        with unrecorded():
            folder.mkdir(parents=True, exist_ok=True)
            test.write_text(source, encoding="utf-8")
    except OSError as error:
        return f"not written: {error}"
    return str(test)
