"""Watches the rank's process, and works out how it ended."""

import contextlib
import os
import re
import select
import signal
import time
from dataclasses import replace
from pathlib import Path

from lastgood.records.captures import Ending
from lastgood.records.kinds import Exit, Pool
from lastgood.records.spool import EndingNotes, Identity
from lastgood.spool import layout
from lastgood.system import documents, processes

_WORKER_DIED = re.compile(r"^DataLoader worker \(pid.*(?:killed by signal: Killed|exited unexpectedly$)")


def _kernel_kills() -> int | None:
    """How many processes the kernel has killed for want of memory: in this cgroup if it says, else on the node."""
    groups = [line.split(":", 2) for line in _text(Path("/proc/self/cgroup")).splitlines()]
    files = [f"/sys/fs/cgroup/memory{path}/memory.oom_control" for _, names, path in groups if names == "memory"]
    files += [f"/sys/fs/cgroup{path}/memory.events" for _, names, path in groups if not names]
    for file in (*files, "/proc/vmstat"):
        if match := re.search(r"^oom_kill (\d+)$", _text(Path(file)), re.MULTILINE):
            return int(match[1])
    return None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def classify(
    words: EndingNotes, fatal: str, terminated: str, killed_by_kernel: bool, status: int | None = None
) -> Ending:
    """How a rank has ended.

    From what the hook noted, what its signal handlers wrote, and the wait status if the relay saw it in time. The
    status tells when the script has taken over the handlers, or native code has exited. No word means SIGKILL.
    """
    if error := words.error:
        return Ending(how=Exit.INTERRUPTED if error.interrupted else Exit.ERROR, error=error)
    if words.exited:
        return Ending(how=Exit.EXITED)
    if fatal:
        return Ending(how=Exit.FATAL_SIGNAL, signal=fatal.partition("\n")[0].rpartition(": ")[2], stack=fatal[-4000:])
    if terminated:
        return Ending(how=Exit.TERMINATED, stack=terminated[-4000:])
    if status is not None and not os.WIFSIGNALED(status):
        return Ending(how=Exit.EXITED)
    if status is not None and (number := os.WTERMSIG(status)) != signal.SIGKILL:
        return Ending(
            how=Exit.FATAL_SIGNAL if number in processes.FATAL_SIGNALS else Exit.TERMINATED,
            signal=signal.strsignal(number),
        )
    return Ending(how=Exit.OUT_OF_MEMORY if killed_by_kernel else Exit.KILLED)


class RankProcess:
    def __init__(self, spool: Path, identity: Identity) -> None:
        self._spool, self.identity = spool, identity
        self._kernel_kills = self._earlier_kills = _kernel_kills()
        self._looked = time.monotonic()
        self._descriptor: int | None = None
        self._error_file: str | None = None
        self._status: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._descriptor = os.pidfd_open(identity.pid)
        with contextlib.suppress(OSError):
            self._error_file = os.readlink(f"/proc/{identity.pid}/fd/2")

    def is_alive(self) -> bool:
        alive = processes.is_alive(self.identity.pid, self.identity.pid_started)
        if alive and time.monotonic() - self._looked > 10:
            self._earlier_kills, self._kernel_kills, self._looked = (
                self._kernel_kills,
                _kernel_kills(),
                time.monotonic(),
            )
        if not alive and self._status is None:
            self._status = processes.wait_status(self.identity.pid, self.identity.pid_started)
        return alive

    def wait(self, seconds: float) -> None:
        """Returns early when the rank dies."""
        if (
            select.select([] if self._descriptor is None else [self._descriptor], [], [], seconds)[0]
            and self.is_alive()
        ):
            time.sleep(0.01)  # not a busy loop, should the descriptor be that of an earlier process with this pid

    def is_job_over(self) -> bool:
        launcher = self.identity.launcher
        return not (launcher and processes.is_alive(*launcher)) and not processes.is_run_alive(self.identity.run)

    def ending(self) -> Ending:
        words = documents.load(EndingNotes, self._spool / layout.ENDING) or EndingNotes()
        fatal, terminated = (_text(self._spool / name).strip() for name in (layout.FATAL_SIGNAL, layout.TERMINATED))
        ending = classify(words, fatal, terminated, _kernel_kills() != self._kernel_kills, self._status)
        if ending.error and _WORKER_DIED.search(ending.error.message):  # which the rank may notice much later
            ending.out_of = Pool.HOST if _kernel_kills() != self._earlier_kills else None
        return replace(ending, time=words.time or time.time())

    def output_tail(self, size: int) -> bytes:
        """The end of the rank's stderr, where that is a file, as under Slurm. Only it says which assert fired."""
        if not self._error_file or not os.path.isfile(self._error_file):
            return b""
        with contextlib.suppress(OSError), open(self._error_file, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - size))
            return file.read(size)
        return b""
