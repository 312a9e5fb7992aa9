"""Hides the files that a job wrote while it trained, so that its replay does not resume from them.

A script that looks for such a file does not find it. One that opens a file without looking still can: a
configuration that was saved again is more likely than a checkpoint, which goes through `torch.load`.
"""

import contextlib
import errno
import functools
import math
import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lastgood.intercept.patch import Patch
from lastgood.isolation.patching import replace_functions

_NO_FILES = ("/proc/", "/sys/", "/dev/")
_MAX_LISTED = 20
_WRITTEN = {"open": 0, "os.mkdir": 0, "os.rename": 1, "os.link": 1, "os.symlink": 1}  # the path's place in each event


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, real: Any, shown: Iterator[Any]) -> None:
        self.close, self._shown = real.close, shown

    def __iter__(self) -> "_Entries":
        return self

    __enter__ = __iter__

    def __next__(self) -> Any:
        return next(self._shown)

    def __exit__(self, *_error: object) -> None:
        self.close()


class _View:
    def __init__(self, since: float, until: float, shown: list[str], log: Path) -> None:
        self.is_on = True
        self.spans, self._log = [(since, until)], log
        self._lstat, self._listdir = os.lstat, os.listdir
        self._shown = tuple(f"{folder}/" for folder in shown)
        self._needed = (f"{os.getcwd()}/", *self._shown)
        self._hidden: set[str] = set()
        self._made: set[str] = set()

    def _is_later(self, path: str) -> bool:
        """Whether a path was written in a hidden span. A folder was, if all that it holds was."""
        try:
            status = self._lstat(path)
            if not any(since < status.st_mtime <= until for since, until in self.spans) or path in self._made:
                return False
            if not stat.S_ISDIR(status.st_mode):
                return not path.endswith(".py")
            is_above = any(needed.startswith(path.rstrip("/") + "/") for needed in self._needed)
            return not is_above and all(self._is_later(os.path.join(path, name)) for name in self._listdir(path))
        except (OSError, ValueError):
            return False

    def hides(self, name: Any) -> bool:
        if not self.is_on or not isinstance(name, str | bytes | os.PathLike):
            return False
        path = os.path.abspath(os.fsdecode(name))
        is_no_file = path.startswith(_NO_FILES) and not path.startswith("/dev/shm/")
        if is_no_file or path.startswith(self._shown) or not self._is_later(path):
            return False
        if path not in self._hidden and len(self._hidden) < _MAX_LISTED:
            self._hidden.add(path)
            with contextlib.suppress(OSError), open(self._log, "ab") as log:
                log.write(os.fsencode(path) + b"\n")
        return True

    def note_own_write(self, event: str, args: tuple[Any, ...]) -> None:
        """An audit hook. Beside a job that still writes, a file's time does not tell whose it is."""
        path = args[_WRITTEN[event]] if event in _WRITTEN else None
        if isinstance(path, str | bytes | os.PathLike) and (event != "open" or args[2] & (os.O_WRONLY | os.O_RDWR)):
            self._made.add(os.path.abspath(os.fsdecode(path)))

    def looking_up(self, original: Callable[..., Any], keyword: str = "path") -> Callable[..., Any]:
        @functools.wraps(original)
        def look_up(*args: Any, **kwargs: Any) -> Any:
            path: Any = args[0] if args else kwargs.get(keyword)
            if kwargs.get("dir_fd") is None and self.hides(path):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
            return original(*args, **kwargs)

        return look_up

    def listing(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def listdir(path: Any = None) -> Any:
            names = original(path)
            if isinstance(path, int):
                return names
            return [name for name in names if not self.hides(os.path.join(path, name) if path else name)]

        return listdir

    def scanning(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def scandir(path: Any = None) -> Any:
            real = original(path)
            return real if isinstance(path, int) else _Entries(real, (e for e in real if not self.hides(e.path)))

        return scandir

    def making(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def mkdir(path: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("dir_fd") is None and self.hides(path):
                return self._made.add(os.path.abspath(os.fsdecode(path)))
            return original(path, *args, **kwargs)

        return mkdir


_views: list[_View] = []


def hide(since: float, until: float, shown: list[str], log: Path) -> None:
    """Hides the files written in that span. Each path that is kept from the script is added to `log`."""
    _views.append(view := _View(since, until, shown, log))
    if until == math.inf:
        sys.addaudithook(view.note_own_write)
    wrappers: dict[Any, Any] = {os.listdir: view.listing, os.scandir: view.scanning, os.mkdir: view.making}
    lookups = {original: view.looking_up(original) for original in (os.stat, os.lstat)}
    replace_functions(lookups | {original: wrap(original) for original, wrap in wrappers.items()})
    Patch("torch:load", lambda load: view.looking_up(load, "f"), "hides checkpoints", is_optional=True).apply()


def also_hide(spans: list[tuple[float, float]]) -> None:
    """Hides what earlier replays wrote too, for a fork that shares its files with them."""
    for view in _views:
        view.spans += spans


def show() -> None:
    """Shows all files again. A script that trains will not resume, and the job itself saw these files."""
    for view in _views:
        view.is_on = False
