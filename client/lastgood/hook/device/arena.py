"""A circular buffer for batches that are already on the device, such as those of a loop with no DataLoader."""

import struct
from collections.abc import Callable
from pathlib import Path

import torch

from lastgood.hook.device.devices import RankDevice
from lastgood.hook.device.pages import Pages, aligned, view_of
from lastgood.spool.layout import ARENA, ARENA_HEADER

_STEPS_AT_LEAST = 4
_USUAL_BYTES, _MAX_BYTES = 16 << 20, 256 << 20


class Arena:
    """A ring of shared pages for the batches on the device.

    Positions only grow. The header holds how far the device has landed, then how far the host has reserved.
    """

    def __init__(self, spool: Path, device: RankDevice, reserve: Callable[[int], int]) -> None:
        """The file is made for the first batch that needs it, with as many bytes as `reserve` grants."""
        self.holds, self._device = device.holds, device
        self._path, self._reserve = spool / ARENA, reserve
        self._pages: Pages | None = None
        self._is_usable = False
        self._capacity = self._position = 0

    def copy(self, tensors: dict[str, torch.Tensor]) -> dict[str, int]:
        """Queues the copies of one batch. Returns where each will land, for those that fit."""
        if self._pages is None:
            wanted = min(_MAX_BYTES, max(_USUAL_BYTES, 64 * next(iter(tensors.values())).nbytes))
            self._capacity = aligned(self._reserve(wanted))
            self._pages = Pages(self._path, ARENA_HEADER + self._capacity)
            self._is_usable = self._pages.share_with(self._device)
        landings, room = {}, self._capacity // _STEPS_AT_LEAST if self._is_usable else -1
        for path, tensor in tensors.items():
            if (size := aligned(tensor.nbytes)) <= room:
                if (rest := self._capacity - self._position % self._capacity) < size:
                    self._position += rest
                landings[path], self._position, room = self._position, self._position + size, room - size
        if sources := [tensors[path] for path in landings]:
            struct.pack_into("<d", self._pages.memory, 8, self._position)
            offsets = (ARENA_HEADER + start % self._capacity for start in landings.values())
            self._device.copy(view_of(self._pages.bytes, offsets, sources), sources)
            self._device.commit(self._pages.words(1), 0, self._position)
        return landings

    def restore(self) -> None:
        if self._pages:
            self._pages = self._pages.restored()
            self._is_usable = self._pages.share_with(self._device)
