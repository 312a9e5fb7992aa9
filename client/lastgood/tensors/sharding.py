"""The private parts of FSDP that say where a rank keeps its shards. tests/alone/test_gathers.py checks them."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lastgood.tensors.torch_private import local_part


class Shard(NamedTuple):
    """What this rank gives to an all-gather: of one parameter under FSDP2, and of one flat parameter under FSDP1."""

    name: str  # the same on every rank, and in a replay
    owner: Any  # torch's FSDPParam or FlatParamHandle
    unit: Any  # what is gathered at once
    ranks: list[int]  # that hold the parts, in their order

    @property
    def values(self) -> torch.Tensor | None:
        """The shard, flat and padded to one size on all ranks. None for a type that gathers itself, such as float8."""
        if hasattr(self.owner, "flat_param"):
            return local_part(getattr(self.owner.flat_param, "_local_shard", self.owner.flat_param).data)
        values = self.owner._sharded_param_data
        return None if hasattr(values, "fsdp_pre_all_gather") else local_part(values)

    @property
    def is_tensor_parallel(self) -> bool:
        return getattr(self.owner, "is_dtensor", False)

    @property
    def parameters(self) -> list[torch.Tensor]:
        """The parameters through which the model and the optimizer may see the shard."""
        if hasattr(self.owner, "flat_param"):
            return [self.owner.flat_param, *(self.owner.flat_param._params or ())]
        gathered = getattr(self.owner, "_unsharded_param", None)
        return [self.owner.sharded_param, *([] if gathered is None else [gathered])]

    def drop_gathered(self) -> None:
        """Drops gathered weights between two steps. A root stays gathered after an evaluation, and would go stale."""
        if not hasattr(self.owner, "flat_param"):
            if not self.unit.is_sharded:
                self.unit.reshard()
        elif hasattr(self.owner.flat_param, "_full_param_padded") and not self.owner.needs_unshard():
            self.owner.reshard(True)
            self.owner.post_reshard()
            self.owner._prefetched = False


def _ranks(group: Any) -> list[int]:
    return dist.get_process_group_ranks(group) if group else [dist.get_rank()]


def _shards_in(module: Any, path: str) -> Iterator[Shard]:
    fsdp = sys.modules["torch.distributed.fsdp"]
    if isinstance(module, fsdp.FullyShardedDataParallel):
        if handle := module._handle:
            yield Shard(f"{path}:flat", handle, module, _ranks(handle.uses_sharded_strategy and handle.process_group))
    elif hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()
        for unit in state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]:
            if unit:
                ranks = _ranks(getattr(unit.mesh_info, "shard_process_group", None))
                paths = {id(child): name for each in state._modules for name, child in each.named_modules()}
                for at, each in enumerate(unit.fsdp_params):
                    inner = paths.get(id(each._module_info.module), "")
                    name = f"{path}:{at}:{inner}.{each._module_info.param_name}"
                    yield Shard(name.replace("._orig_mod", ""), each, unit, ranks)


def has_fsdp2(roots: Iterable[torch.nn.Module]) -> bool:
    return any(hasattr(type(module), "_get_fsdp_state") for root in roots for module in root.modules())


def shards_of(roots: Mapping[str, torch.nn.Module]) -> list[Shard]:
    if "torch.distributed.fsdp" not in sys.modules or not dist.is_initialized():
        return []
    found: dict[int, Shard] = {}
    for root_name, root in roots.items():
        for path, module in root.named_modules(prefix=root_name):
            for shard in _shards_in(module, path.replace("._orig_mod", "")):
                found.setdefault(id(shard.owner), shard)
    return list(found.values())
