"""Follows the cells that IPython runs, so that a replay can run them again."""

import functools
import linecache
import sys
from collections.abc import Callable
from typing import Any

from lastgood.intercept.boundary import boundary
from lastgood.steps.observer import Observer
from lastgood.system import frames
from lastgood.system.warnings import warn_once

_KEEP_NO_COMMAND = ("ZMQInteractiveShell", "TerminalInteractiveShell")  # people type into these


class _Cells:
    def __init__(self) -> None:
        self.sources: list[str] = []  # in the order in which they ran; the last may be running
        self.shell: Any = None
        self.after_fault: Callable[[], None] = lambda: None
        self.has_fault = False  # the recorder says so as the cell ends

    @property
    def are_the_program(self) -> bool:
        """Whether the cells are all of the program, so that starting the process again would not run them."""
        return any(kind.__name__ in _KEEP_NO_COMMAND for kind in type(self.shell).__mro__)

    def watch(self, shell: Any) -> None:
        self.shell, compiler = shell, shell.compile
        for number, source in enumerate(shell.history_manager.input_hist_raw[1:], 1):
            self.sources.append(source)
            self._name(compiler.get_code_name(source, shell.transform_cell(source), number))
        compiler.cache = functools.partial(self._compile, compiler.cache)
        shell.events.register("pre_run_cell", self._began)
        shell.events.register("post_run_cell", self._ended)

    def _name(self, file: str) -> None:
        frames.cell_names[file] = name = frames.CELL.format(len(self.sources))
        if file in linecache.cache:
            linecache.cache[name] = linecache.cache[file]

    def _compile(self, original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        self._name(file := original(*args, **kwargs))
        return file

    def _began(self, info: Any) -> None:
        self.sources.append(info.raw_cell)

    def _ended(self, result: Any) -> None:
        self.has_fault = False
        if error := getattr(result, "error_in_exec", None):
            boundary.giving_up(error)
        boundary.tell_ending(Observer.part_ended, error)
        if self.has_fault:
            self.after_fault()


ran = _Cells()


def _watch(shell: Any) -> None:
    if shell is not None and ran.shell is None:
        try:
            ran.watch(shell)
        except Exception as error:  # another release of IPython must not fail for it
            warn_once("cells", f"cannot follow this notebook's cells: {error!r}")


def watch_running_shell() -> None:
    if ipython := sys.modules.get("IPython"):
        _watch(ipython.get_ipython())


def new_shell(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def create(shell: Any, *args: Any, **kwargs: Any) -> None:
        original(shell, *args, **kwargs)
        _watch(shell)

    return create
