"""Moves this process into its own namespaces, under the same user and group ids."""

import contextlib
import os
import resource
import signal
import struct
from typing import NoReturn

from lastgood.isolation import linux

_NEW_MOUNTS, _NEW_IPC, _NEW_USERS, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_PROC_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def enter(*, network: bool) -> bool:
    """Returns whether every file's owner can still be named inside, which overlayfs needs to copy it."""
    flags = _NEW_MOUNTS | _NEW_IPC | (0 if network else _NEW_NETWORK)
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


def hide_other_processes(report: int) -> None:
    """Enters a new pid namespace.

    After `enter`: returns in a new process that cannot name any outside, if the kernel gives it a /proc to match. The
    caller's own process then closes `report`, waits, and ends in the same way as the new one.
    """
    if not _can_mount_proc():
        return
    linux.call("unshare", _NEW_PIDS)
    outlet, inlet = os.pipe()
    if os.fork():
        os.close(inlet)
        os.close(report)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the command's
        _end_with(int(os.read(outlet, 16) or -signal.SIGKILL))
    linux.mount("proc", "/proc", "proc", _PROC_FLAGS)
    if (command := os.fork()) == 0:  # the first process of a namespace ignores most signals, so it only reaps
        return
    os.close(report)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while (ended := os.wait())[0] != command:
        pass
    os.write(inlet, b"%d" % os.waitstatus_to_exitcode(ended[1]))
    os._exit(0)


def _can_mount_proc() -> bool:
    """Whether /proc can be mounted, as a container may forbid. A namespace cannot be left, so a fork tries it."""
    if (probe := os.fork()) == 0:
        try:
            linux.call("unshare", _NEW_MOUNTS | _NEW_PIDS)
            if os.fork() == 0:
                linux.mount("proc", "/proc", "proc", _PROC_FLAGS)
                os._exit(0)
            os._exit(bool(os.wait()[1]))
        finally:
            os._exit(1)
    return os.waitpid(probe, 0)[1] == 0


def _end_with(exit_code: int) -> NoReturn:
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to take away
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


def _bring_up_loopback() -> None:
    import fcntl
    import socket  # here, since it is slow to import

    with contextlib.closing(socket.socket(socket.AF_INET, socket.SOCK_DGRAM)) as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
