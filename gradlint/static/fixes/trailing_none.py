"""Return None for the inputs that backward forgot."""

from __future__ import annotations

import ast

import libcst as cst

from gradlint.findings import Finding, Fix
from gradlint.static.events import AttributeSet
from gradlint.static.fixes.rewriting import appended, replacing
from gradlint.static.model import FunctionModel

_PLAIN_TYPES = ("int", "float", "bool", "str")


def fix(function: FunctionModel, finding: Finding) -> Fix | None:
    # Before a computed tuple, nothing says which input was forgotten.
    if "returned" not in finding.evidence:
        return None
    returned, required = finding.evidence["returned"], finding.evidence["required"]
    sites = [path.gradients.site for path in function.paths if path.gradients]
    site = next((each for each in sites if each and each.location == finding.location), None)
    if site is None or not isinstance(site.node, cst.BaseExpression):
        return None
    nones = [cst.Element(cst.Name("None")) for _ in range(required - returned)]
    if isinstance(site.node, cst.Tuple) and len(site.node.elements) == returned > 0:
        padded: cst.CSTNode = site.node.with_changes(elements=appended(site.node.elements, nones))
    elif returned == 1 and not _may_be_tuple(function):
        padded = cst.Tuple([cst.Element(site.node), *nones], lpar=[], rpar=[])
    else:
        return None
    # None for a tensor would trade a loud error for a silently missing gradient.
    is_safe = all(_is_option(function, slot) for slot in range(returned, required))
    return Fix("return None for the remaining inputs", is_safe, replacing(site, padded))


def _may_be_tuple(function: FunctionModel) -> bool:
    results = [path.gradients for path in function.paths if path.gradients]
    return any(
        r.slots is not None and len(r.slots) == 1 and r.slots[0] is not r.value for r in results
    )


def _is_option(function: FunctionModel, slot: int) -> bool:
    if slot >= len(function.inputs):
        return False
    declared = function.inputs[slot]
    values = [(path, path.inputs[slot]) for path in function.paths if slot < len(path.inputs)]
    if any(value.is_tensor for _, value in values):
        return False
    calls = [call.call.args[slot:][:1] for call in function.definition.call_sites]
    return (
        declared.has_default
        or declared.annotation in _PLAIN_TYPES
        or any(isinstance(argument, ast.Constant) for passed in calls for argument in passed)
        or any(store.value is value for path, value in values for store in path.all(AttributeSet))
    )
