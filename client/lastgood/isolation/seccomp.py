"""Has the kernel refuse system calls to this process and all that it starts. That needs no privilege."""

import ctypes
import errno
import os
import struct
from typing import NamedTuple

from lastgood.isolation import linux


class _Machine(NamedTuple):
    audit_id: int
    socket: int
    truncate: int


_MACHINES = {"x86_64": _Machine(0xC000003E, 41, 76), "aarch64": _Machine(0xC00000B7, 198, 45)}
_IO_URING_SETUP = 425  # on both; a ring makes sockets without a system call
_FIRST_X32_CALL = 0x40000000
_AF_UNIX, _AF_NETLINK = 1, 16

_PR_SET_SECCOMP, _FILTER = 22, 2
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in what a filter is shown
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x50000

Instruction = tuple[int, int, int, int]  # the code, how many to skip if true and if false, and the operand


def forbid_network() -> None:
    """Forbids sockets that leave this machine or reach its ports. Raises OSError if the kernel cannot."""
    _install(
        *_refusal(_IO_URING_SETUP, errno.ENOSYS),
        (_IF_EQUAL, 0, 4, _machine().socket),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_IF_EQUAL, 2, 0, _AF_UNIX),
        (_IF_EQUAL, 1, 0, _AF_NETLINK),
        (_RETURN, 0, 0, _FAIL_WITH | errno.ENETDOWN),
    )


def forbid_truncating_by_name() -> None:
    _install(*_refusal(_machine().truncate, errno.EACCES))


def _machine() -> _Machine:
    if (name := os.uname().machine) not in _MACHINES:
        raise OSError(errno.ENOSYS, f"lastgood has no seccomp filter for {name}")
    return _MACHINES[name]


def _refusal(number: int, error: int) -> list[Instruction]:
    return [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL_WITH | error)]


def _install(*rules: Instruction) -> None:
    """Installs a filter. `rules` start with the call's number loaded, and a call that passes them is allowed."""
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 0, 2, _machine().audit_id),
        (_LOAD, 0, 0, _NUMBER),
        (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL),
        (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS),  # 32-bit programs number their calls in another way
        *rules,
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    linux.forbid_new_privileges()
    linux.call("prctl", _PR_SET_SECCOMP, _FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
