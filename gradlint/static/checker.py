"""One file through the pass. Nothing heavy is imported until a file needs it."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING

from gradlint.catalog import STATIC_RULES, rule_modules
from gradlint.config import Settings
from gradlint.config.intent import Comments
from gradlint.core.findings import Finding, Severity, display_path, in_source_order
from gradlint.core.names import quoted
from gradlint.rules import malformed_directive, unreadable_file, unused_ignore
from gradlint.static import filter
from gradlint.static.coverage import Coverage, coverage_of
from gradlint.static.document import Document

if TYPE_CHECKING:
    from gradlint.static.model import FunctionModel
    from gradlint.static.source.discover import FunctionDefinition
    from gradlint.static.source.project import Project


@dataclass
class FileResult:
    findings: list[Finding] = field(default_factory=list)
    functions: int = 0
    headers: list[tuple[str, int]] = field(default_factory=list)
    """Each Function's name, with the line on which a comment can declare its intent."""
    coverage: list[Coverage] = field(default_factory=list)
    internal_errors: list[str] = field(default_factory=list)
    """The Functions on which gradlint itself failed, each with the error."""


class Checker:
    """Checks files one by one, and reads the modules that they import only once."""

    def __init__(self, unsaved: Mapping[str, str] | None = None) -> None:
        """`unsaved` holds, by path, text that stands in for imported files."""
        self._unsaved = unsaved

    @property
    def paths_read(self) -> frozenset[str]:
        return self._project.paths

    def check(
        self, path: str, settings: Settings, data: bytes | None = None, *, vets_fixes: bool = True
    ) -> FileResult:
        """`data` stands in for the file's contents, as an editor's unsaved buffer does. Without
        `vets_fixes`, the findings keep the fixes that would not work."""
        path, result, document = os.path.abspath(path), FileResult(), None
        try:
            data = filter.read(path) if data is None else data
            if not filter.is_relevant(data):
                return result
            document = open_document(path, data)
            self._check_document(document, settings, result)
            if vets_fixes and any(finding.fix for finding in result.findings):
                result.findings = [
                    dataclasses.replace(each, fix=None)
                    if each.fix and not self._mends(each, document, settings, result.findings)
                    else each
                    for each in result.findings
                ]
        except (OSError, SyntaxError, UnicodeError) as error:
            is_enabled = settings.enables(unreadable_file.RULE, path)
            result.findings = [unreadable_file.report(path, error)] if is_enabled else []
        if document is not None:
            result.findings = in_source_order(map(document.present, result.findings))
        return result

    @functools.cached_property
    def _project(self) -> Project:
        from gradlint.static.source.project import Project

        return Project(self._unsaved)

    def _mends(
        self, finding: Finding, document: Document, settings: Settings, before: list[Finding]
    ) -> bool:
        """Tries the fix, on those Functions alone that it can reach."""
        from gradlint.static.fixes.vetting import is_better, may_share_code
        from gradlint.static.source.discover import find_functions

        assert finding.fix
        path, checks = document.path, _checks(document.path, settings)
        try:
            text = open_document(path, document.edited(finding.fix.edits)).text
            comments = Comments(text)
            with self._project.trying(path, text) as module:
                reached = [d for d in find_functions(module) if may_share_code(d, finding.subject)]
                results = [_check_function(each, comments, settings, checks) for each in reached]
        except (OSError, SyntaxError, UnicodeError):
            return False
        if any(result.internal_errors for result in results):
            return False
        found = [finding for result in results for finding in result.findings]
        distinct = {(f.code, f.location, f.message): f for f in reversed(found)}
        after = [f for f in distinct.values() if f.location and f.location.path == path]
        return bool(reached) and is_better(finding, before, after)

    def _check_document(self, document: Document, settings: Settings, result: FileResult) -> None:
        path, comments = document.path, Comments(document.text)
        found = list(malformed_directive.report(path, comments))
        if filter.may_define_functions(document.text.encode(errors="replace")):
            from gradlint.static.source.discover import find_functions

            checks = _checks(path, settings)
            # Subclasses share their base's methods, and with them its faults.
            distinct: dict[object, Finding] = {}
            for definition in find_functions(self._project.module_from(path, document.text)):
                result.functions += 1
                result.headers += [(definition.name, n) for n in definition.intent_lines[-1:]]
                checked = _check_function(definition, comments, settings, checks)
                result.coverage += checked.coverage
                result.internal_errors += checked.internal_errors
                for finding in checked.findings:
                    distinct.setdefault((finding.code, finding.location, finding.message), finding)
            found += [f for f in distinct.values() if f.location and f.location.path == path]
        if found or comments.directives:
            rules = [module.RULE for module in rule_modules(STATIC_RULES)]
            enabled = {rule.code for rule in rules if settings.enables(rule, path)}
            is_unread = any(finding.code == unreadable_file.RULE.code for finding in found)
            if not (is_unread or result.internal_errors):
                found += unused_ignore.report(path, comments, enabled)
            result.findings = [
                finding
                for finding in found
                if finding.code in enabled and not comments.ignores(finding.code, finding.line or 0)
            ]


def open_document(path: str, data: bytes) -> Document:
    """Raises OSError, SyntaxError or UnicodeError for a file that cannot be read."""
    if path.lower().endswith(".ipynb"):
        from gradlint.static.notebook import Notebook

        return Notebook(path, data)
    return Document(path, data)


def _checks(path: str, settings: Settings) -> list[ModuleType]:
    modules = rule_modules(STATIC_RULES)
    return [
        each for each in modules if hasattr(each, "check") and settings.enables(each.RULE, path)
    ]


def _check_function(
    definition: FunctionDefinition, comments: Comments, settings: Settings, rules: list[ModuleType]
) -> FileResult:
    """A Function that cannot be analysed is reported as such, and costs no other its check."""
    path, line = definition.scope.module.path, getattr(definition.scope.node, "lineno", 1)
    try:
        return _apply_rules(definition, comments, settings, rules)
    except (SyntaxError, RecursionError) as error:
        return FileResult([unreadable_file.report_function(path, line, definition.name, error)])
    except Exception as error:
        if os.environ.get("GRADLINT_DEBUG"):
            raise
        place = f"`{definition.name}` ({display_path(path)}:{line})"
        return FileResult(internal_errors=[f"{place}: {type(error).__name__}: {error}"])


def _apply_rules(
    definition: FunctionDefinition, comments: Comments, settings: Settings, rules: list[ModuleType]
) -> FileResult:
    from gradlint.static.fixes import fix_for
    from gradlint.static.interpreter.explore import build_model

    intent = settings.intent_for(definition.qualified_name)
    for line in definition.intent_lines:
        intent = intent.merged(comments.intent_at(line))
    function = build_model(definition, intent)
    found = [finding for rule in rules for finding in rule.check(function)]
    result = FileResult(coverage=[coverage_of(function)])
    for finding in (*found, *_notes_on_other_modes(function, rules, found)):
        # An `ignore` on the class also covers the findings at its calls.
        lines = [finding.line or 0, *definition.intent_lines[-1:]]
        is_ignored = any(comments.ignores(finding.code, line) for line in lines)
        if not (is_ignored or finding.code in intent.ignore):
            result.findings.append(dataclasses.replace(finding, fix=fix_for(function, finding)))
    return result


def _notes_on_other_modes(
    function: FunctionModel, rules: list[ModuleType], found: list[Finding]
) -> Iterator[Finding]:
    """What goes wrong only if a backward follows although an option seems to rule that out."""
    options = sorted({path.mode_option for path in function.paths if path.mode_option})
    if not options:
        return
    known, widened = {(each.code, each.location) for each in found}, function.in_every_mode()
    reason = f"harmless if {quoted(options)} tells forward whether a backward will follow"
    for finding in (each for rule in rules for each in rule.check(widened)):
        if (finding.code, finding.location) not in known:
            message = f"{finding.message} ({reason})"
            yield dataclasses.replace(finding, message=message, severity=Severity.NOTE)
