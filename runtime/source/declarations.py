"""What the user declared in comments and configuration, as it applies to the running program."""

from __future__ import annotations

import functools
import linecache
import os
import sys

from gradlint.catalog import Rule
from gradlint.config import Settings, settings_for
from gradlint.config.intent import Comments, Intent
from gradlint.core.findings import Finding
from gradlint.core.options import TraceOptions
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.source.definitions import definition_of


class Declarations:
    def __init__(self, options: TraceOptions) -> None:
        self._settings: Settings = settings_for(options.root or os.curdir).overridden(
            options.select, options.ignore
        )
        self._assumed = dict(options.assumed_domains)
        self._comments = functools.cache(lambda path: Comments("".join(linecache.getlines(path))))

    def intent_of(self, callee: Callee) -> Intent:
        intent = Intent()
        if not callee.is_custom:
            return intent
        if (definition := definition_of(callee.definition)) is not None:
            comments = self._comments(definition.path)
            intent = comments.intent_at(definition.outline.lineno)
        intent = intent.merged(Intent(domains=self._assumed.get(callee.name, ())))
        return intent.merged(self._settings.intent_for(*qualified_names(callee)))

    def silence(self, rule: Rule, finding: Finding, callee: Callee | None) -> bool:
        where = finding.location
        if not self._settings.enables(rule, where.path if where else None):
            return True
        if callee is not None and rule.code in self.intent_of(callee).ignore:
            return True
        return where is not None and self._comments(where.path).ignores(rule.code, where.line)


def qualified_names(callee: Callee) -> list[str]:
    """The names under which the configuration may know a Function, the most exact first."""
    function = callee.definition
    if not isinstance(function, type):
        return [callee.name]
    modules = [function.__module__]
    if function.__module__ in ("__main__", "__mp_main__"):
        main = sys.modules.get(function.__module__)
        script = os.path.splitext(os.path.basename(getattr(main, "__file__", "")))[0]
        modules.insert(0, getattr(getattr(main, "__spec__", None), "name", script))
    qualified = function.__qualname__.replace("<locals>.", "")
    return [f"{module}.{qualified}" for module in modules if module] or [qualified]
