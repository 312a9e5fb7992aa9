"""Fills in the peers' shards as FSDP gathers them. They come from the host, so the device holds no more than it did.

It uses FSDP's private parts. tests/alone/test_gathers.py fails when torch changes one.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lastgood.intercept.patch import Patch
from lastgood.system.memory import memory_limit
from lastgood.tensors import torch_private
from lastgood.tensors.sharding import Shard

Parts = Callable[[int], Tensor]  # the flat shard at each place in the group, on the host
_FSDP2 = ("torch.distributed.fsdp._fully_shard", "torch.distributed._composable.fsdp")  # and before torch 2.6
_FSDP1 = "torch.distributed.fsdp._flat_param:FlatParamHandle"


@contextlib.contextmanager
def _between_streams(device: torch.device) -> Iterator[None]:
    """Waits before and after. FSDP gathers on a stream of its own, and may read the result on yet another."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    yield
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Gathers:
    """Answers FSDP's gathers from recorded shards, or else from the script's weights before they were sharded."""

    def __init__(self) -> None:
        self.recorded: dict[int, Parts] = {}  # by the id of a shard's owner
        self.has_repeated = False  # this rank's shard stood in for its peers', since the player last reset this
        self._unsharded: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()  # a row for each rank
        self._checked: weakref.WeakSet[Any] = weakref.WeakSet()
        self._room = memory_limit() // 4

    def install(self) -> None:
        wraps = {f"{_FSDP1}.shard": self._keeping_flat, f"{_FSDP1}._all_gather_flat_param": self._gathering_flat}
        for package in _FSDP2:
            wraps[f"{package}._fsdp_param:FSDPParam._init_sharded_param"] = self._keeping_parameter
            wraps[f"{package}._fsdp_param_group:foreach_all_gather"] = self._gathering_parameters
        for target, wrap in wraps.items():
            Patch(target, wrap, "fills in the peers' shards", is_optional=True).apply()

    def check_startup(self, shards: list[Shard], rank: int) -> None:
        """Checks the shards before any update. A script that sets them after sharding has changed the peers' too."""
        for shard in shards:
            if shard.owner not in self._checked and (rows := self._unsharded.get(shard.owner)) is not None:
                own, kept = shard.values, rows[shard.ranks.index(rank)]
                if own is None or own.dtype != kept.dtype or not torch.equal(own.cpu(), kept):
                    del self._unsharded[shard.owner]
            self._checked.add(shard.owner)

    def _keep(self, owner: Any, whole: Tensor | None, dim: int, size: int) -> None:
        if whole is None or whole.is_meta or not whole.numel() or size == 1 or whole.nbytes > self._room:
            return
        self._room -= whole.nbytes
        chunks = whole.detach().chunk(size, dim)
        rows = self._unsharded[owner] = torch.zeros(size, chunks[0].numel(), dtype=whole.dtype, device="cpu")
        for row, chunk in zip(rows, chunks, strict=False):
            row[: chunk.numel()].view(chunk.shape).copy_(chunk)

    def _keeping_flat(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def shard(handle: Any) -> Any:
            if handle.uses_sharded_strategy:
                self._keep(handle, handle.flat_param.data, 0, handle.world_size)
            return original(handle)

        return shard

    def _keeping_parameter(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def shard(owner: Any, param: Tensor, *args: Any, **kwargs: Any) -> None:
            original(owner, param, *args, **kwargs)
            dim, size = owner.fsdp_placement.dim, getattr(owner.mesh_info, "shard_mesh_size", 1)
            self._keep(owner, torch_private.local_part(param), dim, size)

        return shard

    def _gathering_flat(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def gather(handle: Any, *args: Any, **kwargs: Any) -> Tensor:
            whole = original(handle, *args, **kwargs)
            self._fill(handle, whole.data.view(handle.world_size, -1), handle.rank)
            return whole

        return gather

    def _gathering_parameters(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def gather(owners: list[Any], group: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(owners, group, *args, **kwargs)
            columns = iter(result.all_gather_output.data.view(group.size(), -1).split(result[-1], dim=1))
            for owner, dtypes in zip(owners, result.param_all_gather_input_dtypes, strict=True):
                rows, *more = [next(columns) for _ in dtypes]
                if more or hasattr(owner._sharded_param_data, "fsdp_pre_all_gather"):
                    self.has_repeated = True
                else:
                    self._fill(owner, rows, group.rank(), dtypes[0])
            return result

        return gather

    def _fill(self, owner: Any, rows: Tensor, own: int, dtype: torch.dtype | None = None) -> None:
        """Fills in the peers' rows, which may be the bytes of `dtype`. After resharding a row holds several shards."""
        kept = self._unsharded.get(owner)
        parts = self.recorded.get(id(owner)) or (None if kept is None else kept.__getitem__)
        if parts is None:
            self.has_repeated = True
            return
        with torch_private.DisableTorchDispatch(), _between_streams(rows.device):
            for place in (place for place in range(len(rows)) if place != own):
                first = parts(place).to(dtype or rows.dtype).view(rows.dtype)
                if (count := rows.shape[1] // max(1, len(first))) <= 1:
                    rows[place].copy_(first)
                else:
                    self.has_repeated |= owner.fsdp_placement.dim != 0  # such shards do not follow each other
                    joined = torch.cat([parts(place * count + at) for at in range(count)])
                    rows[place].copy_(joined.to(dtype or rows.dtype).view(rows.dtype))


gathers = Gathers()
