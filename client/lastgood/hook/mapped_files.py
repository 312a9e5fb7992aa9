"""A rank's pool of mapped batch files. Reusing one costs a rename, where a new file costs its pages each time."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lastgood.hook import memory
from lastgood.spool import batch_files
from lastgood.spool.layout import BATCHES

_MAX_FILES = 24
_MAX_BYTES = 16 << 20
_SMALLEST = 32 << 10


class _File(NamedTuple):
    storage: Any  # torch maps a file without keeping a descriptor open, which loader workers may be short of
    pages: memoryview


class MappedFiles:
    def __init__(self, spool: str) -> None:
        self._folder = f"{spool}/{BATCHES}/"
        self._in_use: dict[str, _File] = {}
        self._free: dict[str, _File] = {}  # each still holds its last batch, whole, under that batch's name

    def __contains__(self, name: str) -> bool:
        return name in self._free

    def _take(self, name: str, size: int) -> _File | None:
        path = self._folder + name
        for old_name, file in self._free.items():
            if size <= len(file.pages) <= max(4 * size, _SMALLEST):
                del self._free[old_name]
                os.rename(self._folder + old_name, path)
                return file
        if self._free:
            os.unlink(self._folder + self._free.popitem()[0])
        if len(self._in_use) >= _MAX_FILES:
            return None
        capacity = max(_SMALLEST, size + size // 8)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, capacity)
            storage = torch.UntypedStorage.from_file(path, True, capacity)
        except (OSError, RuntimeError):
            os.unlink(path)
            return None
        finally:
            os.close(descriptor)
        return _File(storage, memory.view(storage.data_ptr(), capacity, writable=True))

    def write(self, spool: str, name: str, header: Any, blobs: Sequence[Any], blob_bytes: int) -> int:
        """As `batch_files.write`, which takes what the pool does not."""
        head = batch_files.encode_header(header)
        file = self._take(name, len(head) + blob_bytes) if blob_bytes <= _MAX_BYTES else None
        if file is None:
            return batch_files.write(spool, name, header, blobs, blob_bytes)
        position, pages = 0, file.pages
        for blob in (head, *blobs):
            pages[position : (position := position + len(blob))] = blob
        self._in_use[name] = file
        return position

    def release(self, name: str, *, reuse: bool) -> bool:
        """False if the file is not, or no longer, the pool's."""
        file = self._in_use.pop(name, None)
        if file is not None and reuse:
            self._free[name] = file
        return file is not None and reuse
