"""Keeps the user's source files as they were imported: by the time of a fault, they may have been edited."""

import contextlib
import functools
import linecache
import os
import sys
from collections.abc import Callable
from typing import Any

from lastgood.intercept.patch import Patch
from lastgood.system import frames

_MAX_BYTES, _MAX_FILES = 4 << 20, 1000

kept: dict[str, bytes] = {}  # by absolute path
_pins = False


def keep(path: object) -> None:
    if not isinstance(path, str) or not path.endswith(".py") or frames.is_library(path) or len(kept) >= _MAX_FILES:
        return
    with contextlib.suppress(OSError, ValueError):
        room, path = _MAX_BYTES - sum(map(len, list(kept.values()))), os.path.abspath(path)
        if path not in kept and os.path.isfile(path) and os.path.getsize(path) <= room:
            with open(path, "rb") as file:
                kept[path] = file.read(room)
            if _pins and (lines := linecache.getlines(path)):
                linecache.cache[path] = len(kept[path]), None, lines, path  # one without a time is never read again


def _path_stats(original: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """Wraps the call that begins every import of a source file. None of the file's code runs below it."""

    @functools.wraps(original)
    def path_stats(loader: Any, path: str) -> Any:
        keep(path)
        return original(loader, path)

    return path_stats


PATCHES = (Patch("importlib.machinery:SourceFileLoader.path_stats", _path_stats, "keeps the user's source files"),)


def pin() -> None:
    """Makes Python show each file's lines as they were imported, whatever becomes of it. For a replay."""
    global _pins
    _pins = True
    install()


def install() -> None:
    for word in sys.argv:  # the script, and one that it may run as a launcher does
        keep(word)
    for module in list(sys.modules.values()):
        if type(module) is type(sys):  # a lazy module would load at a look
            keep(vars(module).get("__file__"))
    for patch in PATCHES:
        patch.apply()
