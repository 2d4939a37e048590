"""Finds the optimisers that no hook has seen."""

from __future__ import annotations

import gc

import torch


def optimisers_alive() -> list[set[int]]:
    """The ids of the parameters that each living optimiser holds."""
    return [
        {
            id(parameter)
            for group in getattr(each, "param_groups", ())
            for parameter in group["params"]
        }
        for each in gc.get_objects()
        if issubclass(type(each), torch.optim.Optimizer)
    ]
