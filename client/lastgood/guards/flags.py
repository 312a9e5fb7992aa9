"""The flag that a guard raises in place of an assert. It keeps the first cause, and stays where it was computed."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lastgood.guards.causes import Code, gravest
from lastgood.tensors.cuda_state import is_in_graph_pool


class _DeviceFlag(NamedTuple):
    """A device's flag and switch. They change in place, so that a CUDA graph goes by them too."""

    flag: Tensor
    is_armed: Tensor


class Flags:
    def __init__(self, lags: Callable[[Tensor], bool]) -> None:
        """`lags(tensor)` is true if reading the tensor would wait for a device."""
        self.lags = lags
        self.is_armed = self._are_cells_armed = True
        self._on_host = 0.0
        self._cells: dict[torch.device, _DeviceFlag] = {}

    def arm(self, is_armed: bool) -> None:
        """Switches the guards on or off. Those inside a CUDA graph learn of it at the first call after its capture."""
        self.is_armed = is_armed
        if is_armed != self._are_cells_armed and not is_in_graph_pool():
            self._are_cells_armed = is_armed
            for device, cells in self._cells.items():
                cells.is_armed.fill_(is_armed)
                if device.type == "cuda":  # the graph may run on any stream
                    torch.cuda.synchronize(device)

    def prepare(self, tensors: Callable[[], list[Tensor]]) -> None:
        """Makes the cells of the first tensor's device. Guards that are captured on one without cells do nothing."""
        for tensor in () if self._cells else filter(self.lags, tensors()[:1]):
            self._cells_on(tensor.device)

    def _cells_on(self, device: torch.device) -> _DeviceFlag | None:
        if device not in self._cells and not is_in_graph_pool():
            with torch.inference_mode(False):
                flag = torch.zeros((), dtype=torch.float32, device=device)
                self._cells[device] = _DeviceFlag(flag, torch.full((), self._are_cells_armed, device=device))
        return self._cells.get(device)

    @property
    def is_raised_on_host(self) -> bool:
        return bool(self._on_host)

    def raise_on_host(self, code: int) -> None:
        self._on_host = self._on_host or code

    def raise_if(self, is_bad: Tensor, code: int) -> bool:
        """Raises the flag if `is_bad`. Returns False if it cannot, and then the operand must stay as it is."""
        if not self.lags(is_bad):
            self.raise_on_host(code * bool(is_bad))
        elif cells := self._cells_on(is_bad.device):
            cells.flag.addcmul_(cells.flag == 0, is_bad, value=code)
        else:
            return False
        return True

    def raise_if_armed(self, is_bad: Tensor, code: int) -> Tensor:
        """Raises the flag in code that runs again without Python. Returns whether it was raised."""
        cells = self._cells_on(is_bad.device) if self.lags(is_bad) else None
        is_raised = is_bad & (cells.is_armed if cells else self.is_armed and not self.lags(is_bad))
        self.raise_if(is_raised, code)
        return is_raised

    def take(self) -> Code:
        """What was raised since the last time."""
        code: Code = self._on_host
        self._on_host = 0.0
        for cells in self._cells.values():
            code = gravest(code, cells.flag.clone())
            cells.flag.zero_()
        return code
