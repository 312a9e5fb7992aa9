"""A mapped spool file that a device can copy into."""

from collections.abc import Iterable
from pathlib import Path

import torch

from lastgood.hook.device.devices import RankDevice
from lastgood.spool.ring import create_mapped

# Never unmapped: a copy may be in flight, and freeing pinned memory after a fault aborts the process.
_keep_forever: list[object] = []


class Pages:
    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self.memory = create_mapped(path, size)
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(self.memory, dtype=torch.uint8)
        self._device: RankDevice | None = None

    def share_with(self, device: RankDevice) -> bool:
        if device.share(self.bytes):
            self._device = device
            _keep_forever.append(self)
        return self._device is device

    def words(self, count: int) -> torch.Tensor:
        with torch.inference_mode(False):
            return self.bytes[: count * 8].view(torch.float64)

    def restored(self) -> "Pages":
        """A copy in a new file, after this one was deleted. Only once every copy into the pages has landed."""
        self.remove()
        pages = Pages(self.path, len(self.memory))
        pages.memory[:] = self.memory
        return pages

    def remove(self) -> None:
        """Removes the file. Call it only once every copy into the pages has landed."""
        if self._device:
            self._device.unshare(self.bytes)
            _keep_forever.remove(self)
        self.path.unlink(missing_ok=True)


def keep_forever(thing: object) -> None:
    _keep_forever.append(thing)


def release_all() -> None:
    """Frees all shared pages. Call it only once every copy has landed, on a device that has not failed."""
    for kept in list(_keep_forever):
        if isinstance(kept, Pages) and kept._device:
            kept._device.unshare(kept.bytes)
    _keep_forever.clear()


def view_of(pages: torch.Tensor, offsets: Iterable[int], like: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Views these bytes, at each offset, as a tensor of the shape and type of one in `like`."""
    with torch.inference_mode(False):
        pairs = zip(offsets, like, strict=True)
        return [pages[at : at + tensor.nbytes].view(tensor.dtype).view(tensor.shape) for at, tensor in pairs]


def aligned(size: int) -> int:
    return -(-size // 64) * 64
