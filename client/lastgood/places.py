"""Finds the innermost frame of the user's own code."""

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from lastgood.documents import Json

_OWN_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep
_DEMO_FOLDER = f"{_OWN_FOLDER}demo{os.sep}"  # it plays the user's script
_LIBRARY_FOLDERS = (_OWN_FOLDER, sysconfig.get_path("stdlib") + os.sep)
_LIBRARY_MARKS = ("/site-packages/", "/dist-packages/", "/torchinductor_")


class Place(NamedTuple):
    file: str
    line: int
    function: str

    def to_json(self) -> Json:
        return {**self._asdict(), "code": linecache.getline(self.file, self.line).strip()[:300]}


def is_own(file: str) -> bool:
    return file.startswith(_OWN_FOLDER) and not file.startswith(_DEMO_FOLDER)


def _main_package_folder() -> str | None:
    """An installed program's own code lies in site-packages too."""
    main = sys.modules["__main__"]
    file, package = getattr(main, "__file__", None), getattr(main, "__package__", None)
    if package:
        file = getattr(sys.modules.get(package.partition(".")[0]), "__file__", file)
    return os.path.dirname(file) + os.sep if file and "/site-packages/" in file else None


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    if file.startswith("<"):
        return file in ("<string>", "<stdin>")
    if file.startswith(_DEMO_FOLDER) or ((folder := _main_package_folder()) and file.startswith(folder)):
        return True
    torch_folder = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _OWN_FOLDER) + os.sep
    return not file.startswith((*_LIBRARY_FOLDERS, torch_folder)) and not any(mark in file for mark in _LIBRARY_MARKS)


def _first_of_user(frames: Iterable[tuple[FrameType, int]]) -> Place | None:
    for frame, line in frames:
        if is_users(frame.f_code.co_filename):
            return Place(os.path.abspath(frame.f_code.co_filename), line, frame.f_code.co_name)
    return None


def of_frame(frame: FrameType | None) -> Place | None:
    import traceback

    return _first_of_user(traceback.walk_stack(frame)) if frame else None


def here() -> Place | None:
    return of_frame(sys._getframe(1))


def of_error(error: BaseException) -> Place | None:
    import traceback

    return _first_of_user(reversed(list(traceback.walk_tb(error.__traceback__))))


def source_around(file: str, line: int, reach: int = 4) -> Json:
    first = max(1, line - reach)
    return {
        "first_line": first,
        "lines": [text.rstrip()[:300] for text in linecache.getlines(file)[first - 1 : line + reach]],
    }
