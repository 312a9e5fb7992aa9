"""Python's file functions, rebuilt on the merged tree."""

import _io
import errno
import os
import posix
import stat
from collections.abc import Callable
from typing import Any

from lastgood.isolation.redirect.listing import DirEntry, Listing
from lastgood.isolation.redirect.tree import PathNode, Tree, failure

_READERS = ("stat", "statvfs", "getxattr", "listxattr")
_CHANGERS = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
_CREATORS = ("mkdir", "mkfifo", "mknod")


class FileCalls:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def replacements(self) -> dict[Any, Callable[..., Any]]:
        """What to call in place of each built-in function."""
        by_name: dict[str, Callable[..., Any]] = {
            **{name: self._reader(getattr(posix, name)) for name in _READERS},
            **{name: self._reader(getattr(posix, name), follow=False) for name in ("lstat", "readlink")},
            **{name: self._changer(getattr(posix, name)) for name in _CHANGERS},
            **{name: self._creator(getattr(posix, name)) for name in _CREATORS},
            **{name: getattr(self, name) for name in ("open", "listdir", "scandir", "chdir", "rmdir", "link")},
            "lchown": self._changer(posix.lchown, follow=False),
            "fchmod": lambda fd, mode: os.chmod(fd, mode),
            "fchown": lambda fd, uid, gid: os.chown(fd, uid, gid),
            "unlink": self.unlink,
            "remove": self.unlink,
            "rename": self.rename,
            "replace": self.rename,
        }
        replacements = {getattr(posix, name): _naming_the_path(call) for name, call in by_name.items()}
        self._opener = replacements[posix.open]
        return replacements | {
            posix.access: self.access,
            posix.symlink: self.symlink,
            posix.getcwd: self.getcwd,
            posix.getcwdb: lambda: os.fsencode(self.getcwd()),
            _io.open: self.open_file,
        }

    def find(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> PathNode:
        if isinstance(path, int):
            return self.tree.find(_path_of(path))
        name = os.fsdecode(path)
        if not name:
            raise failure(errno.ENOENT)
        if not name.startswith("/"):
            name = f"{posix.getcwd() if dir_fd is None else _path_of(dir_fd)}/{name}"
        return self.tree.find(name, follow=follow)

    def open_file(self, file: Any, *args: Any, **kwargs: Any) -> Any:
        # Through an opener the file keeps the name that the script gave it. The script's own calls os.open.
        if len(args) < 7 and kwargs.get("opener") is None:
            kwargs["opener"] = lambda path, flags: self._opener(path, flags, 0o666)
        return _io.open(file, *args, **kwargs)

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        node = self.find(path, dir_fd, follow=not (exclusive or flags & os.O_NOFOLLOW))
        if exclusive and node.mode:
            raise failure(errno.EEXIST)
        changes = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC) or (flags & os.O_CREAT and not node.mode)
        if not changes or stat.S_ISCHR(node.mode) or stat.S_ISFIFO(node.mode):
            return posix.open(self.tree.readable(node), flags, mode)
        return posix.open(self.tree.writable(node, keep_content=not flags & os.O_TRUNC), flags, mode)

    def access(self, path: Any, mode: int, *, dir_fd: int | None = None, **options: bool) -> bool:
        try:
            node = self.find(path, dir_fd, follow=options.get("follow_symlinks", True))
            return posix.access(self.tree.readable(node), mode, **options)
        except OSError:
            return False

    def listdir(self, path: Any = None) -> list[Any]:
        names = self.tree.names(self.find("." if path is None else path))
        return [os.fsencode(name) for name in names] if isinstance(path, bytes) else names

    def scandir(self, path: Any = None) -> Listing:
        path = "." if path is None else path
        folder = self.find(path)
        prefix = "" if isinstance(path, int) else os.fspath(path)
        return Listing([DirEntry(self.tree, folder, prefix, name) for name in self.tree.names(folder)])

    def getcwd(self) -> str:
        return self.tree.visible(posix.getcwd())

    def chdir(self, path: Any) -> None:
        posix.chdir(self.tree.readable(self.find(path)))

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        node = self.find(path, dir_fd, follow=False)
        if node.direct:
            return posix.unlink(node.path)
        if node.is_folder or not node.mode:
            raise failure(errno.EISDIR if node.mode else errno.ENOENT)
        self.tree.remove(node)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        node = self.find(path, dir_fd, follow=False)
        if node.direct:
            return posix.rmdir(node.path)
        if self.tree.names(node):
            raise failure(errno.ENOTEMPTY)
        self.tree.remove(node)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        source, target = self.find(src, src_dir_fd, follow=False), self.find(dst, dst_dir_fd, follow=False)
        if not source.mode:
            raise failure(errno.ENOENT)
        if source.path == target.path:
            return
        if target.mode and source.is_folder != target.is_folder:
            raise failure(errno.EISDIR if target.is_folder else errno.ENOTDIR)
        if source.is_folder and target.direct and not source.direct:
            raise failure(errno.EXDEV)  # outside the tree, nothing would merge it with the user's folder
        if target.is_folder:
            self.rmdir(target.path)
        origin, destination = (
            self.tree.writable(source),
            self.tree.writable(PathNode(target.path, target.parent, direct=target.direct)),
        )
        try:
            posix.rename(origin, destination)
        except OSError as error:
            # Scratch may be on another disk, and the first Landlock forbids moves between folders.
            if error.errno != errno.EXDEV or source.is_folder:
                raise
            import shutil

            shutil.copy2(source.path, target.path, follow_symlinks=False)
            posix.unlink(origin)
        self.tree.hide(source)

    def link(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None, **options: bool
    ) -> None:
        source = self.find(src, src_dir_fd, follow=options.get("follow_symlinks", True))
        posix.link(self.tree.writable(source), self._new(dst, dst_dir_fd), **options)

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        posix.symlink(src, _naming_the_path(self._new)(dst, dir_fd))

    def _new(self, path: Any, dir_fd: int | None) -> str:
        node = self.find(path, dir_fd, follow=False)
        if node.mode:
            raise failure(errno.EEXIST)
        return self.tree.writable(node)

    def _creator(self, original: Callable[..., None]) -> Callable[..., None]:
        def create(path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
            original(self._new(path, dir_fd), *args, **kwargs)

        return create

    def _reader(self, original: Callable[..., Any], follow: bool = True) -> Callable[..., Any]:
        def read(path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
            if isinstance(path, int):
                return original(path, *args, **kwargs)
            real = self.tree.readable(self.find(path, dir_fd, follow=kwargs.get("follow_symlinks", follow)))
            return original(os.fsencode(real) if isinstance(path, bytes) else real, *args, **kwargs)

        return read

    def _changer(self, original: Callable[..., None], follow: bool = True) -> Callable[..., None]:
        def change(path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
            # A descriptor that was opened for reading still leads to the user's file.
            if isinstance(path, int) and not (posix.fstat(path).st_nlink and _path_of(path).startswith("/")):
                return original(path, *args, **kwargs)
            node = self.find(path, dir_fd, follow=kwargs.get("follow_symlinks", follow))
            original(self.tree.writable(node), *args, **kwargs)

        return change


def _path_of(descriptor: int) -> str:
    return posix.readlink(f"/proc/self/fd/{descriptor}")


def _naming_the_path(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a call so that its errors name the script's path, and not one in scratch."""

    def named(*args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except OSError as error:
            if args:
                error.filename = os.fspath(args[0]) if isinstance(args[0], os.PathLike) else args[0]
            raise

    return named
