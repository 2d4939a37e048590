"""The names by which the user knows their parameters."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.nn import Module, Parameter

from gradlint.core.extent import Extent, ParameterPlace
from gradlint.runtime.record.provenance import ProvenanceTable
from gradlint.runtime.source.definitions import location_of


def parameter_names(models: Sequence[Module], wanted: Sequence[Tensor]) -> dict[int, str]:
    """The names of the models' parameters and of those in `wanted`, by id."""
    names = {id(p): name for model in models for name, p in model.named_parameters()}
    if any(isinstance(each, Parameter) and id(each) not in names for each in wanted):
        # A module whose weights are used without calling it is known only to the heap.
        others = [each for each in gc.get_objects() if issubclass(type(each), Module)]
        found = [pair for each in others for pair in _parameters_of(each)]
        names = {id(p): name for name, p in sorted(found, key=lambda pair: len(pair[0]))} | names
    return names


def own_parameters(module: Module) -> dict[str, Parameter]:
    """A module's parameters without its children's, whichever methods its class overrides."""
    return dict(Module.named_parameters(module, recurse=False))


def extent_of(models: Sequence[Module], named: Sequence[tuple[Tensor, str]]) -> Extent:
    """Every module that holds one of the parameters. The name is for one that no model holds."""
    loose = {id(parameter): name for parameter, name in named}
    held = [
        (id(parameter), ParameterPlace(path, name))
        for model in (models if named else ())
        for path, module in model.named_modules(prefix=type(model).__name__)
        for name, parameter in own_parameters(module).items()
        if id(parameter) in loose
    ]
    others = [ParameterPlace("", loose[key]) for key in loose.keys() - {key for key, _ in held}]
    return Extent(parameters=frozenset([*(place for _, place in held), *others]))


def _parameters_of(module: Module) -> Iterator[tuple[str, Parameter]]:
    # The heap may hold a module that is only half built.
    with contextlib.suppress(AttributeError):
        yield from module.named_parameters()


def assigned_name(parameter: Tensor, provenances: ProvenanceTable) -> str:
    """A parameter of no module that ran goes by the name that it was first assigned to."""
    made = location_of(provenances.made_at.get(id(parameter)))
    target, equals, _ = (made.source_line() if made else "").partition("=")
    is_named = equals and target.strip().replace(".", "_").isidentifier()
    return target.strip() if is_named else f"Parameter{list(parameter.shape)}"
