"""Fixes, for the findings whose repair is clear. Each module rewrites a method with libcst."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradlint.core.findings import Finding, Fix
    from gradlint.static.model import FunctionModel

FIXES = {
    "GL101": "missing_factor",
    "GL202": "unpack_order",
    "GL204": "save_attribute",
    "GL206": "save_attribute",
    "GL302": "clone_first",
    "GL303": "clone_first",
    "GL304": "clone_first",
    "GL401": "trailing_none",
}


def fix_for(function: FunctionModel, finding: Finding) -> Fix | None:
    definition = function.definition
    methods = (definition.forward, definition.setup_context, definition.backward)
    is_local = all(m is None or m.module is definition.scope.module for m in methods)
    if finding.code not in FIXES or not is_local:
        return None
    module = importlib.import_module(f"{__name__}.{FIXES[finding.code]}")
    fix: Fix | None = module.fix(function, finding)
    return fix
