"""The private APIs of process groups, DDP and DTensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gradlint.runtime.internals.operators import schema_of

_torch: Any = torch
_Function = TypeVar("_Function", bound=Callable[..., Any])


_COLLECTIVE_METHODS = {
    "all_reduce": "allreduce allreduce_coalesced",
    "broadcast": "broadcast",
    "all_gather": "allgather _allgather_base all_gather_single",
    "gather": "gather",
    "reduce_scatter": "reduce_scatter _reduce_scatter_base reduce_scatter_single",
    "all_to_all": "alltoall alltoall_base all_to_all_single",
}


def collective_methods() -> dict[str, str]:
    """The methods of `ProcessGroup` that this torch has, with the collective that each runs."""
    return {
        method: name
        for name, methods in _COLLECTIVE_METHODS.items()
        for method in methods.split()
        if hasattr(_torch.distributed.ProcessGroup, method)
    }


def ranks_of(group: object) -> tuple[int, ...]:
    """None for a group that was made past `torch.distributed`."""
    return tuple(_torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, ()))


def job() -> object:
    """Equal for the processes that met through one store."""
    store = _torch.distributed.distributed_c10d._get_default_store()
    while isinstance(store, _torch.distributed.PrefixStore):
        store = store.underlying_store
    return getattr(store, "path", None) or getattr(store, "port", None)


def ddp_ready_slot() -> tuple[type, str]:
    """The method that a DDP calls once it knows its module and its group."""
    return torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper"


def ddp_forward_slot() -> tuple[type, str]:
    return torch.nn.parallel.DistributedDataParallel, "_post_forward"


def nothing_compiled_in(function: _Function) -> _Function:
    """Neither it nor what it calls, though dynamo be running the frames around it."""
    frames = _torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def has_communication_hook(ddp: object) -> bool:
    return bool(getattr(ddp, "_comm_hooks", None))


class Sharding(NamedTuple):
    ranks: tuple[int, ...]
    """The ranks of the device mesh, row by row."""
    mesh: tuple[int, ...]
    placements: tuple[int | str | None, ...]
    """For each axis of the mesh: the sharded dimension, the pending reduction, or None."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def store_under(prefix: str) -> Any:
    """A part of the store through which the ranks found each other."""
    c10d = _torch.distributed.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_default_store())


def gloo_group(store: Any, rank: int, size: int, timeout: object) -> Any:
    """Unlike `new_group`, it is not counted among the program's groups."""
    return _torch.distributed.ProcessGroupGloo(store, rank, size, timeout)


def ranks_addressed(group: Any) -> tuple[int, ...]:
    """The ranks of a process group, in any of the forms in which an operator is given one."""
    c10d = _torch.distributed.distributed_c10d
    if isinstance(group, str):
        group = c10d._resolve_process_group(group)
    elif isinstance(group, _torch.ScriptObject):
        group = c10d.ProcessGroup.unbox(group)
    return tuple(c10d.get_process_group_ranks(group))


def reduction_of(reduction: Any) -> str:
    if reduction is None or isinstance(reduction, str):
        return (reduction or "").lower()
    return str(_torch.distributed.ReduceOp.RedOpType(reduction.op()).name.lower())


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return (
        dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    )


def as_finished(operator: Any, written: Any) -> Any:
    """What a c10d operator returns once its work is done."""
    future: Any = torch.futures.Future()
    future.set_result(written)
    work = _torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (None, work, (written, work))[len(operator._schema.returns)]


def is_wait(operator: Any) -> bool:
    """Whether the operator is one of the functional collectives that send nothing."""
    return str(schema_of(operator).name).endswith(("::wait_tensor", "::_wrap_tensor_autograd"))


def run_kernel(operator: Any, device: torch.device, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator past the dispatch modes, which stay on for what its kernel calls."""
    key = _torch._C._dispatch_key_parse(_torch._C._dispatch_key_for_device(device.type))
    return operator.redispatch(_torch._C.DispatchKeySet(key), *args, **kwargs)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor" and hasattr(tensor, "_local_tensor")


def local_part(tensor: Any) -> Tensor:
    """What a DTensor holds on this rank, or a collective's result once it has arrived."""
    local: Any = tensor._local_tensor if is_dtensor(tensor) else tensor
    if type(local).__name__ == "AsyncCollectiveTensor":
        local = local.elem
        with torch.no_grad():
            _torch.ops._c10d_functional.wait_tensor(local)
    plain: Tensor = local
    return plain


def sharding_of(tensor: Any) -> Sharding | None:
    """None if the pieces of this DTensor are placed in an unusual way."""
    spec, placements = tensor._spec, list[int | str | None]()
    for each in spec.placements:
        match type(each).__name__.lstrip("_"):
            case "Shard":
                placements.append(each.dim)
            case "Replicate":
                placements.append(None)
            case "Partial" | "MaskPartial":
                placements.append(each.reduce_op)
            case _:
                return None
    is_usual = getattr(spec, "is_default_device_order", lambda _: True)
    if not is_usual(getattr(spec, "shard_order", None)) or spec.mesh.get_coordinate() is None:
        return None
    mesh = spec.mesh.mesh
    ranks = tuple(mesh.flatten().tolist())
    return Sharding(ranks, tuple(mesh.shape), tuple(placements), tuple(spec.shape), spec.stride)


def without_masked_rows(tensor: Any, local: Tensor) -> Tensor:
    """A sharded embedding zeroes the rows of other ranks only when its result is reduced."""
    for placement in tensor._spec.placements:
        mask = getattr(placement, "mask_buffer", None)
        if mask is not None and mask.data is not None:
            local = local.detach().clone()
            mask.apply_mask(local)
    return local
