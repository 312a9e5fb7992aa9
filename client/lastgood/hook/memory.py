"""Reads the rank's memory as steps begin, and keeps a little aside with which to report that it has run out."""

import contextlib
import mmap
import resource
import time
from collections.abc import Iterator

from lastgood.faults.growth import Levels, growth_behind
from lastgood.records.kinds import Pool, SourceKind
from lastgood.records.memory import Growth, Level, MemoryReading
from lastgood.spool.packing import pack
from lastgood.spool.ring import RingWriter
from lastgood.steps.observer import Step
from lastgood.system import memory
from lastgood.tensors.memory import gpu_limit, gpu_use

_PAUSE_SECONDS = 0.02  # between readings, unless the level moves fast
_FAST_BYTES = 1 << 20
_RESERVE_BYTES = 8 << 20


class MemoryMeter:
    def __init__(self, ring: RingWriter) -> None:
        self.due = 0.0  # on `perf_counter`'s clock
        self._ring, self._used = ring, 0
        self._levels = {Pool.GPU: Levels(), Pool.PROCESS: Levels()}

    def read(self, step: Step, updates: int, gpu: int | None) -> None:
        pass_, use = step.pass_, memory.use_of("self")
        is_first = pass_.number == 1 and pass_.source.kind is SourceKind.LOADER
        length = pass_.endless_epoch or pass_.length
        reading = MemoryReading(
            step=step.number,
            time=time.time(),
            trains=step.training and pass_.source.trains,
            updates=updates,
            is_first_pass=is_first and not (length and pass_.bound > length),
            steps_left=length - pass_.bound if is_first and length else None,
            resident=use.resident,
            above=max(0, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10) - use.resident - use.shared),
            process=memory.own_limit(use),
        )
        if reading.process:
            self._levels[Pool.PROCESS].add(Level(reading, *reading.process))
        if gpu is not None:
            allocated, reading.gpu_peak = gpu_use(gpu)
            reading.gpu = allocated, gpu_limit(gpu)
            self._levels[Pool.GPU].add(Level(reading, *reading.gpu))
        self._ring.append(pack(vars(reading)))
        before, self._used = self._used, use.resident + (reading.gpu[0] if reading.gpu else 0)
        self.due = time.perf_counter() + _PAUSE_SECONDS * (self._used - before < _FAST_BYTES)

    def growth(self, pool: Pool) -> Growth | None:
        """The rise that has a part in a shortage now."""
        levels = self._levels[pool]
        return growth_behind(levels, levels[-1].limit) if levels else None


class Reserve:
    """Address space that is never touched, and so takes no real memory."""

    def __init__(self) -> None:
        self._take()

    def _take(self) -> None:
        self._pages: mmap.mmap | None = None
        with contextlib.suppress(OSError, MemoryError):
            self._pages = mmap.mmap(-1, _RESERVE_BYTES, mmap.MAP_PRIVATE)

    def release(self) -> None:
        self._pages = None

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        self.release()
        try:
            yield
        finally:
            self._take()
