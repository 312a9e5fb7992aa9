"""Carries each step's scalars from the device to the spool, and says when the device has finished a step."""

from pathlib import Path

import torch

from lastgood.hook.device.devices import CpuDevice, RankDevice
from lastgood.hook.device.pages import Pages, keep_forever
from lastgood.spool.layout import ROW_WIDTH, STEP_SLOTS, VALUES
from lastgood.spool.reader import read_row

CAPACITY = ROW_WIDTH - 1
_ROW_BYTES = ROW_WIDTH * 8


class Values:
    def __init__(self, spool: Path) -> None:
        self._pages = Pages(spool / VALUES, STEP_SLOTS * _ROW_BYTES)
        self.cells: tuple[torch.Tensor, ...] = ()  # on the device, for the current step's scalars
        self._words = self._pages.words(STEP_SLOTS * ROW_WIDTH)
        self._landing: memoryview = memoryview(self._pages.memory)
        self._device: RankDevice = CpuDevice()
        self._staged = False

    def use(self, device: RankDevice) -> None:
        self._device = device
        with torch.inference_mode(False):
            self._row = device.scratch(CAPACITY)
            self.cells = self._row.unbind()
        if not self._pages.share_with(device):
            # A spool on disk cannot be registered: rows land in pinned memory, and `read` passes them on.
            with torch.inference_mode(False):
                staging = device.staging(len(self._pages.memory))
                staging.copy_(self._pages.bytes)
                self._words, self._landing = staging.view(torch.float64), staging.numpy().data
            self._staged = True
            keep_forever(staging)

    def restore(self) -> None:
        """Makes the file again, once every posted row has landed. The cells stay: the open step writes to them."""
        self._pages = self._pages.restored()
        if self._staged:
            return
        if self._pages.share_with(self._device) or not self.cells:
            self._words, self._landing = self._pages.words(STEP_SLOTS * ROW_WIDTH), memoryview(self._pages.memory)
        else:
            raise OSError("the device cannot copy into the new spool")

    def post(self, number: int, has_cells: bool) -> None:
        start = number % STEP_SLOTS * ROW_WIDTH
        if has_cells:
            self._device.copy([self._words[start + 1 : start + ROW_WIDTH]], [self._row])
        self._device.commit(self._words, start, number)

    def read_cells(self) -> list[float]:
        """Waits for the device, after which every posted row has landed."""
        return self._device.read(self._row) if self.cells else []

    def read(self, number: int) -> tuple[float, ...] | None:
        """Reads host memory only. None while the device has not finished the step."""
        row = read_row(self._landing, number)
        if row is not None and self._staged:
            start = number % STEP_SLOTS * _ROW_BYTES
            for first, last in ((start + 8, start + _ROW_BYTES), (start, start + 8)):
                self._pages.memory[first:last] = self._landing[first:last]
        return row
