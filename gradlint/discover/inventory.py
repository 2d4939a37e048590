"""The roll of a run's Functions: what the source promised, held against what the import made."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradlint.discover.messages import Listed, Listing, WorkerSetting
from gradlint.discover.survey import Survey
from gradlint.discover.targets import BadTarget, submodule_defining
from gradlint.results.examination import Examination
from gradlint.results.undone import Undone


@dataclass
class Case:
    key: str
    """The Function's name in the report."""
    listed: Listed
    examination: Examination = field(default_factory=Examination)
    was_searched: bool = False
    """Inputs were sought for it, so an example could help."""
    has_crashed: bool = False
    """The examination is a second one, which left out what may have crashed the first."""


@dataclass(frozen=True)
class PackageOutcome:
    cases: list[Case]
    setting: WorkerSetting | None
    is_interrupted: bool
    undone: Undone


def cases_of(survey: Survey, listing: Listing) -> tuple[list[Case], list[Case]]:
    """The Functions to examine, and those that the source defines but the import did not."""
    present, absent = [], []
    asked = {each.name for each in listing.found if each.attribute}
    for each in listing.found:
        if each.is_mistaken and each.name not in survey.expected:
            attribute = str(each.attribute)
            home = submodule_defining(survey.source, attribute)
            hint = f"; write `{home}:{attribute}`" if home else ""
            raise BadTarget(f"cannot test `{survey.attributes[attribute]}`: {each.problem}{hint}")
        name = f"{survey.source.module}.{each.attribute}" if each.attribute else each.name
        if each.problem:
            reason = survey.expected[name] if each.is_mistaken else each.problem
            absent.append(_skipped(survey, name, reason))
        elif each.attribute or each.name not in asked:
            present.append(Case(_key(survey, name), each))
    if survey.is_whole:
        made = {name for each in listing.found for name in (each.name, each.definition)}
        missing = [name for name in survey.expected if name not in {*made, *listing.abstract}]
        absent += [_skipped(survey, name, survey.expected[name]) for name in missing]
    return present, absent


def unlisted(survey: Survey, reason: str) -> list[Case]:
    """For a module that was not imported. If its source names nothing, it stands for them all."""
    module = survey.source.module
    names = [f"{module}.{attribute}" for attribute in survey.attributes]
    if survey.is_whole:
        names += list(survey.expected) or [f"{module}.*"]
    return [_skipped(survey, name, reason) for name in dict.fromkeys(names)]


def _skipped(survey: Survey, name: str, reason: str) -> Case:
    return Case(_key(survey, name), Listed(name, definition=name), Examination(reason=reason))


def _key(survey: Survey, name: str) -> str:
    module = survey.source.module
    return survey.prefix + name.removeprefix(module) if name.startswith(f"{module}.") else name
