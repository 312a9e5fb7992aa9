"""Lets an isolated Python process stay, and run the rest of its program again and again, each time in a new fork."""

import contextlib
import gc
import json
import os
import random
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

from lastgood.isolation import descendants, linux
from lastgood.isolation.environment import SETTINGS

_exit = os._exit
_HARMLESS_THREADS = ("jemalloc_bg_thd",)  # Arrow's allocator, which is made to be forked


def _control() -> int | None:
    """The socket to the supervisor, if this process is the command itself and may stay."""
    pid, control = json.loads(os.environ.get(SETTINGS, "{}")).get("forks") or (None, None)
    return control if pid == os.getpid() else None


def are_wanted() -> bool:
    return _control() is not None


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about threads
        return os.fork()


def _wait_for(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _can_fork(is_fit: Callable[[], bool]) -> bool:
    """Whether a fork would work, without this process's threads and children. BLAS ends its own at the first."""
    if (probe := _fork()) == 0:
        try:
            _exit(not is_fit())
        finally:
            _exit(1)
    is_possible = _wait_for(probe) == 0 and not descendants.find()
    others = (task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid()))
    with contextlib.suppress(OSError):
        return is_possible and all((task / "comm").read_text().strip() in _HARMLESS_THREADS for task in others)
    return False


def _file_positions() -> dict[int, int]:
    positions = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def serve(is_fit: Callable[[], bool]) -> None:
    """Returns in a new fork each time that the command is to run. Where forks would not work it just returns.

    `is_fit` is called in a fork, and says whether that can do all that this process could.
    """
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    drawn = random.getstate()  # which Python seeds anew in each fork
    if (control := _control()) is None or not _can_fork(is_fit):
        return
    linux.adopt_orphans()
    gc.freeze()
    positions = _file_positions()
    while pid := _fork():
        exit_code = _wait_for(pid)
        descendants.end_all()
        os.write(control, b"%d\n" % exit_code)
        if not os.read(control, 1):
            _exit(0)
    os.close(control)
    random.setstate(drawn)
    for descriptor, position in positions.items():
        os.lseek(descriptor, position, os.SEEK_SET)
