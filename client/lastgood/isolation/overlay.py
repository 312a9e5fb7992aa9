"""Builds a copy-on-write view of the whole file system and makes it this process's root.

An overlay covers one mount, so each nested mount gets its own. Inside a user namespace the kernel
refuses to overlay a folder with mounts below it. Such a folder is rebuilt in scratch, entry by entry.
"""

import contextlib
import os
import re
import stat

from lastgood.isolation import mounts
from lastgood.isolation.linux import mount
from lastgood.isolation.mounts import bind, is_below, is_read_only
from lastgood.system.text import some

# Nothing of the user's is stored in these, and nobody needs telling that they are read-only.
_KERNEL_KINDS = {"autofs", "bpf", "cgroup", "cgroup2", "devpts", "hugetlbfs", "mqueue", "nsfs", "proc", "sysfs"}

# "volatile" spares a sync of the whole disk at the end. "redirect_dir" renames folders, but needs real root.
_OPTIONS = (",volatile,redirect_dir=on", ",volatile,userxattr", ",redirect_dir=on", "")

_MEMORY_SHARE = "size=25%"
_COPY_BUDGET_BYTES = 32 << 20
# Each costs a mount. Of a larger folder, such as a cluster's /home, only the parts in use become writable.
_MAX_REBUILT_ENTRIES = 300


def enter(scratch: str, exchange: str, likely_written: list[str], *, sees_all_owners: bool) -> list[str]:
    """Needs a mount namespace of its own. Returns notes on what became read-only.

    The kernel cannot copy up a folder whose owner the namespace cannot name, such as root's /var/tmp.
    The folders on the way to each of `likely_written` are therefore made in advance.
    """
    mounts.detach_from_host()
    view = _Mirror(scratch, [os.path.realpath(path) for path in likely_written], sees_all_owners)
    view.mirror("/")
    if not view.overlays:
        raise OSError(None, "the kernel refuses to mount an overlay")
    # Layers cannot be read through an overlay of the folder that holds them.
    mount("tmpfs", view.root + scratch, "tmpfs", options=f"mode=700,{_MEMORY_SHARE}")
    bind(exchange, view.root + exchange)
    os.chroot(view.root)
    if not view.frozen:
        return []
    return [f"read-only in the replay, as no overlay could cover them: {some(view.frozen, 3)}"]


class _Mirror:
    def __init__(self, scratch: str, likely_written: list[str], sees_all_owners: bool) -> None:
        self._sees_all_owners = sees_all_owners
        self._kinds = mounts.kinds()
        self._likely_written = likely_written
        self._disk, self._memory, self.root = (os.path.join(scratch, name) for name in ("disk", "memory", "root"))
        for folder in (self._disk, self._memory, self.root):
            os.mkdir(folder)
        mount("tmpfs", self._memory, "tmpfs", options=_MEMORY_SHARE)
        self._options = list(_OPTIONS)
        self._copy_budget = _COPY_BUDGET_BYTES
        self._layers = 0
        self.overlays = 0
        self.frozen: list[str] = []

    def mirror(self, path: str) -> None:
        """Shows `path` and all below it at the same place under the new root."""
        nested = [point for point in self._kinds if is_below(point, path)]
        if path == "/proc":
            bind(path, self.root + path)
        elif path in ("/dev", "/sys") or self._kinds.get(path) in _KERNEL_KINDS or is_read_only(path):
            self._freeze(path, nested)  # devices can be written on a read-only mount too
            self._mirror_nested([] if path == "/sys" else nested)
            if path == "/dev" and "/dev/shm" not in nested and os.path.isdir("/dev/shm"):
                self.mirror("/dev/shm")
        elif os.path.isdir(path) and self._overlay(path):
            self._mirror_nested(nested)
        elif nested and os.access(path, os.R_OK) and len(os.listdir(path)) <= _MAX_REBUILT_ENTRIES:
            self._rebuild(path)
        elif stat.S_ISREG(os.stat(path).st_mode) or os.path.isdir(path):
            self._freeze(path, nested)
            if os.access(path, os.W_OK) and not path.startswith(("/etc/", "/dev/")):
                self.frozen.append(path)
            self._mirror_nested(list({*nested, *self._entries_likely_written(path)}) if nested else [])
        elif stat.S_ISSOCK(mode := os.stat(path).st_mode) or stat.S_ISFIFO(mode):
            bind(os.devnull, self.root + path)  # it leads to a process outside
        else:
            bind(path, self.root + path)  # a device

    def _mirror_nested(self, points: list[str]) -> None:
        for point in points:
            outermost = not any(is_below(point, other) for other in points)
            if outermost and os.path.exists(point):
                self.mirror(point)

    def _entries_likely_written(self, path: str) -> list[str]:
        below = (os.path.relpath(wanted, path) for wanted in self._likely_written if is_below(wanted, path))
        return [os.path.join(path, relative.partition("/")[0]) for relative in below]

    def _overlay(self, path: str) -> bool:
        lower = re.sub(r"([\\:,])", r"\\\1", path)
        # Scratch cannot hold a layer if it is on NFS or is itself an overlay.
        for store in (self._memory,) if path == "/dev/shm" else (self._disk, self._memory):
            for options in self._options:
                upper, work = self._new_folder(store), self._new_folder(store)
                self._prepare(path, upper)
                try:
                    layers = f"lowerdir={lower},upperdir={upper},workdir={work}"
                    mount("overlay", self.root + path, "overlay", options=layers + options)
                except OSError:
                    continue
                self._options.sort(key=options.__ne__)  # try what worked first next time
                self.overlays += 1
                return True
        return False

    def _prepare(self, path: str, upper: str) -> None:
        _copy_attributes(path, upper)
        for wanted in [] if self._sees_all_owners else self._likely_written:
            if is_below(wanted, path):
                source, copy = path, upper
                for name in os.path.relpath(wanted, path).split("/"):
                    source, copy = os.path.join(source, name), os.path.join(copy, name)
                    if source in self._kinds or not os.path.isdir(source):
                        break
                    if not os.path.isdir(copy):
                        os.mkdir(copy)
                        _copy_attributes(source, copy)

    def _rebuild(self, path: str) -> None:
        folder = self._new_folder(self._disk)
        _copy_attributes(path, folder)
        bind(folder, self.root + path)
        for entry in list(os.scandir(path)):
            copy = os.path.join(folder, entry.name)
            with contextlib.suppress(FileNotFoundError):  # it has just been deleted
                if entry.is_symlink():
                    os.symlink(os.readlink(entry.path), copy)
                elif entry.is_dir():
                    os.mkdir(copy)
                    if os.access(entry.path, os.X_OK):
                        self.mirror(entry.path)
                elif not self._copy_file(entry, copy) and os.path.exists(entry.path):
                    open(copy, "w").close()
                    self.mirror(entry.path)

    def _copy_file(self, entry: "os.DirEntry[str]", copy: str) -> bool:
        if not entry.is_file() or not os.access(entry.path, os.R_OK) or entry.stat().st_size > self._copy_budget // 4:
            return False
        with open(entry.path, "rb") as source, open(copy, "wb") as target:
            self._copy_budget -= target.write(source.read())
        _copy_attributes(entry.path, copy)
        return True

    def _freeze(self, path: str, nested: list[str]) -> None:
        bind(path, self.root + path)
        for point in [path, *nested]:
            mounts.make_read_only(self.root + point)

    def _new_folder(self, store: str) -> str:
        self._layers += 1
        folder = os.path.join(store, str(self._layers))
        os.mkdir(folder)
        return folder


def _copy_attributes(source: str, copy: str) -> None:
    status = os.stat(source)
    os.chmod(copy, stat.S_IMODE(status.st_mode))
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
