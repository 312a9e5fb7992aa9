"""Names a process for good: a pid alone is reused."""

import os
from pathlib import Path


def start_time(pid: int) -> int | None:
    """In clock ticks since boot; None if the process is gone or a zombie."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state in "ZX" else int(fields[18])


def is_alive(pid: int, started: int | None) -> bool:
    return started is not None and start_time(pid) == started


def new_run_id() -> str:
    """It names the `lastgood run` process, so that a relay can tell whether that is still there."""
    return f"{os.getpid():x}x{start_time(os.getpid()) or 0:x}"


def is_run_alive(run: str | None) -> bool:
    pid, _, started = (run or "").partition("x")
    try:
        return is_alive(int(pid, 16), int(started, 16))
    except ValueError:
        return False
