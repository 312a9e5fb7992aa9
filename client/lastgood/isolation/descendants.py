"""Finds, measures and ends every process below this one, which must adopt orphans."""

import contextlib
import os
import signal
import time

# multiprocessing's resource tracker removes named semaphores once the processes it serves are gone.
TRACKER_GRACE_SECONDS = 0.5
# A process stuck in a driver cannot be killed, and must not hold up the caller for ever.
GIVE_UP_SECONDS = 30


def find() -> list[int]:
    own = os.getpid()
    children = _listed_children if os.path.exists(f"/proc/{own}/task/{own}/children") else _scan_children().get
    found = [own]
    for pid in found:
        found.extend(children(pid) or [])
    return found[1:]


def reap() -> dict[int, int]:
    """The exit codes of the children that have ended since the last call."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def use_more_memory_than(limit: int) -> bool:
    pids = find()
    if sum(_bytes(pid, "status", b"RssAnon:", b"RssShmem:") for pid in pids) <= limit:
        return False
    # That counted the pages of forked workers many times over. The exact figure is slow to get.
    return (
        sum(
            _bytes(pid, "smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:") or _bytes(pid, "smaps_rollup", b"Pss:")
            for pid in pids
        )
        > limit
    )


def end_all() -> None:
    started = time.monotonic()
    killed = set()
    while _has_children() and (waited := time.monotonic() - started) < GIVE_UP_SECONDS:
        for pid in find():
            if waited > TRACKER_GRACE_SECONDS or b"multiprocessing.resource_tracker" not in _read(pid, "cmdline"):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
                    killed.add(pid)
        time.sleep(0.002)
        reap()
    _remove_shared_tensors(killed)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _remove_shared_tensors(pids: set[int]) -> None:
    """Removes the shared tensors that torch leaves behind when a process is killed."""
    prefixes = tuple(f"torch_{pid}_" for pid in pids)
    with contextlib.suppress(OSError):
        for name in os.listdir("/dev/shm"):
            if name.startswith(prefixes):
                os.unlink(f"/dev/shm/{name}")


def _listed_children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in _read(pid, f"task/{thread}/children").split()]


def _scan_children() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if fields := _read(pid, "stat").rpartition(b")")[2].split():
            children.setdefault(int(fields[1]), []).append(pid)
    return children


def _bytes(pid: int, file: str, *keys: bytes) -> int:
    return sum(int(line.split()[1]) * 1024 for line in _read(pid, file).splitlines() if line.startswith(keys))


def _read(pid: int, file: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{file}", "rb") as stream:
            return stream.read()
    except OSError:
        return b""
