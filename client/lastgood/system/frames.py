"""Reads Python's frames: the only module that does. Nothing that a rank calls here changes one that still runs."""

import contextlib
import functools
import glob
import linecache
import os
import re
import signal
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from types import CodeType, FrameType, ModuleType, TracebackType
from typing import Any, NamedTuple

from lastgood.records.places import Excerpt, LibraryPlace, Place
from lastgood.system.environment import PACKAGE_FOLDER

_OWN_FOLDER = f"{PACKAGE_FOLDER}{os.sep}"
_DEMO_FOLDER = f"{_OWN_FOLDER}demo{os.sep}"  # it plays the user's script
_LIBRARY_FOLDERS = (_OWN_FOLDER, sysconfig.get_path("stdlib") + os.sep)
_LIBRARY_MARKS = ("/site-packages/", "/dist-packages/", "/torchinductor_")
_PROGRESS_BARS = ("tqdm.", "rich.", "fastprogress.")  # generators that never fetch ahead
_FUNCTION = 1  # CO_OPTIMIZED
_SCRIPT_FOLDERS = (sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"))  # of pip's commands
_PACKAGE = re.compile(r".*/(?:site|dist)-packages/(\w+)")
CELL = "<cell {}>"
LazyPlace = Callable[[], Place | None]

_installed: dict[str, set[str]] = {}
cell_names: dict[str, str] = {}  # by the file name that a notebook's kernel compiles a cell under


class Frame(NamedTuple):
    """A frame, and where it stood when it was looked at."""

    live: FrameType
    line: int
    instruction: int

    @property
    def file(self) -> str:
        return self.live.f_code.co_filename

    @property
    def function(self) -> str:
        return self.live.f_code.co_name

    @property
    def module(self) -> str:
        return self.live.f_globals.get("__name__") or ""


class ReplayFrame:
    """A running function, with its variables. Never for a rank: see `harmless_variable`."""

    def __init__(self, live: FrameType) -> None:
        self.live, self.code = live, live.f_code
        self.file, self.function = self.code.co_filename, self.code.co_name

    @property
    def line(self) -> int:
        return self.live.f_lineno

    @property
    def callers_file(self) -> str | None:
        return self.live.f_back.f_code.co_filename if self.live.f_back else None

    @property
    def variables(self) -> Mapping[str, Any]:
        return self.live.f_locals

    def value_of(self, name: str, default: object) -> Any:
        return self.live.f_locals.get(name, self.live.f_globals.get(name, default))

    def trace_lines(self, wanted: bool) -> None:
        self.live.f_trace_lines = wanted


class Call(NamedTuple):
    """One place in one run of a function. It keeps no frame alive."""

    frame_id: int
    code: CodeType
    instruction: int


def is_own(file: str) -> bool:
    return file.startswith(_OWN_FOLDER) and not file.startswith(_DEMO_FOLDER)


def _main_package_folder() -> str | None:
    """An installed program's own code lies in site-packages too."""
    main = sys.modules["__main__"]
    file, package = getattr(main, "__file__", None), getattr(main, "__package__", None)
    if package and package.startswith("joblib."):  # its worker's program
        return None
    if package:
        file = getattr(sys.modules.get(package.partition(".")[0]), "__file__", file)
    is_installed = file and ("/site-packages/" in file or _package_outside_site(file))
    return os.path.dirname(file) + os.sep if file and is_installed else None


def _torch_folder() -> str:
    return os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _OWN_FOLDER) + os.sep


def _installed_in(folder: str) -> set[str]:
    """The names of what pip has installed in a folder, as with `--target`."""
    if folder not in _installed:
        names = _installed[folder] = set()  # first, since a replay asks about each file that is listed
        for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
            with contextlib.suppress(OSError), open(record, errors="replace") as lines:
                names.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return _installed[folder]


def _package_outside_site(file: str) -> str | None:
    for folder in (os.path.abspath(entry) + os.sep for entry in sys.path if isinstance(entry, str)):
        if file.startswith(folder) and (top := file[len(folder) :].partition(os.sep)[0]) in _installed_in(folder):
            return top.removesuffix(".py")
    return None


def is_library(file: str) -> bool:
    """Whether a file is a library's, by its folder: no more can be told before the script has started."""
    if file.startswith((*_LIBRARY_FOLDERS, _torch_folder())):
        return not file.startswith(_DEMO_FOLDER)
    return any(mark in file for mark in _LIBRARY_MARKS) or _package_outside_site(file) is not None


def _is_generated(file: str) -> bool:
    """A library that writes code to a temporary file, as PyG does, names it after one of its own modules."""
    package, *rest = os.path.basename(file).split(".")
    owner = getattr(sys.modules.get(package), "__file__", None) if len(rest) > 1 and rest[-1] == "py" else None
    return bool(owner and any(mark in owner for mark in _LIBRARY_MARKS))


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    if file.startswith("<"):
        return file in ("<string>", "<stdin>") or file.startswith(("<cell ", "<ipython-input-"))
    if os.path.dirname(file) in _SCRIPT_FOLDERS and not file.endswith(".py"):
        return False
    if (folder := _main_package_folder()) and file.startswith(folder):
        return True
    return not is_library(file) and not _is_generated(file)


def is_users_module(module: object) -> bool:
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return isinstance(file, str) and is_users(file)


def stack() -> Iterator[Frame]:
    """The caller's frames, from the innermost out."""
    return _outward(sys._getframe(1))


def _outward(frame: FrameType | None) -> Iterator[Frame]:
    while frame is not None:
        yield Frame(frame, frame.f_lineno, frame.f_lasti)
        frame = frame.f_back


def running_code() -> Iterator[CodeType]:
    """The code of each frame on the stack. Several times cheaper than `stack`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame.f_code
        frame = frame.f_back


def owners_in_replay(method: str) -> Iterator[object]:
    """The `self` of each running method of this name, from the innermost out. Never for a rank, like `ReplayFrame`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == method:
            yield frame.f_locals.get("self")
        frame = frame.f_back


def caller(depth: int = 1) -> Frame:
    """The caller of the function that asks; at `depth` 2, that caller's own."""
    return next(_outward(sys._getframe(depth + 1)))


def called_from(*packages: str) -> bool:
    """Whether the function that asks was itself called by code in one of `packages`."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in packages


def raised_through(error: BaseException) -> list[Frame]:
    """The frames that an error has passed through, from the innermost out."""
    found, link = [], error.__traceback__
    while link is not None:
        found.append(Frame(link.tb_frame, link.tb_lineno, link.tb_lasti))
        link = link.tb_next
    return found[::-1]


def callers() -> Iterator[Frame]:
    """The frames that called into lastgood, from the innermost out."""
    return (frame for frame in stack() if not is_own(frame.file))


def place_at(file: str, line: int, function: str) -> Place:
    file = file if file.startswith("<") else os.path.abspath(file)
    code = linecache.getline(file, line).strip()[:300]
    return Place(file=cell_names.get(file, file), line=line, function=function, code=code)


@functools.lru_cache(maxsize=4096)
def _package_of(file: str) -> str | None:
    """The library that a file belongs to. None for torch, and for lastgood itself."""
    if file.startswith((_OWN_FOLDER, _torch_folder())):
        return None
    return match[1] if (match := _PACKAGE.match(file)) else _package_outside_site(file)


def first_of_user(places: Iterable[tuple[str, int, str]]) -> Place | None:
    """The user's first place among files, lines and functions, which go from the innermost out."""
    inner = None
    for file, line, function in places:
        if function in ("__torch_dispatch__", "__torch_function__"):  # a mode only passes the call on
            continue
        if is_users(file):
            return replace(place_at(file, line, function), inner=inner)
        if inner is None and (package := _package_of(file)):
            inner = LibraryPlace(package=package, file=file, line=line, function=function)
    return Place(inner=inner) if inner else None


def here() -> Place | None:
    return first_of_user((frame.file, frame.line, frame.function) for frame in stack())


def follow_lines(running: list[FrameType], after_line: Callable[[LazyPlace], None]) -> None:
    """Tells of the end of each line of the user's, and of these frames. Never for a rank, like `ReplayFrame`."""
    last: list[Frame] = []

    def place() -> Place | None:
        return first_of_user((frame.file, frame.line, frame.function) for frame in last)

    def trace(live: FrameType, event: str, _argument: object) -> Any:
        if event == "call":
            return trace if is_users(live.f_code.co_filename) else None
        after_line(place)
        last[:] = _outward(live.f_back if event == "return" else live)
        return trace

    for live in running:
        live.f_trace = trace
    sys.settrace(trace)


def release_variables(error: BaseException) -> None:
    """Frees the variables of the functions that an error has ended. Its traceback would keep their tensors."""
    traceback.clear_frames(error.__traceback__)


def traceback_to_user(frames: list[Frame]) -> TracebackType | None:
    """A traceback for a debugger. It ends at the innermost of the user's frames, if there is one."""
    trace = None
    for frame in frames[next((at for at, frame in enumerate(frames) if is_users(frame.file)), 0) :]:
        trace = TracebackType(trace, frame.live, frame.instruction, frame.line)
    return trace


def source_around(place: Place, reach: int = 4) -> Excerpt | None:
    if not (place.file and place.line):
        return None
    first = max(1, place.line - reach)
    lines = linecache.getlines(place.file)[first - 1 : place.line + reach]
    return Excerpt(first_line=first, lines=[text.rstrip()[:300] for text in lines])


def harmless_variable(frame: Frame, name: str) -> Any:
    """A frame's variable. None in a function before Python 3.13, where reading one rewrites its `locals()`."""
    is_readable = sys.version_info >= (3, 13) or not frame.live.f_code.co_flags & _FUNCTION
    return frame.live.f_locals.get(name) if is_readable else None


def variables_of_pool_loop(frame: Frame) -> Mapping[str, Any]:
    """The variables of a process pool's own loop. It never calls `locals()`, so reading them changes nothing."""
    return frame.live.f_locals


def passed_through(error: BaseException, functions: Iterable[Callable[..., Any]]) -> bool:
    codes = {id(getattr(function, "__code__", None)) for function in functions}
    return any(id(frame.live.f_code) in codes for frame in raised_through(error))


def raised_by_signal_handler(error: BaseException) -> bool:
    """Whether the error is from a script's signal handler, which runs in whatever frame is current."""
    handlers: list[Any] = [handler for handler in map(signal.getsignal, signal.valid_signals()) if callable(handler)]
    handlers = [handler.func if isinstance(handler, functools.partial) else handler for handler in handlers]
    return passed_through(error, [*handlers, *(type(handler).__call__ for handler in handlers)])


def calls(frames: Iterable[Frame]) -> list[Call]:
    return [Call(id(frame.live), frame.live.f_code, frame.instruction) for frame in frames]


def fetching_call() -> list[Call]:
    """Where the script, or its framework, asks for the batch that is being fetched; empty if no frame does."""
    return calls(frame for frame in callers() if not frame.module.startswith(_PROGRESS_BARS))[:1]


def is_running(call: Call) -> bool:
    return any(other[:2] == call[:2] for other in calls(stack()))


def has_come_round(began: list[Call], now: list[Call]) -> bool:
    """Whether a loop has started over. The innermost function that both pass through at different points decides."""
    then = {id(call.code): call.instruction for call in began}  # hashing code would read all of it
    for _, code, instruction in now:
        is_wrapper = is_own(code.co_filename) or code.co_filename.startswith(_torch_folder())  # they say nothing
        if then.get(id(code), instruction) != instruction and not is_wrapper:
            return instruction < then[id(code)]
    return False
