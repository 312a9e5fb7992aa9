"""Has the kernel refuse the writes that redirection misses."""

import os
import struct

from lastgood.isolation import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1

_WRITE_FILE = 1 << 1
_MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))
_MOVE = 1 << 13  # since version 2
_TRUNCATE = 1 << 14  # since version 3
_CONNECT_TCP = 1 << 1  # since version 4


def version() -> int:
    """0 where the kernel lacks Landlock or a container forbids it."""
    try:
        return linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def confine(writable: list[str], *, network: bool) -> list[str]:
    """From now on, let this process and its children write only in `writable`. Returns notes on the gaps."""
    if abi := version():
        changes = _WRITE_FILE | _MAKE_AND_REMOVE | (_MOVE if abi >= 2 else 0) | (_TRUNCATE if abi >= 3 else 0)
        handled = struct.pack("QQ", changes, _CONNECT_TCP if abi >= 4 and not network else 0)
        ruleset = linux.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
        for folder in [*writable, "/dev/shm"]:  # loader workers pass batches through /dev/shm
            _allow(ruleset, folder, changes)
        for folder in ("/dev", "/proc"):  # CUDA opens its devices and names its threads
            _allow(ruleset, folder, changes & (_WRITE_FILE | _TRUNCATE))
        linux.forbid_new_privileges()
        linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
        os.close(ruleset)
    return gaps(abi, network=network)


def gaps(abi: int, *, network: bool) -> list[str]:
    notes = []
    if abi == 0:
        notes.append("Landlock is not available: writes by native code and by other programs reach your files")
    elif abi < 3:
        notes.append("this kernel's Landlock cannot stop native code from truncating a file")
    if not network and abi >= 4:
        notes.append("TCP connections are cut, also to this machine; UDP, DNS and Unix sockets are not")
    elif not network:
        notes.append("the network is not cut: that needs namespaces, or the Landlock of Linux 6.7")
    return notes


def _allow(ruleset: int, folder: str, access: int) -> None:
    if os.path.isdir(folder):
        descriptor = os.open(folder, os.O_PATH)
        linux.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0)
        os.close(descriptor)
