"""Settings from `gradlint.toml` or `[tool.gradlint]`: the nearest file wins, with no merging."""

from __future__ import annotations

import fnmatch
import functools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gradlint.catalog import Rule, all_rules, selector_problem, selects
from gradlint.config.intent import Intent, codes_for
from gradlint.core.domains import Declared, declare
from gradlint.core.expectations import CAUSAL, INDEPENDENT, Expectation, parse_expectations
from gradlint.core.findings import Severity, display_path
from gradlint.core.names import did_you_mean

CONFIG_FILES = ("gradlint.toml", "pyproject.toml")
_KEYS = (
    "select",
    "extend-select",
    "ignore",
    "per-file-ignores",
    "exclude",
    "extend-exclude",
    "respect-gitignore",
    "fail-on",
    "functions",
    "expect-independent",
    "expect-causal",
)
_FUNCTION_KEYS = ("surrogate", "scale", "rtol", "no-replay", "ignore", "domain", "example")


class ConfigError(Exception):
    """A setting is wrong; the message says which, and why."""


@dataclass(frozen=True)
class Settings:
    root: str = ""
    """The folder that patterns are relative to."""
    select: tuple[str, ...] = ("GL",)
    ignore: tuple[str, ...] = ()
    per_file_ignores: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    flagged_ignores: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The command line's per-file ignores, whose patterns are relative to the working directory."""
    exclude: tuple[str, ...] = ()
    respect_gitignore: bool = True
    fail_on: Severity = Severity.WARNING
    functions: Mapping[str, Intent] = field(default_factory=dict)
    expectations: tuple[Expectation, ...] = ()

    def overridden(
        self,
        select: Sequence[str] | None,
        ignore: Sequence[str],
        extend_select: Sequence[str] = (),
        per_file_ignores: Mapping[str, Sequence[str]] | None = None,
    ) -> Settings:
        """With the command line's choices. As in ruff, `select` drops the file's `ignore` too."""
        ignored = _selectors(list(ignore), "--ignore")
        added = _selectors(list(extend_select), "--extend-select")
        chosen = self.select if select is None else _selectors(list(select), "--select")
        if select is None:
            ignored = self._ignored_after(added, ignored)
        flagged = {
            pattern: _selectors(list(selectors), "--per-file-ignores")
            for pattern, selectors in (per_file_ignores or {}).items()
        }
        return replace(self, select=chosen + added, ignore=ignored, flagged_ignores=flagged)

    def _ignored_after(self, added: tuple[str, ...], ignored: tuple[str, ...]) -> tuple[str, ...]:
        """Where the command line speaks of a rule it decides, however specific the file is."""
        if not (added or ignored):
            return self.ignore

        def is_ignored(rule: Rule) -> bool:
            is_named = _specificity(added + ignored, rule)
            on, off = (added, ignored) if is_named else (self.select, self.ignore)
            return _specificity(on, rule) <= _specificity(off, rule)

        return tuple(rule.code for rule in all_rules().values() if is_ignored(rule))

    def enables(self, rule: Rule, path: str | None) -> bool:
        """The more specific of `select` and `ignore` decides; `ignore` wins a tie."""
        chosen = _specificity(self.select, rule)
        if chosen <= _specificity(self.ignore, rule):
            return False
        if rule.opt_in and chosen < len(rule.code) and "ALL" not in self.select:
            return False
        return path is None or not self.ignores_in(path, rule)

    def ignores_in(self, path: str, rule: Rule) -> bool:
        """Whether a per-file ignore applies. A leading `!` stands for all other files."""
        tables = ((self.root, self.per_file_ignores), (os.curdir, self.flagged_ignores))
        return any(
            _matches(pattern.removeprefix("!"), path, root) != pattern.startswith("!")
            for root, table in tables
            for pattern, selectors in table.items()
            if _specificity(selectors, rule)
        )

    def excludes(self, path: str) -> bool:
        return any(_matches(pattern, path, self.root) for pattern in self.exclude)

    def intent_for(self, *names: str) -> Intent:
        """The intent declared for a Function with these qualified names.

        An exact entry wins, or else the longest pattern.
        """
        if exact := [self.functions[name] for name in names if name in self.functions]:
            return functools.reduce(Intent.merged, exact)
        patterns = [
            entry
            for entry in filter(is_pattern, self.functions)
            if any(fnmatch.fnmatchcase(name, entry) for name in names)
        ]
        return self.functions[max(patterns, key=len)] if patterns else Intent()


def is_pattern(name: str) -> bool:
    return any(wildcard in name for wildcard in "*?[")


def _matches(pattern: str, path: str, root: str) -> bool:
    prefix = os.path.join(os.path.abspath(root), "")
    parts = os.path.abspath(path).removeprefix(prefix).split(os.sep)
    folders = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
    pattern = pattern.removeprefix(prefix).removeprefix("./").rstrip("/")
    return any(
        fnmatch.fnmatchcase(candidate, form)
        for candidate in (*folders, *parts)
        for form in (pattern, pattern.replace("**/", ""))
    )


def settings_for(path: str) -> Settings:
    """The settings that govern a file or folder."""
    path = os.path.abspath(path)
    return _settings_in(path if os.path.isdir(path) else os.path.dirname(path))


def refresh() -> None:
    """Forget every file read so far, for a process that outlives edits to them."""
    _settings_in.cache_clear()


@functools.cache
def _settings_in(folder: str) -> Settings:
    for name in CONFIG_FILES:
        path = os.path.join(folder, name)
        try:
            if os.path.isfile(path) and (table := _read_table(path)) is not None:
                return _settings(table, folder)
        except (ConfigError, OSError, ValueError) as error:
            raise ConfigError(f"{display_path(path)}: {error}") from error
    parent = os.path.dirname(folder)
    return Settings() if parent == folder else _settings_in(parent)


def _read_table(path: str) -> Any:
    with open(path, encoding="utf-8-sig") as file:
        text = file.read()
    shared = os.path.basename(path) == "pyproject.toml"
    if shared and "gradlint" not in text:
        return None
    import tomli

    document = tomli.loads(text)
    nested = _table(document.get("tool", {}), "tool").get("gradlint")
    return nested if shared or nested is not None else document


def _settings(table: Any, root: str) -> Settings:
    _table(table, "tool.gradlint", _KEYS)
    fail_on = table.get("fail-on", "warning")
    if fail_on not in list(Severity):
        raise ConfigError(f'`fail-on` must be "error", "warning" or "note", not {fail_on!r}')
    per_file = _table(table.get("per-file-ignores", {}), "per-file-ignores")
    functions = _table(table.get("functions", {}), "functions")
    return Settings(
        root=root,
        select=(_selectors(table["select"], "select") if "select" in table else Settings.select)
        + _selectors(table.get("extend-select", []), "extend-select"),
        ignore=_selectors(table.get("ignore", []), "ignore"),
        per_file_ignores={
            pattern: _selectors(selectors, f'per-file-ignores."{pattern}"')
            for pattern, selectors in per_file.items()
        },
        exclude=_strings(table.get("exclude", []), "exclude")
        + _strings(table.get("extend-exclude", []), "extend-exclude"),
        respect_gitignore=_flag(table.get("respect-gitignore", True), "respect-gitignore"),
        fail_on=Severity(fail_on),
        functions={name: _intent(entry, name, root) for name, entry in functions.items()},
        expectations=_expectations(table, INDEPENDENT) + _expectations(table, CAUSAL),
    )


def _expectations(table: dict[str, Any], kind: str) -> tuple[Expectation, ...]:
    try:
        return parse_expectations(kind, table.get(f"expect-{kind}", []))
    except ValueError as error:
        raise ConfigError(f"in `expect-{kind}`: {error}") from error


def _intent(table: Any, name: str, root: str) -> Intent:
    where = f'functions."{name}"'
    if any(isinstance(v, dict) and key != "domain" for key, v in _table(table, where).items()):
        raise ConfigError('a dotted name needs quotes, as in `functions."pkg.module.Class"`')
    _table(table, where, _FUNCTION_KEYS)
    for key in ("scale", "rtol"):
        value = table.get(key, 1)
        if type(value) not in (int, float) or not math.isfinite(value):
            raise ConfigError(f"`{where}.{key}` must be a number, not {value!r}")
    if table.get("rtol", 1) <= 0:
        raise ConfigError(f"`{where}.rtol` must be positive")
    return Intent(
        surrogate=_flag(table.get("surrogate", False), f"{where}.surrogate"),
        scale=table.get("scale"),
        rtol=table.get("rtol"),
        no_replay=_flag(table.get("no-replay", False), f"{where}.no-replay"),
        ignore=codes_for(list(_selectors(table.get("ignore", []), f"{where}.ignore"))),
        domains=_domains(table.get("domain", {}), f"{where}.domain"),
        examples=tuple(
            _example(each, f"{where}.example", root)
            for each in _one_or_more(table.get("example", []), f"{where}.example")
        ),
    )


def _domains(value: Any, where: str) -> Declared:
    if not isinstance(value, dict):
        raise ConfigError(f'`{where}` must be a table such as {{ A = "symmetric" }}, not {value!r}')
    try:
        return declare(
            (name, re.split("[+,]", "+".join(_one_or_more(domains, f"{where}.{name}"))))
            for name, domains in value.items()
        )
    except ValueError as error:
        raise ConfigError(f"in `{where}`: {error}") from error


def _example(reference: str, where: str, root: str) -> str:
    source, _, function = reference.rpartition(":")
    is_file = source.endswith(".py")
    dotted = function if is_file else f"{source}.{function}"
    if not all(part.isidentifier() for part in dotted.split(".")):
        forms = '"package.module:function" or "path/to/file.py:function"'
        raise ConfigError(f"`{where}` must be {forms}, not {reference!r}")
    return f"{os.path.normpath(os.path.join(root, source))}:{function}" if is_file else reference


def _one_or_more(value: Any, where: str) -> tuple[str, ...]:
    if not isinstance(value, (str, list)):
        raise ConfigError(f"`{where}` must be a string or a list of strings, not {value!r}")
    return (value,) if isinstance(value, str) else _strings(value, where)


def _table(value: Any, where: str, keys: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"`{where}` must be a table, not {value!r}")
    for key in value:
        if keys and key not in keys:
            raise ConfigError(f"unknown key `{key}` in `{where}`{did_you_mean(key, keys, 0)}")
    return value


def _flag(value: Any, where: str) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"`{where}` must be true or false, not {value!r}")
    return value


def _strings(value: Any, where: str) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ConfigError(f"`{where}` must be a list of strings, not {value!r}")
    return tuple(value)


def _selectors(value: Any, where: str) -> tuple[str, ...]:
    selectors = _strings(value, where)
    for selector in selectors:
        if problem := selector_problem(selector):
            raise ConfigError(f"in `{where}`: {problem}")
    return selectors


@functools.cache
def _specificity(selectors: tuple[str, ...], rule: Rule) -> int:
    """How much of the rule's code the best selector spells out; 0 if none covers it."""
    lengths = {"ALL": 1, rule.name: len(rule.code)}
    covering = [selector for selector in selectors if selects(selector, rule)]
    return max((lengths.get(selector, len(selector)) for selector in covering), default=0)
