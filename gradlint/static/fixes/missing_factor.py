"""Multiply a mis-scaled gradient by the factor that it lacks."""

from __future__ import annotations

import ast
import math

import libcst as cst

from gradlint.core.findings import Finding, Fix
from gradlint.static.derive.verdict import Derivation
from gradlint.static.events import AttributeSet
from gradlint.static.fixes.rewriting import Method, grouped, replacing
from gradlint.static.model import FunctionModel
from gradlint.static.source.facts import is_constant
from gradlint.static.source.scope import dotted_name
from gradlint.static.values import Context


def fix(function: FunctionModel, finding: Finding) -> Fix | None:
    name, backward = finding.evidence["input"], function.definition.backward
    verdict = next((v for v in function.verdicts if v.is_scaled and v.input_name == name), None)
    if verdict is None or backward is None or function.intent.scale is not None:
        return None
    gradient, result = verdict.site.node, verdict.problem.path.gradients
    is_whole_tuple = result and result.site == verdict.site and result.slots != [result.value]
    operations = _operations(function, verdict, Method(backward).parameters[0])
    if is_whole_tuple or operations is None or not isinstance(gradient, cst.BaseExpression):
        return None
    scaled = grouped(gradient)
    for symbol, operand in operations:
        scaled = _applied(scaled, symbol, operand)
    if isinstance(gradient, cst.Name) and _may_be_none(
        function, verdict.problem.slot, gradient.value
    ):
        is_none = cst.parse_expression(f"{gradient.value} is None")
        scaled = cst.IfExp(is_none, cst.Name("None"), scaled)
    change = " ".join(f"{symbol} {operand}" for symbol, operand in operations)
    return Fix(f"apply `{change}` to the gradient", False, replacing(verdict.site, scaled))


def _applied(product: cst.BaseExpression, symbol: str, operand: str) -> cst.BaseExpression:
    """`product symbol operand`, with a last factor or a sign cancelled where it can be."""
    if operand == "-1":
        return _negated(product)
    operator, inverse = (cst.Multiply, cst.Divide) if symbol == "*" else (cst.Divide, cst.Multiply)
    factor = cst.parse_expression(operand)
    if isinstance(product, cst.BinaryOperation) and not product.lpar:
        cancels = isinstance(product.operator, inverse) and product.right.deep_equals(factor)
        # A line break may carry a comment, which would go with the operator.
        if cancels and "\n" not in cst.Module([]).code_for_node(product):
            return product.left
    return cst.BinaryOperation(product, operator(), factor)


def _negated(product: cst.BaseExpression) -> cst.BaseExpression:
    if not product.lpar:
        if isinstance(product, cst.UnaryOperation) and isinstance(product.operator, cst.Minus):
            return product.expression
        if isinstance(product, cst.BinaryOperation) and isinstance(
            product.operator, (cst.Multiply, cst.Divide, cst.MatrixMultiply)
        ):
            return product.with_changes(left=_negated(product.left))
    return cst.UnaryOperation(cst.Minus(), product)


def _operations(
    function: FunctionModel, verdict: Derivation, ctx: str
) -> list[tuple[str, str]] | None:
    """What undoes the factor; None if it involves something that backward cannot reach."""
    factor = verdict.factor
    if factor is None or not factor.number:
        return None
    stored = {
        function.inputs[store.value.born.data].name: store.name
        for store in verdict.problem.path.all(AttributeSet)
        if isinstance(store.owner, Context) and store.value.born.op == "input"
    }
    operations = []
    for option, power in factor.powers:
        if option not in stored or power != int(power):
            return None
        operations += [("/" if power > 0 else "*", f"{ctx}.{stored[option]}")] * abs(int(power))
    ratio = factor.number if factor.powers else verdict.measured.factor or factor.number
    # Beside options the number is known to five digits only, so it must be a round one.
    digits, slack = (3, 5e-5) if factor.powers else (7, 1e-6)
    choices = [
        (symbol, text)
        for symbol, value in (("*", 1 / ratio), ("/", ratio))
        if math.isclose(float(text := f"{value:.{digits}g}"), value, rel_tol=slack)
    ]
    if not choices:
        return None
    number = min(choices, key=lambda choice: len(choice[1]))
    return operations if number[1] == "1" else [number, *operations]


def _may_be_none(function: FunctionModel, slot: int, name: str) -> bool:
    """The syntax tree is searched too, since not every path may have been explored."""
    backward = function.definition.backward
    assert backward is not None
    assignments = (ast.Assign, ast.AnnAssign)
    parts = [list(ast.walk(each)) for each in backward.statements if isinstance(each, assignments)]
    is_assigned = any(
        name in map(dotted_name, nodes) and any(is_constant(node, None) for node in nodes)
        for nodes in parts
    )
    return is_assigned or not all(path.gradient(slot) for path in function.finished_paths)
