"""A rank's pool of mapped batch files. Reusing one needs no system call, where a new file costs its pages each time."""

import contextlib
import itertools
import os
from dataclasses import dataclass, field

import torch

from lastgood.hook.device.pages import view_of
from lastgood.hook.state.batch_plan import BatchPlan
from lastgood.records.spool import SpooledBatch
from lastgood.spool import batch_files
from lastgood.spool.batch_files import HEADER_AT
from lastgood.spool.layout import BATCHES
from lastgood.spool.packing import pack
from lastgood.tensors.torch_private import foreach_copy

_SMALLEST = 32 << 10
_MAX_FREE = 8


@dataclass(eq=False, slots=True)
class _File:
    name: str
    bytes: torch.Tensor
    memory: memoryview  # the same
    plan: BatchPlan | None = None
    views: list[torch.Tensor] = field(default_factory=list)  # for the tensors of that plan


class FilePool:
    def __init__(self, spool: str) -> None:
        self._folder = f"{spool}/{BATCHES}/"
        self._in_use: dict[str, _File] = {}  # by the name of the batch in it
        self._free: list[_File] = []  # each still holds its last batch, whole
        self._uses = itertools.count()

    def file_names(self) -> set[str]:
        return {file.name for file in (*self._in_use.values(), *self._free)}

    def _map(self, name: str, capacity: int) -> _File:
        """Reserves the pages first: on a full tmpfs a write to an unreserved page is a SIGBUS."""
        path = self._folder + name
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, capacity)
            with torch.inference_mode(False):  # torch keeps no descriptor open, which loader workers may be short of
                mapped = torch.from_file(path, True, capacity, dtype=torch.uint8, device="cpu")
        except (OSError, RuntimeError) as error:
            os.unlink(path)
            raise OSError(getattr(error, "errno", None), getattr(error, "strerror", "it cannot be mapped")) from None
        finally:
            os.close(descriptor)
        return _File(name, mapped, mapped.numpy().data)

    def _take(self, size: int, use: int) -> _File:
        for file in self._free:
            if size <= len(file.memory) <= max(_SMALLEST, 4 * size):
                self._free.remove(file)
                return file
        if self._free:
            self._remove(self._free.pop(0))
        return self._map(f"pool-{use}", max(_SMALLEST, size + size // 8))

    def _remove(self, file: _File) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._folder + file.name)

    def write(self, plan: BatchPlan, tensors: list[torch.Tensor], header: SpooledBatch) -> tuple[str, int]:
        """Returns the batch's name, and the room that it takes."""
        use = header.use = next(self._uses)
        packed = pack(vars(header))
        file = self._take(end := plan.size + len(packed), use)
        if file.plan is not plan:
            file.plan, file.views = plan, view_of(file.bytes, plan.copied.values(), tensors)
        HEADER_AT.pack_into(file.memory, 0, 0)  # the batch that was here must be gone before any of it is
        if tensors:
            foreach_copy(file.views, tensors)
        file.memory[plan.size : end] = packed
        HEADER_AT.pack_into(file.memory, 0, plan.size)
        self._in_use[name := batch_files.name_in(header, file.name)] = file
        return name, len(file.memory)

    def restore(self) -> None:
        """Writes the files again, after they were deleted."""
        self._free = []
        for name, old in self._in_use.items():
            new = self._in_use[name] = self._map(old.name, len(old.memory))
            new.memory[:] = old.memory

    def release(self, name: str, *, reuse: bool) -> bool:
        """Frees a batch's file. Returns False if that is not the pool's."""
        if (file := self._in_use.pop(name, None)) is None:
            return False
        if reuse and len(self._free) < _MAX_FREE:
            self._free.append(file)
        else:
            self._remove(file)
        return True
