"""Taps on the ways in which Python ends a process."""

import atexit
import contextlib
import functools
import multiprocessing.process
import os
import sys
from collections.abc import Callable
from typing import Any


def install(failed: Callable[[BaseException], None], exiting: Callable[[], None]) -> None:
    """`failed` gets the exception that ends the script, possibly twice. Neither callback can change the exit."""
    hook, leave, leave_now = sys.excepthook, sys.exit, os._exit
    process: Any = multiprocessing.process.BaseProcess
    run = process.run

    def tell(callback: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            callback(*arguments)

    def excepthook(kind: Any, error: BaseException, trace: Any) -> None:
        tell(failed, error)
        hook(kind, error, trace)

    @functools.wraps(leave)
    def exit_(status: Any = None, /) -> Any:
        # mp.spawn, Hydra and many scripts log the error themselves, then exit.
        if status not in (None, 0) and (error := sys.exc_info()[1]) is not None:
            tell(failed, error)
        leave(status)

    @functools.wraps(leave_now)
    def exit_now(status: int) -> Any:
        if status and (error := sys.exc_info()[1]) is not None:
            tell(failed, error)
        tell(exiting)
        leave_now(status)

    @functools.wraps(run)
    def run_target(self: Any) -> None:
        try:
            run(self)
        except BaseException as error:
            if not isinstance(error, SystemExit):
                tell(failed, error)
            raise

    def at_exit() -> None:
        if (error := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):  # another excepthook took over
            tell(failed, error)
        tell(exiting)

    sys.excepthook, sys.exit, os._exit, process.run = excepthook, exit_, exit_now, run_target
    atexit.register(at_exit)
