"""Lock files that say "my owner is alive": the kernel drops them when the owner dies."""

import fcntl
import os
import time
from pathlib import Path

_TRIES = 100


def _take(descriptor: int, how: int) -> bool:
    try:
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def acquire(path: Path) -> int | None:
    """Takes a lock. Returns the descriptor that holds it, or None if another process has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    for _ in range(_TRIES):
        if _take(descriptor, fcntl.LOCK_EX):
            return descriptor
        if not _take(descriptor, fcntl.LOCK_SH):
            break
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # it has no owner: somebody is only looking, in `is_held`
        time.sleep(0.002)
    os.close(descriptor)
    return None


def share(path: Path) -> int:
    """Joins the lock's holders. Returns the descriptor that holds it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def is_free(path: Path) -> bool:
    """Whether nobody has a share in the lock."""
    try:
        with open(path, "r+b") as file:
            return _take(file.fileno(), fcntl.LOCK_EX)
    except FileNotFoundError:
        return True


def is_held(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return False
    try:
        return not _take(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)
