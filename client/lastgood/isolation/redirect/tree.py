"""The merged view of the user's files and the changes in scratch.

A change to /a/b lives at UPPER/a/b. A folder there that stands for one of the user's holds a link to it,
and a list of the names deleted from it. Both move with the folder, so renaming a dataset copies nothing.
This module calls `posix`, which keeps the original functions.
"""

import _io
import contextlib
import errno
import os
import posix
import stat
from typing import NamedTuple

_LOWER_LINK, _DELETED = ".lastgood-lower", ".lastgood-deleted"
_MAX_LINKS = 40


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class PathNode(NamedTuple):
    path: str
    """As the script sees it, without links. The root is the empty string."""
    parent: "PathNode | None"
    mode: int = 0
    """0 if it does not exist."""
    copied: bool = False
    """Whether it is in scratch."""
    lower: str | None = None
    """The user's file or folder that shows through here."""
    direct: bool = False
    """Whether it is in a place that is really written."""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Tree:
    def __init__(self, upper: str, direct: list[str]) -> None:
        self._upper = upper
        self._direct = {"/dev", "/proc", "/sys", *direct}
        self._root = PathNode("", None, stat.S_IFDIR, copied=True, lower="")
        with contextlib.suppress(FileExistsError):
            posix.mkdir(upper)

    def visible(self, real: str) -> str:
        """The script's name for a real path."""
        return real[len(self._upper) :] or "/" if f"{real}/".startswith(f"{self._upper}/") else real

    def find(self, path: str, *, follow: bool = True) -> PathNode:
        """Resolves an absolute path. Only its last part may be missing."""
        node, links = self._root, 0
        names = self.visible(path).split("/")[::-1]
        while names:
            name = names.pop()
            if not name:
                continue
            if not node.is_folder:
                raise failure(errno.ENOTDIR if node.mode else errno.ENOENT)
            if name in (".", ".."):
                node = node if name == "." else node.parent or node
                continue
            child = self.child(node, name)
            if stat.S_ISLNK(child.mode) and (follow or names):
                target = posix.readlink(self.readable(child))
                if child.path.startswith("/proc/") and "/fd/" in child.path and not any(names):
                    return child  # an open file or pipe, which only the kernel can follow
                if (links := links + 1) > _MAX_LINKS:
                    raise failure(errno.ELOOP)
                names += self.visible(target).split("/")[::-1]
                node = self._root if target.startswith("/") else node
            else:
                node = child
        return node

    def child(self, folder: PathNode, name: str) -> PathNode:
        path = f"{folder.path}/{name}"
        if path in self._direct or (folder.direct and path != "/dev/shm"):
            return PathNode(path, folder, _mode(path), lower=path, direct=True)
        upper = self._upper + path
        if (folder.copied or folder.direct) and (mode := _mode(upper)):
            link = f"{upper}/{_LOWER_LINK}"
            merged = stat.S_ISDIR(mode) and _mode(link)
            return PathNode(path, folder, mode, copied=True, lower=posix.readlink(link) if merged else None)
        if folder.lower is None or (folder.copied and _mode(f"{self._upper}{folder.path}/{_DELETED}/{name}")):
            return PathNode(path, folder)
        lower = f"{folder.lower}/{name}"
        mode = _mode(lower)
        return PathNode(path, folder, mode, lower=lower if mode else None)

    def names(self, folder: PathNode) -> list[str]:
        if not folder.is_folder:
            raise failure(errno.ENOTDIR if folder.mode else errno.ENOENT)
        names = [] if folder.lower is None else posix.listdir(folder.lower or "/")
        if not folder.copied:
            return names
        upper = self._upper + folder.path
        added = posix.listdir(upper)
        deleted = set(posix.listdir(f"{upper}/{_DELETED}")) if _DELETED in added else set()
        merged = dict.fromkeys([name for name in names if name not in deleted] + added)
        return [name for name in merged if not name.startswith((_LOWER_LINK, _DELETED))]

    def readable(self, node: PathNode) -> str:
        """The real path to read. A folder's path always leads back to its node through `visible`."""
        if node.direct:
            return node.path
        if not node.mode:
            raise failure(errno.ENOENT)
        if node.is_folder:
            return node.path or "/" if node.lower == node.path else self.writable(node)
        return node.lower or self._upper + node.path

    def writable(self, node: PathNode, *, keep_content: bool = True) -> str:
        """The real path to change or create, with the user's file copied there first."""
        if node.direct:
            return node.path
        upper = self._upper + node.path
        if node.copied or node.parent is None:
            return upper
        self._copy_folder(node.parent)
        if node.is_folder:
            self._copy_folder(node)
        elif node.lower is not None:
            _copy_file(node.lower, upper, node.mode, keep_content)
        return upper

    def missing(self, name: str) -> str:
        """A real path that ends in `name`, and can be neither read nor created."""
        return f"{self._upper}-missing/{os.path.normpath('/' + name).lstrip('/')}"

    def remove(self, node: PathNode) -> None:
        """Removes a file, or a folder that looks empty."""
        self.hide(node)
        upper = self._upper + node.path
        if node.is_folder and _mode(upper):
            _remove_bookkeeping(upper)
            posix.rmdir(upper)
        elif node.copied:
            posix.unlink(upper)

    def hide(self, node: PathNode) -> None:
        """Stops the user's file of this name from showing through."""
        folder, name = node.parent, node.path.rpartition("/")[2]
        if folder is not None and folder.lower is not None and not node.direct and _mode(f"{folder.lower}/{name}"):
            self._copy_folder(folder)
            deleted = f"{self._upper}{folder.path}/{_DELETED}"
            with contextlib.suppress(FileExistsError):
                posix.mkdir(deleted)
            posix.close(posix.open(f"{deleted}/{name}", os.O_CREAT | os.O_WRONLY, 0o600))

    def _copy_folder(self, node: PathNode) -> None:
        upper = self._upper + node.path
        if node.copied or node.parent is None or _mode(upper):
            return
        self._copy_folder(node.parent)
        # Made under another name, so that no other process sees it without its link.
        draft = _draft_beside(upper)
        posix.mkdir(draft, stat.S_IMODE(node.mode) | 0o700)
        posix.symlink(node.lower or node.path, f"{draft}/{_LOWER_LINK}")
        try:
            posix.rename(draft, upper)
        except OSError:  # another process was first
            _remove_bookkeeping(draft)
            posix.rmdir(draft)


def _mode(path: str) -> int:
    try:
        return posix.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _draft_beside(path: str) -> str:
    return f"{os.path.dirname(path)}/{_LOWER_LINK}-{os.urandom(8).hex()}"


def _copy_file(source: str, target: str, mode: int, keep_content: bool) -> None:
    if stat.S_ISLNK(mode):
        posix.symlink(posix.readlink(source), target)
        return
    draft = _draft_beside(target)
    with _io.FileIO(draft, "w") as copy:
        if keep_content and stat.S_ISREG(mode):
            with _io.FileIO(source) as original:
                while posix.sendfile(copy.fileno(), original.fileno(), None, 1 << 30):
                    pass
    status = posix.stat(source)
    posix.chmod(draft, stat.S_IMODE(mode))
    posix.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
    with contextlib.suppress(FileExistsError):  # unlike a rename, this keeps a copy that another process made
        posix.link(draft, target)
    posix.unlink(draft)


def _remove_bookkeeping(folder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        posix.unlink(f"{folder}/{_LOWER_LINK}")
    with contextlib.suppress(FileNotFoundError):
        for name in posix.listdir(f"{folder}/{_DELETED}"):
            posix.unlink(f"{folder}/{_DELETED}/{name}")
        posix.rmdir(f"{folder}/{_DELETED}")
