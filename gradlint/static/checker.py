"""One file through the pass. Nothing heavy is imported until a file needs it."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gradlint.catalog import STATIC_RULES, rule_modules
from gradlint.config import Settings
from gradlint.findings import Finding, in_source_order
from gradlint.intent import Comments

if TYPE_CHECKING:
    from gradlint.static.source.project import Project

# Each pattern starts with a literal, which is what makes searching a whole tree cheap.
_METHOD = re.compile(
    rb"def\s+(?:backward\b|vjp\b|setup_context\b|forward\s*\(\s*(?:cls\s*,\s*)?(?!self\b)\w*ctx)"
)
_BASE = re.compile(rb"Function\s*(?:,[\s\w.,=]*)?\)\s*:")


@dataclass
class FileResult:
    findings: list[Finding] = field(default_factory=list)
    functions: int = 0


def may_define_functions(data: bytes) -> bool:
    """Goes by method names too, as a Function's base may be defined in any other file."""
    if _METHOD.search(data):
        return True
    return b"autograd" in data and (b"register_autograd" in data or bool(_BASE.search(data)))


class Checker:
    """Checks files one by one, and reads the modules that they import only once."""

    def check(self, path: str, settings: Settings) -> FileResult:
        from gradlint.rules import malformed_directive, unreadable_file

        path, result, comments = os.path.abspath(path), FileResult(), Comments("")
        try:
            with open(path, "rb") as file:
                data = file.read()
            has_functions = may_define_functions(data)
            if has_functions or b"gradlint" in data:
                text = importlib.util.decode_source(data)
                comments = Comments(text)
                result.findings += malformed_directive.report(path, comments)
                if has_functions:
                    self._check_functions(path, text, comments, settings, result)
        except (OSError, SyntaxError, UnicodeError) as error:
            result.findings.append(unreadable_file.report(path, error))
        if result.findings:
            rules = [module.RULE for module in rule_modules(STATIC_RULES)]
            enabled = {rule.code for rule in rules if settings.enables(rule, path)}
            result.findings = [
                finding
                for finding in in_source_order(result.findings)
                if finding.code in enabled and not comments.ignores(finding.code, finding.line or 0)
            ]
        return result

    @functools.cached_property
    def _project(self) -> Project:
        from gradlint.static.source.project import Project

        return Project()

    def _check_functions(
        self, path: str, text: str, comments: Comments, settings: Settings, result: FileResult
    ) -> None:
        from gradlint.static.source.discover import find_functions

        module = self._project.module_from(path, text)
        checks = [
            rule.check
            for rule in rule_modules(STATIC_RULES)
            if hasattr(rule, "check") and settings.enables(rule.RULE, path)
        ]
        # Subclasses share their base's methods, and with them its faults.
        seen = set()
        for definition in find_functions(module):
            from gradlint.static.follow.explore import build_model

            intent = settings.intent_for(definition.qualified_name)
            for line in definition.intent_lines:
                intent = intent.merged(comments.intent_at(line))
            function = build_model(definition, intent)
            result.functions += 1
            for finding in (finding for check in checks for finding in check(function)):
                place = (finding.code, finding.location, finding.message)
                here = finding.location is not None and finding.location.path == path
                if here and place not in seen and finding.code not in intent.ignore:
                    result.findings.append(finding)
                seen.add(place)
