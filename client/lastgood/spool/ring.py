"""A fixed ring of numbered records in a mapped file, for one writer and any readers."""

import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Generic

from lastgood.records.codec import Record
from lastgood.spool import packing
from lastgood.spool.layout import RINGS

_WORD = struct.Struct("<Q")
_HEAD = struct.Struct("<QI")  # the commit word, which is the record's number, and its length
_POPULATE = getattr(mmap, "MAP_POPULATE", 0)  # or each of the first thousand steps pays for page faults


def create_mapped(path: Path, size: int, *, resident: bool = False) -> mmap.mmap:
    """Creates a mapped file. It reserves the pages first: on a full tmpfs a write would else be a SIGBUS."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.posix_fallocate(descriptor, 0, size)
        return mmap.mmap(descriptor, size, mmap.MAP_SHARED | (_POPULATE if resident else 0))
    except OSError:
        path.unlink()
        raise
    finally:
        os.close(descriptor)


def open_mapped(path: Path, size: int) -> mmap.mmap | bytes:
    """A missing or cut file reads as one that holds nothing."""
    try:
        with open(path, "rb") as file:
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return bytes(size)


class RingWriter:
    def __init__(self, folder: Path, name: str) -> None:
        self._slots, self._slot_size = RINGS[name]
        self.capacity = self._slot_size - _HEAD.size
        self._path = folder / name
        self._pages = create_mapped(self._path, self._slots * self._slot_size, resident=True)
        self.last = 0
        self._newest: tuple[object, int | None] = None, None

    def restore(self) -> None:
        """Moves the ring to a new file, after the old one was deleted."""
        old, self._pages = self._pages, create_mapped(self._path, len(self._pages), resident=True)
        self._pages[:] = old

    def put(self, number: int, data: bytes) -> bool:
        """Writes record `number`, counted from 1. Returns False, and writes nothing, if it is too long."""
        pages, start, size = self._pages, number % self._slots * self._slot_size, len(data)
        if size > self.capacity:
            return False
        _HEAD.pack_into(pages, start, 0, size)
        pages[start + _HEAD.size : start + _HEAD.size + size] = data
        _WORD.pack_into(pages, start, number)
        self.last = number
        return True

    def append(self, data: bytes) -> int | None:
        return self.last if self.put(self.last + 1, data) else None

    def number_of(self, value: object) -> int | None:
        """Appends it, unless it equals the newest record."""
        if value != self._newest[0]:
            self._newest = value, self.append(packing.pack(value))
        return self._newest[1]


class RingReader(Generic[Record]):
    def __init__(self, folder: Path, name: str, kind: type[Record]) -> None:
        self._slots, self._slot_size = RINGS[name]
        self._kind = kind
        self._pages = open_mapped(folder / name, self._slots * self._slot_size)

    def close(self) -> None:
        self._pages = bytes(len(self._pages))

    def _number_in(self, slot: int) -> int:
        return _WORD.unpack_from(self._pages, slot % self._slots * self._slot_size)[0]

    def get(self, number: int | None) -> bytes | None:
        """The record, or None if it is unwritten, half written or overwritten."""
        if not number:
            return None
        start = number % self._slots * self._slot_size
        found, length = _HEAD.unpack_from(self._pages, start)
        if found != number or length > self._slot_size - _HEAD.size:
            return None
        data = self._pages[start + _HEAD.size : start + _HEAD.size + length]
        return data if self._number_in(number) == number else None

    def record(self, number: int | None) -> Record | None:
        return packing.unpack(self._kind, self.get(number) or b"")

    def newest(self) -> int:
        numbers = map(self._number_in, range(self._slots))
        return max((number for slot, number in enumerate(numbers) if number % self._slots == slot), default=0)

    def after(self, number: int) -> Iterator[int]:
        """The numbers written since `number`, without those that the writer has lapped."""
        if self._number_in(number + 1) > number + 1:
            number = max(number, self.newest() - self._slots // 2)
        for following in range(number + 1, number + 1 + self._slots):
            if self._number_in(following) != following:
                return
            yield following
