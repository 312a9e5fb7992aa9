"""Replaces built-in functions everywhere that they have already been imported to."""

import functools
import io  # noqa: F401  Python 3.14 does not load it at start-up, and loaded later it would take the original `open`
import os
import sys
import types
from collections.abc import Callable
from typing import Any

# The originals stay reachable here, for the replacements and for the import system.
_UNTOUCHED = ("posix", "_io")
# Some Python versions keep os functions in these modules' classes, or in their methods' default arguments.
_CLASS_HOLDERS = ("pathlib", "glob", "tempfile")


class StandIn:
    """A replacement for a built-in function. Like that, it does not become a method in a class."""

    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._replacement = replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickled by name, so that a spawned worker gets its own.
        import pkgutil

        module = {"posix": "os", "_io": "io"}.get(self.__module__, self.__module__)
        return pkgutil.resolve_name, (f"{module}:{vars(self)['__name__']}",)


def replace_functions(replacements: dict[Any, Callable[..., Any]]) -> None:
    stand_ins = {id(original): StandIn(original, new) for original, new in replacements.items()}
    for name, module in list(sys.modules.items()):
        if name in _UNTOUCHED or not hasattr(module, "__dict__"):
            continue
        holders: list[Any] = [module]
        if name in _CLASS_HOLDERS:
            holders += [value for value in vars(module).values() if isinstance(value, type)]
        for holder in holders:
            for attribute, value in list(vars(holder).items()):
                function = value.__func__ if type(value) is staticmethod else value
                if id(function) in stand_ins:
                    setattr(holder, attribute, stand_ins[id(function)])
                elif holder is not module and type(function) is types.FunctionType and function.__defaults__:
                    function.__defaults__ = tuple(stand_ins.get(id(each), each) for each in function.__defaults__)
    for group in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        group.update([stand_ins[id(function)] for function in group if id(function) in stand_ins])
