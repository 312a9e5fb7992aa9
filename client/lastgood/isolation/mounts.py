"""Lists this process's mounts, and makes them read-only. That needs a mount namespace of its own."""

import os
import re

from lastgood.isolation.linux import mount

_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 1 << 12, 1 << 14, 1 << 18
_KEPT_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # a remount may not drop these


def kinds() -> dict[str, str]:
    """The type of the file system at each mount point."""
    found = {}
    with open("/proc/self/mountinfo", errors="surrogateescape") as lines:
        for fields in map(str.split, lines):
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), fields[4])
            found[point] = fields[fields.index("-") + 1]
    return found


def is_below(path: str, folder: str) -> bool:
    return path != folder and path.startswith(folder.rstrip("/") + "/")


def is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def detach_from_host() -> None:
    mount(None, "/", flags=_RECURSIVE | _PRIVATE)


def bind(source: str, target: str) -> None:
    mount(source, target, flags=_BIND | _RECURSIVE)


def make_read_only(point: str) -> None:
    if os.path.exists(point) and not is_read_only(point):  # it may be hidden by another, or out of this user's reach
        mount(None, point, flags=_REMOUNT | _BIND | _READ_ONLY | os.statvfs(point).f_flag & _KEPT_FLAGS)


def limit_writes(writable: list[str]) -> None:
    """Makes all but `writable` and /proc read-only. Devices can still be written."""
    detach_from_host()
    spared = [os.path.realpath(folder) for folder in (*writable, "/proc") if os.path.isdir(folder)]
    for folder in spared[:-1]:
        bind(folder, folder)
    for point in kinds():
        if not any(point == folder or is_below(point, folder) for folder in spared):
            make_read_only(point)
