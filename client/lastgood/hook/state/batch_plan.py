"""How batches of one form are written. A plan is made when the form changes, and each batch only runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch

from lastgood.hook.device.pages import aligned
from lastgood.records.spool import SpooledTensor
from lastgood.records.steps import MAX_FIELDS, MAX_NAME, FieldStatistics
from lastgood.spool import batch_files
from lastgood.spool.packing import pack
from lastgood.tensors import statistics
from lastgood.tensors.contents import dtype_name

_SMALL = 1 << 10  # elements. Joining such tensors costs less than a call for each


@dataclass(frozen=True)
class Destination:
    spool: str
    prefix: str  # names this pass's files, so that those fetched ahead and never used can be found
    max_bytes: int
    contents: bool
    source: str


def form_of(leaves: Mapping[str, Any], tensors: list[Any]) -> tuple[Any, ...]:
    """The facts that a plan depends on. `tensors` are the leaves as tensors, with None for an unreadable one."""
    kinds = list(map(type, leaves.values()))
    gradients = list(map(getattr, leaves.values(), repeat("requires_grad"), repeat(False)))
    parts = [list(map(getattr, tensors, repeat(name), repeat(None))) for name in ("dtype", "shape", "device")]
    return list(leaves), kinds, gradients, parts


def _too_large(tensors: list[Any], max_bytes: int) -> set[int]:
    """The positions of those to leave out. Labels are small and explain most faults, so the largest go first."""
    sizes = {at: tensor.nbytes for at, tensor in enumerate(tensors) if tensor is not None}
    total, dropped = sum(sizes.values()), set()
    while total > max_bytes:
        dropped.add(largest := max(sizes, key=sizes.__getitem__))
        total -= sizes.pop(largest)
    return dropped


class BatchPlan:
    """Where each tensor of a batch goes, and what is measured of it. It holds positions, and no tensors."""

    def __init__(
        self, leaves: Mapping[str, Any], tensors: list[Any], where: Destination, lags: Callable[[torch.Tensor], bool]
    ) -> None:
        """`lags(tensor)` is true for one on the rank's device, which can only be copied without waiting."""
        self.form = form_of(leaves, tensors)
        self.copied: dict[int, int] = {}  # each one's offset in the file
        self.queued: dict[str, int] = {}  # for a copy from the device
        self.measured: dict[str, int] = {}  # on the host
        self.joined: dict[torch.dtype, dict[str, int]] = {}  # small, and measured one by one only if one is not finite
        self.measured_on_device: dict[str, int] = {}
        self.fields: dict[str, dict[str, Any]] = {}  # their statistics, so far without ranges
        self.size = aligned(batch_files.HEADER_AT.size)
        self.problem: str | None = None
        too_large, entries = _too_large(tensors, where.max_bytes), []
        for at, ((path, leaf), tensor) in enumerate(zip(leaves.items(), tensors, strict=True)):
            entries.append(entry := SpooledTensor(name=path))
            if tensor is None:
                entry.left_out = "it is sparse, nested, quantized or of a special type"
                continue
            entry.dtype, entry.shape, entry.size = dtype_name(tensor.dtype), list(tensor.shape), tensor.nbytes
            entry.numpy = not isinstance(leaf, torch.Tensor)
            entry.requires_grad = not entry.numpy and leaf.requires_grad
            entry.device = None if tensor.is_cpu else tensor.device.type
            self._plan_statistics(at, entry, tensor, is_lagging := lags(tensor))
            if not where.contents:
                entry.left_out = "batch contents are switched off"
            elif at in too_large:
                entry.left_out = self.problem = "it is over the spool's budget"
            elif is_lagging:
                self.queued[path] = at
            elif tensor.is_cpu:
                self.copied[at] = entry.offset = self.size
                self.size += aligned(entry.size)
        self.entries = pack(list(map(vars, entries)))

    def _plan_statistics(self, at: int, entry: SpooledTensor, tensor: torch.Tensor, is_lagging: bool) -> None:
        if len(self.fields) < MAX_FIELDS:
            shown = FieldStatistics(name=entry.name[:MAX_NAME], dtype=entry.dtype or "", shape=entry.shape or [])
            self.fields[entry.name] = vars(shown)
        if statistics.has_range(tensor) and is_lagging and entry.name in self.fields:
            self.measured_on_device[entry.name] = at
        elif statistics.has_range(tensor) and tensor.is_cpu and not is_lagging:
            is_joined = entry.name not in self.fields and tensor.numel() <= _SMALL
            (self.joined.setdefault(tensor.dtype, {}) if is_joined else self.measured)[entry.name] = at
