"""Clone a tensor where the method receives it, so that all its aliases share the clone."""

from __future__ import annotations

import libcst as cst

from gradlint.core.findings import Finding, Fix, Severity
from gradlint.static.events import KeepUndefined, Phase, Save, Unpack, Write
from gradlint.static.fixes.rewriting import Method, event_at, names_in
from gradlint.static.model import FunctionModel, Path
from gradlint.static.values import Value


def fix(function: FunctionModel, finding: Finding) -> Fix | None:
    found = event_at(function, finding, Write)
    # A note is about a buffer, whose owner is meant to see the write.
    if found is None or finding.severity is Severity.NOTE:
        return None
    (write, path), definition = found, function.definition
    scope = definition.forward if write.phase is Phase.FORWARD else definition.backward
    if scope is None or write.phase is Phase.SETUP or not (method := Method(scope)).body:
        return None
    base, place = write.target.base, method.first_statement
    may_be_none = False
    if write.phase is Phase.FORWARD and base in path.inputs[: len(function.inputs)]:
        declared = function.inputs[path.inputs.index(base)]
        name, may_be_none = declared.name, declared.has_default
    elif base in path.incoming[: len(method.parameters) - 1]:
        name = method.parameters[1 + path.incoming.index(base)]
        may_be_none = bool(path.all(KeepUndefined))
    elif unpacked := _unpacked(method, path, base):
        name, place = unpacked
    else:
        return None
    may_be_none |= path.is_none(base) is not None
    clone = f"None if {name} is None else {name}.clone()" if may_be_none else f"{name}.clone()"
    method.insert(place, f"{name} = {clone}")
    return Fix(f"clone `{name}` before the write", False, method.edits())


def _unpacked(method: Method, path: Path, base: Value) -> tuple[str, int] | None:
    """The name of a saved tensor in backward, and the place just after it is unpacked."""
    saves, unpacks = path.all(Save), path.all(Unpack)
    if not saves or len(unpacks) != 1:
        return None
    pairs = zip(unpacks[0].names, saves[-1].values or (), strict=False)
    name = next((name for name, value in pairs if value.base is base), None)
    for place, statement in method.simple_statements():
        if isinstance(statement, cst.Assign) and name and name in names_in(*statement.targets):
            return name, place + 1
    return None
