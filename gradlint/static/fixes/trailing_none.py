"""Return None for the inputs that backward forgot."""

from __future__ import annotations

import ast
import re

import libcst as cst

from gradlint.core.findings import Finding, Fix
from gradlint.static.fixes.options import has_no_gradient
from gradlint.static.fixes.rewriting import appended, replacing
from gradlint.static.model import FunctionModel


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
    is_safe = all(has_no_gradient(function, slot) for slot in range(returned, required))
    # On a path that was not explored, what is wrapped here may be a tuple already.
    is_safe &= isinstance(site.node, cst.Tuple) or function.is_exhaustive
    is_safe &= not _is_shared(function)
    return Fix("return None for the remaining inputs", is_safe, replacing(site, padded))


def _may_be_tuple(function: FunctionModel) -> bool:
    results = [path.gradients for path in function.paths if path.gradients]
    return any(
        r.slots is not None and len(r.slots) == 1 and r.slots[0] is not r.value for r in results
    )


def _is_shared(function: FunctionModel) -> bool:
    """Whether the `return` may serve another forward too, whose inputs are not these."""
    definition, backward = function.definition, function.definition.backward
    assert backward is not None and isinstance(backward.node, ast.FunctionDef)
    text, name = backward.module.text, re.escape(definition.name)
    if backward.parent is not definition.scope:
        return len(re.findall(rf"\b{backward.node.name}\b(?!=)", text)) > 2 or not definition.is_op
    return bool(re.search(rf"\bclass\s+\w+\s*\([^)]*\b{name}\b|\b{name}\.(?:backward|vjp)\b", text))
