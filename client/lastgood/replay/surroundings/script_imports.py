"""Finds the moment at which a script has imported its libraries, and has yet to run anything of its own."""

import ast
import builtins
import importlib.util
import itertools
import linecache
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from lastgood.system import frames

_import = builtins.__import__
_importing: list[FrameType] = []  # the user's frames that are in an import statement
_waiting: list[Callable[[], None]] = []


def _is_followed_by_import(file: str, line: int) -> bool:
    try:
        statements = ast.parse("".join(linecache.getlines(file))).body
    except (SyntaxError, ValueError):
        return False
    pairs = itertools.pairwise(statements)
    return any(one.lineno == line and {type(one), type(other)} <= {ast.Import, ast.ImportFrom} for one, other in pairs)


def _is_library(name: str) -> bool:
    package = name.partition(".")[0]
    spec = (
        getattr(sys.modules[package], "__spec__", None) if package in sys.modules else importlib.util.find_spec(package)
    )
    return spec is not None and spec.origin is not None and not (spec.has_location and frames.is_users(spec.origin))


def _go_on() -> None:
    if builtins.__import__ is _follow_import:
        builtins.__import__ = _import
    while _waiting:
        _waiting.pop()()


def _follow_import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    is_from_python = "__name__" in (globals or ())  # the interpreter's own imports, as for `-m`, have no frame
    if not is_from_python or not frames.is_users((caller := frames.caller()).file):
        return _import(name, globals, locals, fromlist, level)
    if caller.file == "<string>" and globals["__name__"] != "__main__":  # a library's generated code
        return _import(name, globals, locals, fromlist, level)
    if _waiting and (level or not _is_library(name)):
        _go_on()
    _importing.append(caller.live)
    is_last = True
    try:
        module = _import(name, globals, locals, fromlist, level)
        is_last = bool(_waiting) and not _is_followed_by_import(caller.file, caller.line)
        return module
    finally:
        _importing.pop()
        if _waiting and is_last:
            _go_on()


def follow() -> None:
    """Call it before the script starts."""
    builtins.__import__ = _follow_import


def when_done(callback: Callable[[], None]) -> None:
    """Calls it after the run of imports that the script is in, or at once if it is in none."""
    _waiting.append(callback)
    innermost = next((frame.live for frame in frames.stack() if frames.is_users(frame.file)), None)
    if _importing[-1:] != [innermost]:
        _go_on()
