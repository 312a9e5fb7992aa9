"""Has the kernel's Landlock refuse writes, signals and Unix sockets that lead outside the command."""

import os
import struct

from lastgood.isolation import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1

# The versions that brought each.
MOVES, TRUNCATION, SCOPES, NAMED_SOCKETS = 2, 3, 6, 9

_WRITE_FILE = 1 << 1
_MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))
_MOVE, _TRUNCATE, _REACH_NAMED_SOCKET = 1 << 13, 1 << 14, 1 << 16
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2


def version() -> int:
    """Landlock's version, or 0 where the kernel lacks it or a container forbids it."""
    try:
        return linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def limit_writes(writable: list[str]) -> None:
    """Lets this process and its children write only in `writable`, and to devices, from now on."""
    abi = version()
    changes = _WRITE_FILE | _MAKE_AND_REMOVE | _MOVE * (abi >= MOVES) | _TRUNCATE * (abi >= TRUNCATION)
    devices = dict.fromkeys(("/dev", "/proc"), changes & (_WRITE_FILE | _TRUNCATE))  # CUDA names its threads in /proc
    _restrict(changes, devices | dict.fromkeys(writable, changes))


def limit_reach(*, network: bool) -> None:
    """Keeps signals inside, and without `network` Unix sockets too, as far as this kernel can."""
    if (abi := version()) >= SCOPES:
        scopes = _SCOPE_SIGNALS if network else _SCOPE_SIGNALS | _SCOPE_ABSTRACT_SOCKETS
        sockets = _REACH_NAMED_SOCKET * (abi >= NAMED_SOCKETS and not network)
        _restrict(sockets | _MOVE, {"/": _MOVE}, scopes)  # a ruleset that says nothing of moves forbids them


def _restrict(handled: int, allowed: dict[str, int], scopes: int = 0) -> None:
    attributes = struct.pack("QQQ", handled, 0, scopes)
    ruleset = linux.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for folder in filter(os.path.isdir, allowed):
        descriptor = os.open(folder, os.O_PATH)
        linux.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", allowed[folder], descriptor), 0)
        os.close(descriptor)
    linux.forbid_new_privileges()
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
