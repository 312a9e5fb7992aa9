"""Wrappers for the ways in which Python ends a process."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from lastgood.intercept.boundary import boundary
from lastgood.steps.observer import Observer
from lastgood.system import pools

Function = Callable[..., Any]


def _fail(error: BaseException | None) -> None:
    boundary.giving_up(error)
    if error is not None:
        boundary.tell_ending(Observer.failed, error)


def _leaving(status: object) -> None:
    """Treats a failing exit as the error in hand. mp.spawn, Hydra and many scripts log it themselves, then exit."""
    if status is not None and not (isinstance(status, int) and status == 0):
        _fail(sys.exc_info()[1])


def excepthook(original: Function) -> Function:
    def hook(kind: Any, error: BaseException, trace: Any) -> None:
        _fail(error)
        original(kind, error, trace)

    return hook


def exit_(original: Function) -> Function:
    @functools.wraps(original)
    def leave(status: object = None, /) -> None:
        _leaving(status)
        original(status)

    return leave


def quit_(original: Function) -> Function:
    @functools.wraps(original)
    def leave(self: object, code: object = None) -> None:
        _leaving(code)
        original(self, code)

    return leave


def exit_now(original: Function) -> Function:
    @functools.wraps(original)
    def leave(status: int) -> None:
        _leaving(status)
        boundary.tell_ending(Observer.exiting)
        original(status)

    return leave


def run_process(original: Function) -> Function:
    @functools.wraps(original)
    def run(self: object) -> None:
        try:
            original(self)
        except BaseException as error:
            if not isinstance(error, SystemExit):
                _fail(error)
            raise

    return run


def task_error(original: Function) -> Function:
    """Wraps the class in which a pool's worker sends a task's error to the script."""

    @functools.wraps(original)
    def create(self: object, error: BaseException, *args: Any, **kwargs: Any) -> None:
        if pools.current_task():  # first, since the original drops the error's traceback
            boundary.giving_up(error)
            boundary.tell_ending(Observer.part_ended, error)
        original(self, error, *args, **kwargs)

    return create


def at_exit() -> None:
    if (error := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):  # another excepthook took over
        _fail(error)
    boundary.tell_ending(Observer.exiting)
