"""A memory limit that the kernel enforces, for a test's own processes."""

import contextlib
import os
from pathlib import Path

import pytest


@contextlib.contextmanager
def memory_group(limit):
    """A cgroup inside this process's own. Yields a command's prefix that enters it, and a count of its kills."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    is_old = "memory" in groups
    own = f"/sys/fs/cgroup/memory{groups['memory']}" if is_old else f"/sys/fs/cgroup{groups['']}"
    folder = Path(own, f"lastgood-test-{os.getpid()}")
    try:
        try:
            folder.mkdir()
            (folder / ("memory.limit_in_bytes" if is_old else "memory.max")).write_text(str(limit))
        except OSError:
            pytest.skip("needs a cgroup of its own")
        events = folder / ("memory.oom_control" if is_old else "memory.events")
        enters = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', folder / "cgroup.procs"]
        yield enters, lambda: int(dict(map(str.split, events.read_text().splitlines()))["oom_kill"])
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()
