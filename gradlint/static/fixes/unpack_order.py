"""Unpack the saved tensors in the order in which they were saved."""

from __future__ import annotations

import libcst as cst

from gradlint.core.findings import Finding, Fix
from gradlint.static.fixes.rewriting import Method, descendants
from gradlint.static.model import FunctionModel


def fix(function: FunctionModel, finding: Finding) -> Fix | None:
    receives, backward = finding.evidence["receives"], function.definition.backward
    if backward is None or set(receives) != set(receives.values()):
        return None
    method = Method(backward)
    targets = [
        node.targets[0].target
        for node in descendants(method.node)
        if isinstance(node, cst.Assign)
        and isinstance(node.value, cst.Attribute)
        and node.value.attr.value.startswith("saved_")
    ]
    if len(targets) != 1 or not method.body:
        return None
    for name in descendants(targets[0]):
        if isinstance(name, cst.Name) and name.value in receives:
            method.replacements[name] = name.with_changes(value=receives[name.value])
    return Fix("unpack in the order of saving", False, method.edits())
