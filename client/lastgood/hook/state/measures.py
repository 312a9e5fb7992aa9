"""One step's scalars. Host values are read at once; device values wait in its cells until the step's row is posted."""

from collections.abc import Sequence
from math import isfinite
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from lastgood.hook.device.devices import RankDevice
from lastgood.hook.device.exchanges import Exchanged
from lastgood.hook.device.values import CAPACITY
from lastgood.hook.gate_status import Gating
from lastgood.hook.state.batch_writer import Stored
from lastgood.hook.state.tasks import Task
from lastgood.records.places import Place
from lastgood.records.spool import StepBegun
from lastgood.records.steps import MAX_NAME
from lastgood.spool.reader import RANGE_PARTS
from lastgood.tensors import statistics
from lastgood.tensors.torch_private import foreach_copy, local_part

_RESERVED = frozenset({"loss", "gradient_norm", "scale", "guard", "mended", "first_bad"})


class ScriptCheck(NamedTuple):
    message: str
    place: Place | None


class Measures:
    gating = Gating()
    exchanged: Exchanged | None = None  # with other ranks
    task: Task | None = None  # if its loss is watched for spikes
    begun: StepBegun | None = None
    loss = 0.0  # once it is judged
    forward_seconds: float | None = None
    is_skipped = False  # it ran with gradients, and never reached backward
    is_confirmed = False  # the device has finished the step

    def __init__(self, number: int, batches: list[Stored], device: RankDevice, cells: Sequence[Tensor]) -> None:
        self.number, self.batches, self.device = number, batches, device
        self.started = perf_counter()
        self.on_host: dict[str, float] = {}
        self.on_device: dict[str, Tensor] = {}
        self.checks: dict[str, ScriptCheck] = {}
        self._cells = cells
        self._waiting: list[Tensor] = []  # for the last cells of `on_device`

    def has(self, name: str) -> bool:
        return name in self.on_host or name in self.on_device

    @property
    def may_be_bad(self) -> bool:
        """Whether `judge` could find a non-finite value. Not if the host has all of them, and they are finite."""
        return bool(self.on_device or self.on_host.get("first_bad")) or not isfinite(sum(self.on_host.values()))

    def _has_room(self, name: str) -> bool:
        return len({*self.on_host, *self.on_device, name, *_RESERVED}) <= CAPACITY

    def put(self, name: str, value: Tensor | float) -> None:
        """A later value replaces an earlier one, unless that one was not finite."""
        if name not in _RESERVED and not self._has_room(name):
            return
        if isinstance(value, Tensor):
            if (local := local_part(value)) is None or local.is_complex():
                return
            if self.device.holds(local):
                return self._put_on_device(name, local)
            if not local.is_cpu:
                return
            value = local.item()
        if isfinite(self.on_host.get(name, 0.0)):
            self.on_host[name] = float(value)

    def _put_on_device(self, name: str, value: Tensor) -> None:
        if value.requires_grad or value.dim():
            value = value.detach().reshape(())
        if name in self.on_device:
            self.flush()
            torch.add(value, cell := self.on_device[name], alpha=0, out=cell)  # 0 times NaN or infinity is NaN
        else:
            self.on_device[name] = self._cells[len(self.on_device)]
            self._waiting.append(value)

    def flush(self) -> None:
        """Puts the new values into their cells, in one call. The script must not get to change one before that."""
        if values := self._waiting:
            foreach_copy(self._cells[len(self.on_device) - len(values) : len(self.on_device)], values)
            self._waiting = []

    def put_range(self, name: str, tensor: Tensor) -> None:
        if (local := local_part(tensor)) is None or not statistics.has_range(local):
            return
        if self.device.holds(local):
            self.put_bounds(name, torch.aminmax(local.detach()))
        elif local.is_cpu:
            self.put_bounds(name, *statistics.host_ranges([local.detach()]))

    def put_bounds(self, name: str, bounds: Sequence[Tensor | float]) -> None:
        for part, value in zip(RANGE_PARTS, bounds, strict=False):
            self.put(f"{part}:{name[:MAX_NAME]}", value)

    def put_check(self, condition: Tensor | bool, check: ScriptCheck) -> None:
        name = f"check:{len(self.checks)}"
        if self._has_room(name):
            self.checks[name] = check
            self.put(name, condition.all() if isinstance(condition, Tensor) else float(bool(condition)))
