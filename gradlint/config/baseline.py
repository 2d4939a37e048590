"""A file of known findings, so that only new ones fail."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradlint.config import ConfigError
from gradlint.config.identity import Identity, identity_of
from gradlint.core.findings import Finding, relative_path

VERSION = 1
_FORMAT = "gradlint-baseline"
_TEXT_KEYS = (*Identity._fields, "message")
_RUNTIME_CODES = ("GL5", "GL6")

_Entry = tuple[Identity, str]
"""With its message, which is for readers, and tells apart findings of one identity."""


@dataclass
class Baseline:
    path: str
    entries: Counter[_Entry] = field(default_factory=Counter)

    @classmethod
    def read(cls, path: str) -> Baseline:
        try:
            with open(path, encoding="utf-8-sig") as file:
                return cls(path, _entries(json.load(file)))
        except FileNotFoundError as error:
            hint = "`--write-baseline` makes one"
            raise ConfigError(f"the baseline {path} does not exist; {hint}") from error
        except OSError as error:
            raise ConfigError(f"cannot read the baseline {path}: {error.strerror}") from error
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise ConfigError(f"{path} is not a baseline: it is not JSON ({error})") from error
        except ValueError as error:
            raise ConfigError(f"cannot use {path} as a baseline: {error}") from error

    @classmethod
    def to_update(cls, path: str) -> Baseline:
        """Refuses any other file: in `--write-baseline a.py b.py`, the name was forgotten."""
        if not os.path.exists(path) or not os.path.getsize(path):
            return cls(path)
        try:
            return cls.read(path)
        except ConfigError as error:
            raise ConfigError(f"{error}\nIt was left alone; to replace it, delete it.") from error

    def new_among(self, findings: Sequence[Finding]) -> list[Finding]:
        """Each entry excuses as many findings as its count: first those with its message."""
        unused = self.entries.copy()
        reworded = [finding for finding in findings if not _take(unused, self._entry(finding))]
        spare: Counter[Identity] = Counter()
        for (identity, _), count in unused.items():
            spare[identity] += count
        return [finding for finding in reworded if not _take(spare, self._entry(finding)[0])]

    def record(self, findings: Sequence[Finding], checked: Collection[str] | None) -> None:
        """Replace what this run could have found: in the `checked` files, or if None by `trace`."""
        names = {self._name(path) for path in checked or ()}

        def is_outdated(known: Identity) -> bool:
            if known.code.startswith(_RUNTIME_CODES):
                return checked is None
            return known.path in names or not os.path.exists(os.path.join(self._folder, known.path))

        kept = {entry: count for entry, count in self.entries.items() if not is_outdated(entry[0])}
        self.entries = Counter(kept) + Counter(map(self._entry, findings))

    def save(self) -> None:
        """In one step, so that a failure leaves the old file whole."""
        findings = [
            {**identity._asdict(), "message": message, "count": count}
            for (identity, message), count in sorted(self.entries.items())
        ]
        document = {"format": _FORMAT, "version": VERSION, "findings": findings}
        target = os.path.realpath(self.path)
        draft = f"{target}.{os.getpid()}.tmp"
        try:
            with open(draft, "x", encoding="utf-8", newline="\n") as file:
                file.write(json.dumps(document, indent=2) + "\n")
            if os.path.exists(target):
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            if os.path.exists(draft):
                os.remove(draft)

    @property
    def _folder(self) -> str:
        return os.path.realpath(os.path.dirname(os.path.abspath(self.path)))

    def _name(self, path: str) -> str:
        """Relative to the baseline, so that neither checkout nor working directory matters."""
        folder, name = os.path.split(os.path.abspath(path))
        resolved = os.path.join(os.path.realpath(folder), name)
        return relative_path(resolved, self._folder).replace(os.sep, "/")

    def _entry(self, finding: Finding) -> _Entry:
        path = self._name(finding.location.path) if finding.location else ""
        return identity_of(finding, path), re.sub(r"\bline \d+", "line N", finding.message)


def _take(counts: Counter[Any], key: object) -> bool:
    if counts[key] < 1:
        return False
    counts[key] -= 1
    return True


def _entries(document: Any) -> Counter[_Entry]:
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"its format version is {version}, and this gradlint reads version {VERSION}; "
            "upgrade gradlint"
        )
    if version != VERSION or document.get("format") != _FORMAT:
        raise ValueError("it was not written by `--write-baseline`")
    if not isinstance(document.get("findings"), list):
        raise ValueError("`findings` must be a list")
    entries: Counter[_Entry] = Counter()
    for number, entry in enumerate(document["findings"], 1):
        for key in _TEXT_KEYS:
            if not isinstance(entry, dict) or not isinstance(entry.get(key), str):
                raise ValueError(f"finding {number} needs a string as its `{key}`")
        if type(entry.get("count")) is not int or entry["count"] < 1:
            raise ValueError(f"finding {number} needs a positive whole number as its `count`")
        identity = Identity(*(entry[key] for key in Identity._fields))
        entries[identity, entry["message"]] += entry["count"]
    return entries
