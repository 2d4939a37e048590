"""Return None for the inputs that backward forgot."""

from __future__ import annotations

import ast

import libcst as cst

from gradlint.core.conventions import differentiated_names
from gradlint.core.findings import Finding, Fix
from gradlint.static.fixes.options import has_no_gradient
from gradlint.static.fixes.rewriting import appended, replacing
from gradlint.static.model import FunctionModel
from gradlint.static.source.facts import last_name, nodes_near
from gradlint.static.source.scope import dotted_name


def fix(function: FunctionModel, finding: Finding) -> Fix | None:
    # Before a computed tuple, nothing says which input was forgotten.
    if "returned" not in finding.evidence:
        return None
    returned, required = finding.evidence["returned"], finding.evidence["required"]
    sites = [path.gradients.site for path in function.paths if path.gradients]
    site = next((each for each in sites if each and each.location == finding.location), None)
    if site is None or not isinstance(site.node, cst.BaseExpression):
        return None
    if _may_be_shifted(function):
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


def _may_be_shifted(function: FunctionModel) -> bool:
    """Whether the forgotten slot may lie before a gradient. A None at the end would then make the
    count right, and leave gradients with the wrong inputs, which may still raise."""
    trained = [slot for slot in range(len(function.inputs)) if function.gets_gradient(slot)]
    right = {verdict.problem.slot for verdict in function.verdicts if not verdict.fails}
    for slot in set(trained) - right:
        others = (later for later in range(slot + 1, len(function.inputs)) if later not in trained)
        takers = [later for later in others if not has_no_gradient(function, later)]
        if takers and not (_is_tensor(function, slot) or _is_named_after(function, slot)):
            return True
    return any(has_no_gradient(function, slot) for slot in set(trained) - right)


def _is_tensor(function: FunctionModel, slot: int) -> bool:
    return any(path.inputs[slot].is_tensor for path in function.paths)


def _is_named_after(function: FunctionModel, slot: int) -> bool:
    """Whether the gradient is in a variable such as `grad_x`, for the input `x`."""
    results = [path.gradients for path in function.paths if path.gradients and path.gradient(slot)]
    nodes = [result.site_of(slot).node for result in results if result.site]
    names = [node.value for node in nodes if isinstance(node, cst.Name)]
    return any(function.inputs[slot].name in differentiated_names(name) for name in names)


def _may_be_tuple(function: FunctionModel) -> bool:
    results = [path.gradients for path in function.paths if path.gradients]
    return any(
        r.slots is not None and len(r.slots) == 1 and r.slots[0] is not r.value for r in results
    )


def _is_shared(function: FunctionModel) -> bool:
    """Whether the `return` may serve another forward too, whose inputs are not these."""
    definition, backward = function.definition, function.definition.backward
    assert backward is not None and isinstance(backward.node, ast.FunctionDef)
    if backward.parent is not definition.scope:
        name = backward.node.name
        mentions = [node for _, node in nodes_near(backward, name) if dotted_name(node) == name]
        return len(mentions) > 1 or not definition.is_op
    for _, node in nodes_near(backward, definition.name):
        if isinstance(node, ast.ClassDef) and definition.name in map(last_name, node.bases):
            return True
        if dotted_name(node) in (f"{definition.name}.backward", f"{definition.name}.vjp"):
            return True
    return False
