"""Move a tensor from a ctx attribute into `save_for_backward`."""

from __future__ import annotations

import libcst as cst

from gradlint.core.findings import Finding, Fix
from gradlint.static.fixes.rewriting import Method, appended, descendants, names_in
from gradlint.static.model import FunctionModel


def fix(function: FunctionModel, finding: Finding) -> Fix | None:
    definition, attribute = function.definition, finding.evidence["attribute"]
    saver = definition.setup_context or definition.forward
    is_shared = definition.defines("jvp") or any(path.ctx_escapes for path in function.paths)
    if saver is None or definition.backward is None or is_shared:
        return None
    forward, backward = Method(saver), Method(definition.backward)
    others = _save(forward, attribute)
    if others is None or not _unpack(backward, attribute, others):
        return None
    title = f"keep `{attribute}` with `save_for_backward`"
    return Fix(title, False, forward.edits() + backward.edits())


def _uses(method: Method, attribute: str) -> list[cst.Attribute]:
    return [
        node
        for node in descendants(method.node)
        if isinstance(node, cst.Attribute)
        and node.attr.value == attribute
        and isinstance(node.value, cst.Name)
        and node.value.value == method.parameters[0]
    ]


def _save(method: Method, attribute: str) -> int | None:
    """Returns how many tensors were saved already; None if the method is not that simple."""
    stores, saves = _uses(method, attribute), _uses(method, "save_for_backward")
    taken = _take_store(method, stores[0]) if len(stores) == 1 and len(saves) < 2 else None
    if taken is None:
        return None
    store_place, name = taken
    if not saves:
        method.insert(store_place, f"{method.parameters[0]}.save_for_backward({name})")
        return 0
    for place, statement in method.simple_statements():
        call = statement.value if isinstance(statement, cst.Expr) else None
        if (
            isinstance(call, cst.Call)
            and call.func is saves[0]
            and not any(a.star for a in call.args)
        ):
            between = method.body[min(place, store_place) + 1 : max(place, store_place)]
            rebound = _assigned(*between)
            extended = call.with_changes(args=appended(call.args, [cst.Arg(cst.Name(name))]))
            if name not in rebound:
                method.replacements[call] = extended
            elif place < store_place and not rebound & set(names_in(*call.args)):
                # The tensor does not exist yet at the save, so the save moves down to it.
                method.remove(place)
                method.insert(store_place, cst.Module([]).code_for_node(extended))
            else:
                return None
            return len(call.args)
    return None


def _take_store(method: Method, store: cst.Attribute) -> tuple[int, str] | None:
    """Remove `ctx.x = name`, alone or within a tuple; returns its place and the name."""
    for place, statement in method.simple_statements():
        if not isinstance(statement, cst.Assign) or len(statement.targets) != 1:
            continue
        target, value = statement.targets[0].target, statement.value
        if target is store and isinstance(value, cst.Name):
            method.remove(place)
            return place, value.value
        if isinstance(target, cst.Tuple) and isinstance(value, cst.Tuple):
            pairs = [
                (t.value, v.value) for t, v in zip(target.elements, value.elements, strict=False)
            ]
            stored = dict(pairs).get(store)
            if isinstance(stored, cst.Name) and len(target.elements) == len(value.elements) > 1:
                sides = zip(*(pair for pair in pairs if pair[0] is not store), strict=True)
                for old, side in zip((target, value), sides, strict=True):
                    rest = old.with_changes(elements=[cst.Element(each) for each in side])
                    method.replacements[old] = side[0] if len(side) == 1 else rest
                return place, stored.value
    return None


def _unpack(method: Method, attribute: str, others: int) -> bool:
    reads, unpacks = _uses(method, attribute), _uses(method, "saved_tensors")
    if not method.body or len(unpacks) != min(others, 1):
        return False
    assignments = {
        statement.value: (place, statement.targets[0].target)
        for place, statement in method.simple_statements()
        if isinstance(statement, cst.Assign) and len(statement.targets) == 1
    }
    # `x = ctx.x` gives way to the unpacking, and lends it its name.
    place, alias = assignments.get(reads[0], (None, None)) if len(reads) == 1 else (None, None)
    if (
        place is not None
        and isinstance(alias, cst.Name)
        and alias.value not in names_in(method.node.params, *method.body[:place])
    ):
        name = alias.value
        method.remove(place)
    else:
        taken = set(names_in(method.node))
        name = next(n for n in (attribute, f"saved_{attribute}", f"{attribute}_") if n not in taken)
        method.replacements |= dict.fromkeys(reads, cst.Name(name))
    source = f"{method.parameters[0]}.saved_tensors"
    if not unpacks:
        method.insert(method.first_statement, f"({name},) = {source}")
        return True
    place, target = assignments.get(unpacks[0], (None, None))
    if place is None or not isinstance(target, (cst.Tuple, cst.List)):
        return False
    if len(target.elements) != others or any(
        isinstance(e, cst.StarredElement) for e in target.elements
    ):
        return False
    extended = target.with_changes(
        elements=appended(target.elements, [cst.Element(cst.Name(name))])
    )
    if any(node in reads for earlier in method.body[:place] for node in descendants(earlier)):
        method.remove(place)
        method.insert(
            method.first_statement, f"{cst.Module([]).code_for_node(extended)} = {source}"
        )
    else:
        method.replacements[target] = extended
    return True


def _assigned(*statements: cst.CSTNode) -> set[str]:
    binders = (cst.AssignTarget, cst.AugAssign, cst.AnnAssign, cst.For, cst.NamedExpr)
    nodes = [node for statement in statements for node in descendants(statement)]
    return set(names_in(*(node.target for node in nodes if isinstance(node, binders))))
