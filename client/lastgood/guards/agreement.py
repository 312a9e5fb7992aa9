"""Which ranks must hold an update together: those that share the optimizer's parameters. No others are ever asked."""

import math
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lastgood.tensors import torch_private
from lastgood.tensors.cuda_state import waiting_allowed


class Peers(NamedTuple):
    groups: tuple[Any, ...] = ()  # a reduction over each in turn reaches them all
    device: torch.device | None = None  # where their collectives run
    replicated: "weakref.ref[DistributedDataParallel] | None" = None

    @property
    def size(self) -> int:
        return math.prod(group.size() for group in self.groups)

    @property
    def can_be_asked(self) -> bool:
        wrapper = self.replicated() if self.replicated else None
        return wrapper is None or not torch_private.has_uneven_inputs(wrapper)

    def maximum(self, values: torch.Tensor) -> None:
        for group in self.groups:
            dist.all_reduce(values, dist.ReduceOp.MAX, group)

    def highest(self, values: Sequence[float]) -> Sequence[float]:
        """The maximum of each of these numbers over the ranks. It waits for the device, so it is for rare events."""
        if not self.groups:
            return values
        with waiting_allowed():
            self.maximum(cells := torch.tensor(values, dtype=torch.float64, device=self.device))
            return cells.tolist()


def place_in_job() -> tuple[int, int]:
    """The rank and the world's size, once there is a process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def _of_wrapper(module: torch.nn.Module) -> Peers | None:
    if isinstance(module, DistributedDataParallel):
        return Peers((module.process_group,), next(module.parameters()).device, weakref.ref(module))
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and isinstance(module, fsdp.FullyShardedDataParallel):
        return Peers(torch_private.sharding_groups(module), module.compute_device)
    return None


def peers_of(parameters: list[torch.Tensor], roots: Iterable[torch.nn.Module]) -> Peers:
    if place_in_job()[1] == 1:
        return Peers()
    meshes = {id(mesh): mesh for each in parameters if (mesh := getattr(each, "device_mesh", None))}
    found = [Peers(tuple(mesh.get_all_groups()), torch.device(mesh.device_type)) for mesh in meshes.values()]
    ours = set(map(id, parameters))
    for module in (module for root in roots for module in root.modules()):
        if (peers := _of_wrapper(module)) and any(id(each) in ours for each in module.parameters()):
            found.append(peers)
    return max(found, key=lambda peers: peers.size, default=Peers())
