"""Names a process for good: a pid alone is reused."""

import os
import signal
from pathlib import Path

FATAL_SIGNALS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)  # of its own making


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the third, the state, on."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []


def start_time(pid: int) -> int | None:
    """When a process started, in clock ticks since boot. None if it is gone or a zombie."""
    fields = _status(pid)
    return int(fields[19]) if fields and fields[0] not in "ZX" else None


def is_stopped(pid: int, started: int | None) -> bool:
    fields = _status(pid)
    return fields[:1] == ["T"] and int(fields[19]) == started


def wait_status(pid: int, started: int | None) -> int | None:
    """How another's child ended. It can be read only until its parent has collected it."""
    fields = _status(pid)
    return int(fields[49]) if len(fields) > 49 and fields[0] == "Z" and int(fields[19]) == started else None


def is_alive(pid: int, started: int | None) -> bool:
    return started is not None and start_time(pid) == started


def _namespace(pid: int | str) -> str:
    """A mark of four hex digits that tells a node's pid namespaces apart; empty if we may not look."""
    try:
        return f"{os.stat(f'/proc/{pid}/ns/pid').st_ino & 0xFFFF:04x}"
    except OSError:
        return ""


def new_run_id() -> str:
    """Makes a run's id. It names the `lastgood run` process, so that a relay can tell whether that is still there.

    Its end is for containers that start together: each is process 1, and they may share a daemon or a /dev/shm.
    """
    return f"{os.getpid():x}x{start_time(os.getpid()) or 0:x}x{os.urandom(2).hex()}x{_namespace('self')}"


def is_run_alive(run: str | None) -> bool:
    try:
        pid, started, *rest = (run or "").split("x")
        namespaces = {_namespace(int(pid, 16)), *rest[1:]} - {""}
        return is_alive(int(pid, 16), int(started, 16)) and len(namespaces) <= 1
    except ValueError:
        return False


def resident_bytes(pid: int) -> int:
    fields = _status(pid)
    return int(fields[21]) * os.sysconf("SC_PAGE_SIZE") if fields else 0
