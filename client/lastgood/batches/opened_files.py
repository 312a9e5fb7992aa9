"""Sees which files dataset code opens, and can hand it another in place of one."""

import builtins
import contextlib
import functools
import io
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lastgood.system import frames

Function = Callable[..., Any]
_NOT_DATA = (".py", ".pyc", ".so")
_NATIVE_READERS = (("cv2", "imread"), ("torchvision.io.image", "read_file"))  # Python's audit does not see these

_listeners: list[Callable[[Any], None]] = []


@functools.cache
def _listen() -> None:
    """Installs the audit hook. Call it only when needed, since it cannot be removed."""
    sys.addaudithook(lambda event, args: _listeners[-1](args[0]) if _listeners and event == "open" else None)


@contextlib.contextmanager
def wrapped(module: Any, names: Iterable[str], call: Function) -> Iterator[None]:
    """Puts `call(name, original, ...)` in place of each function, also where it was imported by name."""
    originals = {name: getattr(module, name) for name in names if hasattr(module, name)}
    modules = [vars(each) for each in list(sys.modules.values()) if type(each) is type(sys)] if originals else []
    spaces = [space for space in modules if space is vars(module) or frames.is_users(str(space.get("__file__") or "<"))]
    changed = [(space, name) for space in spaces for name in originals if space.get(name) is originals[name]]
    for space, name in changed:
        space[name] = functools.partial(call, name, originals[name])
    try:
        yield
    finally:
        for space, name in changed:
            space[name] = originals[name]


def _path(value: Any) -> str | None:
    return os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else None


@contextlib.contextmanager
def seen(on_open: Callable[[str], None]) -> Iterator[None]:
    """The data files that this thread opens."""
    thread = threading.get_ident()

    def opening(value: Any) -> None:
        path = _path(value) if threading.get_ident() == thread else None
        if path and not path.endswith(_NOT_DATA) and ".pyc" not in path and frames.is_users(path):
            on_open(path)

    def read(_name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        opening(args[0] if args else kwargs.get("filename", kwargs.get("path")))
        return original(*args, **kwargs)

    _listen()
    with contextlib.ExitStack() as stack:
        for module, name in _NATIVE_READERS:
            stack.enter_context(wrapped(sys.modules.get(module), [name], read))
        _listeners.append(opening)
        stack.callback(_listeners.pop)
        yield


@contextlib.contextmanager
def swapped(path: str, other: str) -> Iterator[None]:
    """Makes the known readers open `other` in place of `path`. Only for replays."""

    def read(_name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        is_swapped = args and (given := _path(args[0])) and os.path.realpath(given) == os.path.realpath(path)
        return original(*((other, *args[1:]) if is_swapped else args), **kwargs)

    native = ((sys.modules.get(module), name) for module, name in _NATIVE_READERS)
    with contextlib.ExitStack() as stack:
        for module, name in ((builtins, "open"), (io, "open"), *native):
            stack.enter_context(wrapped(module, [name], read))
        yield
