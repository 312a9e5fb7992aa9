"""Tells a stalled rank from one that is only busy with something other than steps."""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from lastgood.records.spool import Pending
from lastgood.relay import positions
from lastgood.spool import layout
from lastgood.spool.reader import SpoolReader
from lastgood.system import documents

_EXCUSED_FOR = 20  # times the stall limit
_ANSWER_SECONDS = 0.2
# Compiling may wait for a server, and one large write shows in no counter until it is over.
_LONG_WORK = (
    "/torch/_dynamo/convert_frame",
    "/torch/_inductor/compile",
    "/triton/",
    "/safetensors/",
    "/torch/serialization",
    "/torch/distributed/checkpoint/",
)


class StackSample(NamedTuple):
    time: float
    stack: str
    cpu_seconds: float
    io_bytes: int
    pending: Pending | None = None  # None if torch's Flight Recorder gave no answer
    has_unfinished_step: bool = False  # on its GPU, though the host is through with it
    is_inside_step: bool = False  # on a GPU


def waits_in(before: StackSample, after: StackSample) -> str | None:
    """What a rank waits in. Under NCCL that can be any line that reads the GPU, so its stack alone does not tell."""
    if shown := positions.wait_shown_by(after.stack):
        return shown
    if before.stack != after.stack:
        return None
    if after.pending and after.pending.collective:
        return after.pending.collective
    is_spinning_in_step = after.is_inside_step and after.pending is None and _uses_cpu(before, after)
    return "device" if after.has_unfinished_step or is_spinning_in_step else None


def _uses_cpu(before: StackSample, after: StackSample) -> bool:
    return after.cpu_seconds - before.cpu_seconds > 0.1 * (after.time - before.time)


def is_working(before: StackSample, after: StackSample) -> bool:
    """A rank that waits for NCCL spins on a whole core, so CPU time counts only while it waits for nothing."""
    if any(folder in reading.stack for folder in _LONG_WORK for reading in (before, after)):
        return True
    computes = _uses_cpu(before, after) and not waits_in(before, after)
    return computes or after.io_bytes - before.io_bytes > 100_000 * (after.time - before.time)


def _catches(pid: int, number: int) -> bool:
    """Whether the process handles that signal. Python drops its handlers as it exits; some sandboxes do not say."""
    caught = re.search(r"^SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(errors="replace"), re.MULTILINE)
    return not caught or bool(int(caught[1], 16) >> (number - 1) & 1)


def read_stack(process: psutil.Process, folder: Path) -> str:
    """Asks a rank or a loader worker for its stack, which it writes into its folder."""
    path, status = folder / layout.STACK, process.status()
    if not _catches(process.pid, layout.STACK_SIGNAL):
        return f"(no stack; the process is {status}, and is exiting or runs another program)"
    os.truncate(path, 0)
    process.send_signal(layout.STACK_SIGNAL)
    time.sleep(_ANSWER_SECONDS)
    return path.read_text(errors="replace")[:8000].strip() or f"(no answer; the process is {status})"


class StallWatch:
    """Notices that a rank stands still. `stack` and `waits_in` are from the last look since it made progress."""

    def __init__(self, reader: SpoolReader, pid: int, limit: float) -> None:
        self.stalled, self.stack = False, ""
        self.waits_in: str | None = None
        self.on_gpu = False
        self._reader, self._spool, self._pid, self._limit = reader, reader.folder, pid, limit
        self._progress: object = None
        self._since = time.monotonic()
        self._longest_pause = 0.0
        self._reading: StackSample | None = None
        self._idle_spells = 0

    def update(self, progress: object) -> None:
        """Looks at the rank. `progress` is anything that changes with each step or fetch."""
        now = time.monotonic()
        if progress != self._progress:
            if not self.stalled:
                self._longest_pause = max(self._longest_pause, now - self._since)
            self._progress, self._since, self._reading, self.stalled = progress, now, None, False
            self.stack, self.waits_in = "", None
        limit = max(self._limit, 3 * self._longest_pause)
        if not self._limit or self.stalled or now - self._since < 0.5 * limit:
            return
        if self._reading and now - self._reading.time < 0.25 * limit:
            return
        before, after = self._reading, self._take_reading()
        # One idle spell may only be the gap between two kinds of work.
        self._idle_spells = self._idle_spells + 1 if before and after and not is_working(before, after) else 0
        self._reading = after
        if after:
            self.stack, self.waits_in = after.stack, waits_in(before or after, after)
            self.stalled = self._idle_spells >= 2 or now - self._since > _EXCUSED_FOR * limit

    def _take_reading(self) -> StackSample | None:
        try:
            rank = psutil.Process(self._pid)
            cpu, io = 0.0, 0
            for process in (rank, *rank.children(recursive=True)):
                with contextlib.suppress(psutil.Error, AttributeError):
                    cpu += sum(process.cpu_times()[:4])
                    io += process.io_counters().read_chars + process.io_counters().write_chars
            now = time.monotonic()
            self._ask_for_collectives()
            stack = read_stack(rank, self._spool)
        except (psutil.Error, OSError):
            return None
        newest = self._reader.steps.newest()
        ended = newest - (self._reader.ends.record(newest) is None)
        is_behind = self.on_gpu and ended > 0 and not self._reader.is_confirmed(ended)
        pending = documents.load(Pending, self._spool / layout.PENDING)
        return StackSample(now, stack, cpu, io, pending, is_behind, self.on_gpu and ended < newest)

    def _ask_for_collectives(self) -> None:
        with contextlib.suppress(OSError):  # a rank without peers does not listen
            (self._spool / layout.PENDING).unlink(missing_ok=True)
            questions = os.open(self._spool / layout.QUESTIONS, os.O_WRONLY | os.O_NONBLOCK)
            with open(questions, "wb", buffering=0) as pipe:
                pipe.write(b"?")
