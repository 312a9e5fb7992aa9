"""One step's scalars. Host values are read at once; device values wait in its cells until the step's row is posted."""

from collections.abc import Sequence
from math import isfinite
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lastgood.hook.device.devices import Device
from lastgood.hook.device.values import CAPACITY
from lastgood.hook.health.exchanges import Exchanged
from lastgood.hook.state.window import Entry
from lastgood.records.captures import ErrorReport
from lastgood.records.places import Place
from lastgood.records.steps import MAX_NAME
from lastgood.spool.reader import RANGE_PARTS
from lastgood.tensors import statistics
from lastgood.tensors.torch_private import foreach_copy, local_part

_RESERVED = ("loss", "gradient_norm", "scale", "guard", "mended", "first_bad")


class Check(NamedTuple):
    message: str
    place: Place | None


class Measures:
    def __init__(self, entry: Entry, device: Device, cells: Sequence[Tensor]) -> None:
        self.entry = entry
        self.started = perf_counter()
        self.forward_seconds: float | None = None
        self.on_host: dict[str, float] = {}
        self.on_device: dict[str, Tensor] = {}
        self.checks: dict[str, Check] = {}
        self.update = 0  # the same for the steps behind one optimizer step
        self.feeds_update = True
        self.has_passed_gate = False  # its update was let through
        self.is_left_to_script = False  # it skipped the step or ended in it, so the gate has had no say
        self.error: ErrorReport | None = None  # that the script was spared
        self.exchanged: Exchanged | None = None  # with other ranks
        self.earlier_updates, self.ends_update = 0, False
        self.device = device
        self._cells = cells
        self._waiting: list[Tensor] = []  # for the last cells of `on_device`

    def has(self, name: str) -> bool:
        return name in self.on_host or name in self.on_device

    def _has_room(self, name: str) -> bool:
        return name in _RESERVED or len({*self.on_host, *self.on_device, name, *_RESERVED}) <= CAPACITY

    def put(self, name: str, value: Tensor | float) -> None:
        """A later value replaces an earlier one, unless that one was not finite."""
        if not self._has_room(name):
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
        local = local.detach()
        if self.device.holds(local) or local.is_cpu:
            reduce: Any = torch.aminmax if self.device.holds(local) else statistics.host_range
            self.put_bounds(name, reduce(local))

    def put_bounds(self, name: str, bounds: Sequence[Tensor | float]) -> None:
        for part, value in zip(RANGE_PARTS, bounds, strict=False):
            self.put(f"{part}:{name[:MAX_NAME]}", value)

    def put_check(self, condition: Tensor | bool, check: Check) -> None:
        name = f"check:{len(self.checks)}"
        if self._has_room(name):
            self.checks[name] = check
            self.put(name, condition.all() if isinstance(condition, Tensor) else float(bool(condition)))
