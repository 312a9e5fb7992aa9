"""The host's memory: what a process uses, and what its own limits, its cgroups and its node allow."""

import contextlib
import mmap
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Use(NamedTuple):
    mapped: int  # what `ulimit -v` counts
    data: int  # what `ulimit -d` counts
    resident: int  # without files and shared memory
    shared: int


def use_of(pid: int | str) -> Use:
    with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
        mapped, resident, shared, _, _, data, _ = map(mmap.PAGESIZE.__mul__, map(int, file.read(256).split()))
    return Use(mapped, data, resident - shared, shared)


def own_limit(use: Use) -> tuple[int, int] | None:
    """The use and the limit of whichever of this process's limits is nearer."""
    nearest = None
    for used, kind in ((use.data, resource.RLIMIT_DATA), (use.mapped, resource.RLIMIT_AS)):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY and (nearest is None or limit - used < nearest[1] - nearest[0]):
            nearest = used, limit
    return nearest


def within_hard_limit(kind: int, wanted: int) -> int:
    """The nearest to `wanted` that this process can set a limit to."""
    bounds = (limit for limit in (wanted, resource.getrlimit(kind)[1]) if limit != resource.RLIM_INFINITY)
    return min(bounds, default=resource.RLIM_INFINITY)


def _memory_groups() -> Iterator[tuple[Path, int, bool]]:
    """The folder and limit of each cgroup that bounds this process's memory, and whether it is of version 1."""
    try:
        groups = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in groups:
        for inner in (Path(group), *Path(group).parents) if controllers in ("", "memory") else ():
            folder, name = Path(f"/sys/fs/cgroup/{controllers}{inner}"), "limit_in_bytes" if controllers else "max"
            with contextlib.suppress(OSError, ValueError):
                yield folder, int((folder / f"memory.{name}").read_text()), bool(controllers)


def physical_memory() -> int:
    return mmap.PAGESIZE * os.sysconf("SC_PHYS_PAGES")


def memory_limit() -> int:
    return min([physical_memory(), *(group[1] for group in _memory_groups())])


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def free_memory() -> int:
    """What this process's cgroups and its node can still give. Cached files that are not in use count as free."""
    free = _figures(Path("/proc/meminfo"))["MemAvailable:"] << 10
    for folder, limit, is_old in _memory_groups():
        used = int((folder / ("memory.usage_in_bytes" if is_old else "memory.current")).read_text())
        cached = _figures(folder / "memory.stat").get("total_inactive_file" if is_old else "inactive_file", 0)
        free = min(free, limit - used + cached)
    return free
