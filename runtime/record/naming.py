"""Names the parameters that a Function is passed among `*args`, as their module does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import MethodType

from torch.nn import Module, Parameter

from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.record.recording import Recording


def name_parameters(recording: Recording, models: Iterable[Module]) -> None:
    call = recording.call
    rest = call.args[len(call.callee.parameter_names) :]
    unnamed = {
        id(tensor): call.inputs[slot.index]
        for slot in rest
        if isinstance(slot, Slot) and isinstance(tensor := recording.tensors[slot.index], Parameter)
    }
    for owner, module in _modules(call, models) if unnamed else ():
        for path, parameter in module.named_parameters(prefix=owner):
            if (item := unnamed.pop(id(parameter), None)) is not None:
                item.name = path
            if not unnamed:
                return


def _modules(call: Call, models: Iterable[Module]) -> Iterator[tuple[str, Module]]:
    """The models that have run, and then the modules that the arguments lead to."""
    held = call.objects.held() if call.objects else ()
    for each in (*models, *held):
        module = each.__self__ if isinstance(each, MethodType) else each
        if isinstance(module, Module):
            yield type(module).__name__, module
