"""What a worker does for each request. The only part of this package that loads the runtime."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import psutil

from gradlint.core.findings import display_path
from gradlint.core.monitor import Monitor
from gradlint.discover import messages
from gradlint.results.examination import Examination
from gradlint.runtime.examine import devices, discovery, interpreter
from gradlint.runtime.examine.examination import examine
from gradlint.runtime.search.invent.subject import Subject
from gradlint.undo.recorder import note_training


def answer(request: object) -> object:
    handlers: dict[type, Callable[[Any], object]] = {
        messages.Start: _start,
        messages.ImportModule: _import,
        messages.Rehearse: lambda request: devices.rehearse(request.device),
        messages.List: _list,
        messages.Examine: _examine,
    }
    return handlers[type(request)](request)


def _start(request: messages.Start) -> messages.WorkerSetting:
    device = devices.choose(request.device)
    interprets_triton = interpreter.install(device)
    discovery.watch_registrations()
    devices.preload()
    # The static pass explains a fault; each Function would otherwise pay to import it.
    for name in ("checker", "interpreter.explore", "derive.verdict", "fixes.rewriting"):
        importlib.import_module(f"gradlint.static.{name}")
    return messages.WorkerSetting(device, interprets_triton, devices.torch_version())


def _import(request: messages.ImportModule) -> bool:
    sys.path[:0] = [folder for folder in request.first if folder not in sys.path]
    sys.path += [folder for folder in request.last if folder not in sys.path]
    sys.argv = [request.path or request.module]
    devices.reset(request.seed)
    module = importlib.import_module(request.module)
    found = getattr(module, "__file__", None)
    if request.path and not (found and os.path.samefile(found, request.path)):
        owner = display_path(found) if found else "another module"
        raise ImportError(f"the name `{request.module}` is taken by {owner}")
    return psutil.Process().num_threads() == 1  # A fork would lose the others.


def _list(request: messages.List) -> messages.Listing:
    found: list[tuple[str | None, Subject]] = []
    listed = []
    for attribute in request.attributes:
        name = f"{request.module}.{attribute}"
        try:
            found.append((attribute, discovery.subject_of(request.module, name, attribute)))
        except discovery.NoSubject as error:
            is_mistaken = not isinstance(error, discovery.Abstract)
            listed.append(messages.Listed(name, attribute, name, (), str(error), is_mistaken))
    if request.is_whole:
        found += [(None, subject) for subject in discovery.subjects_in(request.module)]
    listed += [
        messages.Listed(each.name, asked, discovery.traced_name(each), discovery.parameters(each))
        for asked, each in found
    ]
    return messages.Listing(listed, discovery.abstract_in(request.module))


def _examine(request: messages.Examine) -> Examination:
    subject = discovery.subject_of(request.module, request.listed.name, request.listed.attribute)
    note_training()
    devices.reset(request.seed)
    run = functools.partial(
        examine,
        subject,
        request.options,
        seed=request.seed,
        device=request.device,
        seconds=request.seconds,
        monitor=Monitor(),
    )
    with devices.guarded(request.device):
        return interpreter.reviewed(run, request.device)
