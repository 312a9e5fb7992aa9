"""Follows the memory of a rank, its loader workers and its container: to warn, and to say what ran out."""

import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from lastgood.faults.allocations import read_refusal
from lastgood.faults.growth import Forecast, Levels, forecast, growth_behind, longest_growth
from lastgood.records.captures import Ending, ErrorReport, FaultReport
from lastgood.records.kinds import Exit, Family, Pool
from lastgood.records.memory import Level, MemoryHistory, MemoryReading, Moment, Shortage, WorkerGrowth
from lastgood.records.spool import FetchNote
from lastgood.spool import layout
from lastgood.spool.ring import RingReader
from lastgood.system import memory
from lastgood.system.text import duration, size_text

_PAUSE_PER_COST = 200  # for a worker's private pages, which take long to count
_AT_LIMIT_BYTES = 16 << 20
_NOTABLE_SHARE = 0.05  # of the limit


@dataclass
class _Worker:
    number: int
    inherited: int = 0  # of its resident bytes, those that it still shares with the rank
    counted: float = 0.0
    levels: Levels = field(default_factory=Levels)


class MemoryWatch:
    def __init__(self, spool: Path) -> None:
        self.levels: dict[Pool, Levels] = defaultdict(Levels)
        self.forecasts: dict[Pool, Forecast] = {}
        self._spool, self.ring = spool, RingReader(spool, "memory", MemoryReading)
        self._workers: dict[int, _Worker] = {}
        self._read, self._next_count = 0, 0.0
        self._host_limit = memory.memory_limit()  # of the rank: its own use, and what is free

    def update(self, pid: int | None = None) -> None:
        """Takes in the hook's new readings. With the id of a rank that still runs, it looks at the rest too."""
        numbers = list(self.ring.after(self._read))
        if not (readings := list(filter(None, map(self.ring.record, numbers)))):
            return
        self._read = numbers[-1]
        with contextlib.suppress(OSError):  # the rank has ended, and what is free now says nothing
            if pid and (resident := memory.use_of(pid).resident):
                self._look_around(resident, readings[-1])
        for at in readings:
            self.levels[Pool.HOST].add(Level(at, at.resident, self._host_limit, at.resident + at.above))
            if at.process:
                self.levels[Pool.PROCESS].add(Level(at, *at.process, at.process[0] + at.above))
            if at.gpu:
                self.levels[Pool.GPU].add(Level(at, *at.gpu, at.gpu_peak))
        found = ((pool, forecast(levels)) for pool, levels in self.levels.items())
        self.forecasts = {pool: each for pool, each in found if each}

    def _look_around(self, resident: int, now: Moment) -> None:
        free, limit = memory.free_memory(), memory.memory_limit()
        self._host_limit = resident + free
        if limit < memory.physical_memory():
            self.levels[Pool.CONTAINER].add(Level(now, limit - free, limit))
        if used := sum(self._look_at_workers(now)):
            self.levels[Pool.WORKERS].add(Level(now, used, used + free))

    def _look_at_workers(self, now: Moment) -> list[int]:
        """Each worker's private bytes. They also grow as it touches pages that it shared, which only a count shows."""
        folders = (self._spool / layout.WORKERS).glob("*")
        alive = {int(folder.name): folder for folder in folders if psutil.pid_exists(int(folder.name))}
        for pid in alive.keys() - self._workers.keys():
            ring = RingReader(alive[pid], "fetching", FetchNote)
            if note := ring.record(ring.newest()):
                self._workers = {other: worker for other, worker in self._workers.items() if other in alive}
                self._workers[pid] = _Worker(note.worker or 0)
        sizes = []
        for pid, worker in sorted(self._workers.items(), key=lambda pair: pair[1].counted):
            with contextlib.suppress(OSError, psutil.Error):
                resident, started = memory.use_of(pid).resident, time.monotonic()
                if not worker.counted or started > self._next_count:
                    worker.inherited = resident - psutil.Process(pid).memory_full_info().uss
                    worker.counted = started
                    self._next_count = started + _PAUSE_PER_COST * (time.monotonic() - started)
                if resident:
                    sizes.append(resident - worker.inherited)
                    worker.levels.add(Level(now, sizes[-1], self._host_limit))
        return sizes

    def warning(self, rank: int) -> str | None:
        if not self.forecasts:
            return None
        pool, (growth, free, seconds) = min(self.forecasts.items(), key=lambda pair: pair[1].seconds_left)
        return (
            f"rank {rank} is running out of {pool.noun}, in about {duration(seconds)} at this rate. Its use has risen "
            f"steadily by {size_text(growth.per_step)} a step since step {growth.from_step}, and {size_text(free)} "
            "is left. Look for a running total or a list that keeps tensors."
        )

    def is_at_limit(self, ending: Ending) -> bool:
        """Whether a rank that crashed had grown to its own limit, where any code may fail in any way."""
        self.update()
        levels, error = self.levels.get(Pool.PROCESS), ending.error
        growth = growth_behind(levels, levels[-1].limit) if levels else None
        has_crashed = ending.how == Exit.FATAL_SIGNAL or bool(error and error.family in (None, Family.HOST_ERROR))
        has_crashed &= not (error and (error.on_device or error.peer_lost or error.interrupted))
        return bool(has_crashed and levels and growth and levels[-1].limit - levels[-1].peak < _AT_LIMIT_BYTES)

    def shortage(self, report: FaultReport) -> tuple[Shortage, MemoryHistory] | None:
        """What is known of the pool that ran out, if one may have."""
        self.update()
        (pool, error), step = _cause_of(report), report.step
        pool = Pool.HOST if pool == Pool.PROCESS and pool not in self.levels else pool
        if pool is None or not (levels := [level for level in self.levels.get(pool, ()) if level.at.step <= step]):
            return None
        refusal, last = read_refusal(error.message if error else ""), levels[-1]
        growth = growth_behind(levels, limit := refusal.limit or last.limit)
        found = Shortage(
            pool=pool,
            step=step,
            limit=limit,
            level=last.used,
            is_early=last.at.updates < 2,
            requested=refusal.requested,
            model=error.model if error else None,
            growth=growth,
            unused=None if growth else refusal.unused,
            others=refusal.others,
        )
        if pool == Pool.HOST or (error and error.in_loader):
            found.workers = self._growing_workers(least=found.growth.total if found.growth else found.room)
        if pool == Pool.HOST and (spool := _bytes_in_memory(self._spool)) >= _NOTABLE_SHARE * limit:
            found.spool = spool
        return found, MemoryHistory(levels=[(level.at.step, level.used) for level in levels])

    def _growing_workers(self, least: int) -> list[WorkerGrowth]:
        rises = ((worker.number, longest_growth(worker.levels)) for worker in self._workers.values())
        found = [WorkerGrowth(worker=number, growth=growth) for number, growth in rises if growth]
        is_notable = 2 * sum(each.growth.total for each in found) >= least
        return sorted(found, key=lambda each: each.worker) if is_notable else []


def _cause_of(report: FaultReport) -> tuple[Pool | None, ErrorReport | None]:
    if report.kind != "ending":
        error = report.error if report.kind == "non_finite" else None
        return error.pool if error else None, error
    ending, error = report.ending, report.ending.error
    if ending.how == Exit.OUT_OF_MEMORY or ending.out_of:
        return ending.out_of or Pool.HOST, error
    may_be_bad_alloc = "Abort" in (ending.signal or "")  # only the job's log tells
    return Pool.PROCESS if may_be_bad_alloc else error.pool if error else None, error


def _bytes_in_memory(spool: Path) -> int:
    with contextlib.suppress(OSError):
        if spool.is_relative_to(layout.SHARED_MEMORY):
            return sum(path.stat().st_blocks * 512 for path in spool.rglob("*"))
    return 0
