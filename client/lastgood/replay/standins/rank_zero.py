"""Stands in for the weights that rank 0 sends as a job starts, and for the checkpoints that it coordinates."""

import functools
import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lastgood.intercept.patch import Patch
from lastgood.replay.standins.rebinding import rebind
from lastgood.replay.standins.traffic import traffic
from lastgood.tensors import torch_private

_BLANKS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, torch.zeros_like)
_SPREAD = 0.02  # as transformers are initialised


class _ZeroedMemory(TorchFunctionMode):
    """Zeroes and remembers new memory until the first step. A script may be waiting for rank 0 to fill it."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _BLANKS and not torch.compiler.is_compiling() and (local := _readable(result)) is not None:
            local.data.zero_()
            self.storages.add(local.untyped_storage())
        return result


_blanks = _ZeroedMemory()


def _readable(tensor: Tensor) -> Tensor | None:
    return None if torch_private.is_symbolic() else torch_private.local_part(tensor)


def watch_start_up() -> None:
    _blanks.__enter__()


def end_start_up() -> None:
    torch_private.remove_function_mode(_blanks)
    _blanks.storages.clear()


def receive(tensor: Tensor) -> None:
    """A weight matrix that nobody has written gets small random values. Anything else is as good as rank 0's."""
    local = _readable(tensor) if tensor.dim() > 1 and tensor.is_floating_point() else None
    if local is None or local.untyped_storage() not in _blanks.storages or torch_private.version(local) or local.any():
        return
    traffic.lacks_startup_weights = True
    generator = torch.Generator().manual_seed(local.numel())  # the script's own draws must stay the job's
    local.data.copy_(torch.randn(local.shape, generator=generator, device="cpu") * _SPREAD)


def _broadcasting_many(original: Callable[..., None]) -> Callable[..., None]:
    def broadcast(process_group: Any, tensors: list[Tensor], buffer_size: int, src: int = 0) -> None:
        for tensor in tensors if src != process_group.rank() else ():
            receive(tensor)

    return broadcast


def _scattering(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a scatter so that the rank keeps its own part. Every rank has cut up a tensor of its own."""

    @functools.wraps(original)
    def scatter(output: Tensor, scatter_list: list[Tensor], mesh: Any, mesh_dim: int = 0, *_: Any, **__: Any) -> None:
        if not output.is_meta:
            output.data.copy_(scatter_list[mesh.get_local_rank(mesh_dim)].detach())

    return scatter


def _broadcasting_state(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def broadcast(full_state_dict: Any, local_state_dict: Any, device: Any, *args: Any, **kwargs: Any) -> None:
        if dist.get_rank() == 0:
            return original(full_state_dict, local_state_dict, device, *args, **kwargs)
        traffic.lacks_startup_weights = True
        for name, value in list(local_state_dict.items()):
            if isinstance(value, Tensor):
                local_state_dict[name] = torch.empty_like(value, device=device) if value.is_meta else value
                if (local := torch_private.local_part(local_state_dict[name])) is not None:
                    if value.is_meta:
                        local.data.zero_()
                        _blanks.storages.add(local.untyped_storage())
                    receive(local)

    return broadcast


def _loading(original: Callable[..., Any]) -> Callable[..., Any]:
    """The rank plans for itself, and reads its own shards."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def load(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.arguments["no_dist"] = traffic.has_loaded_checkpoint = True
        return original(*call.args, **call.kwargs)

    return load


def _saving(original: Callable[..., Any]) -> Callable[..., Any]:
    """One rank's shards make no checkpoint, and a replay's files are thrown away."""

    @functools.wraps(original)
    def save(state_dict: Any, storage_writer: Any, *args: Any, **kwargs: Any) -> Any:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return original(state_dict, storage_writer, *args, **kwargs)
        from torch.distributed.checkpoint import Metadata

        if isinstance(folder := getattr(storage_writer, "path", None), os.PathLike):
            os.makedirs(folder, exist_ok=True)
        return Metadata({})

    return save


def _broadcasting_optimizer_state(original: Callable[..., Any]) -> Callable[..., Any]:
    """A peer of ZeroRedundancyOptimizer has no state to add."""

    @functools.wraps(original)
    def broadcast(obj: Any, src_rank: int, *args: Any, **kwargs: Any) -> Any:
        return obj if src_rank == dist.get_rank() else {"state": {}, "param_groups": []}

    return broadcast


def _consolidating(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def consolidate(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        for gathered, groups in zip(optimizer._all_state_dicts, optimizer._partition_parameters(), strict=False):
            empty = [{"params": list(range(len(group["params"])))} for group in groups]
            gathered["param_groups"] = gathered["param_groups"] or empty

    return consolidate


def _agreeing(original: Callable[..., Any]) -> Callable[..., Any]:
    """Gives ZeRO-3 its own order of modules for rank 0's. It raises if that does not arrive."""
    return lambda lst: list(lst)


def _everywhere(wrap: Callable[[Any], Any], original: Any) -> Any:
    rebind(original, replacement := wrap(original), "torch.distributed")
    return replacement


def answer_for_rank_zero() -> None:
    zero = "torch.distributed.optim.zero_redundancy_optimizer"
    for target, wrap in {
        "torch.distributed:_broadcast_coalesced": _broadcasting_many,
        "torch.distributed.tensor._collective_utils:mesh_scatter": _scattering,
        "torch.distributed._state_dict_utils:_broadcast_state_dict": _broadcasting_state,
        "torch.distributed.checkpoint.state_dict_loader:_load_state_dict": _loading,
        "torch.distributed.checkpoint.state_dict_saver:_save_state_dict": _saving,
        f"{zero}:_broadcast_object": _broadcasting_optimizer_state,
        f"{zero}:ZeroRedundancyOptimizer.consolidate_state_dict": _consolidating,
        "deepspeed.runtime.zero.utils:assert_lst_len_same_as_other_ranks": _agreeing,
        "deepspeed.runtime.zero.utils:get_lst_from_rank0": _agreeing,
    }.items():
        Patch(target, functools.partial(_everywhere, wrap), "stands in for another rank", is_optional=True).apply()
