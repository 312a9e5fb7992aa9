"""old_kernel.py landlock,namespaces COMMAND: runs a command as on a kernel, or in a pod, that lacks those."""

import errno
import os
import sys

from lastgood.isolation import seccomp

UNSHARE = {"x86_64": 272, "aarch64": 97}
REFUSALS = {"landlock": (444, errno.ENOSYS), "namespaces": (UNSHARE[os.uname().machine], errno.EPERM)}


def lacking(*parts):
    """The start of a command."""
    return [sys.executable, __file__, ",".join(parts)]


if __name__ == "__main__":
    for part in REFUSALS.keys() & sys.argv[1].split(","):
        seccomp._install(*seccomp._refusal(*REFUSALS[part]))
    os.execvp(sys.argv[2], sys.argv[2:])
