"""What `os.scandir` returns for a merged folder."""

import os
import posix
import stat
from collections.abc import Callable
from functools import cached_property
from typing import Any

from lastgood.isolation.redirect.tree import PathNode, Tree


class DirEntry:
    """Stands in for `os.DirEntry`, which cannot be subclassed or made."""

    def __init__(self, tree: Tree, folder: PathNode, prefix: Any, name: str) -> None:
        self._tree, self._folder, self._name = tree, folder, name
        self.name: Any = os.fsencode(name) if isinstance(prefix, bytes) else name
        self.path = os.path.join(prefix, self.name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return os.DirEntry  # shutil asks isinstance()

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return posix.lstat(self._tree.readable(self._resolved(follow_symlinks)))

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    @cached_property
    def _node(self) -> PathNode:
        return self._tree.child(self._folder, self._name)

    def _resolved(self, follow: bool) -> PathNode:
        return self._tree.find(self._node.path) if follow and stat.S_ISLNK(self._node.mode) else self._node

    def _is(self, kind: Callable[[int], bool], follow: bool) -> bool:
        try:
            return kind(self._resolved(follow).mode)
        except FileNotFoundError:
            return False


class Listing:
    def __init__(self, entries: list[DirEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "Listing":
        return self

    def __next__(self) -> DirEntry:
        return next(self._entries)

    def __enter__(self) -> "Listing":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
