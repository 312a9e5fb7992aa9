"""Moves this process into its own mount namespace, under the same user and group ids."""

import contextlib
import os
import struct

from lastgood.isolation import linux

_NEW_MOUNTS, _NEW_USERS, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def enter(*, network: bool) -> bool:
    """Returns whether every file's owner can still be named inside, which overlayfs needs to copy it."""
    flags = _NEW_MOUNTS if network else _NEW_MOUNTS | _NEW_NETWORK
    try:
        linux.call("unshare", flags)
        sees_all_owners = True
    except PermissionError:
        sees_all_owners = _enter_as_user(flags | _NEW_USERS)
    if not network:
        _bring_up_loopback()
    return sees_all_owners


def _enter_as_user(flags: int) -> bool:
    uid, gid, pid = os.geteuid(), os.getegid(), os.getpid()
    # Root may map every id, but only from outside the new namespace.
    outlet, inlet = os.pipe()
    if (helper := os.fork()) == 0:
        try:
            os.close(inlet)
            os.read(outlet, 1)
            for name in ("uid_map", "gid_map"):
                with open(f"/proc/self/{name}") as known:
                    ranges = [line.split() for line in known]
                _write(f"/proc/{pid}/{name}", "".join(f"{first} {first} {count}\n" for first, _, count in ranges))
            os._exit(0)
        finally:
            os._exit(1)
    try:
        linux.call("unshare", flags)
    finally:
        os.close(inlet)
        os.close(outlet)
        mapped_all = os.waitpid(helper, 0)[1] == 0
    if not mapped_all:
        _write("/proc/self/setgroups", "deny")
        _write("/proc/self/uid_map", f"{uid} {uid} 1")
        _write("/proc/self/gid_map", f"{gid} {gid} 1")
    return mapped_all


def _bring_up_loopback() -> None:
    import fcntl
    import socket  # here, because few replays need it and it is slow to import

    with contextlib.closing(socket.socket(socket.AF_INET, socket.SOCK_DGRAM)) as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
