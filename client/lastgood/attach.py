"""Waits for torch to be imported, then installs the hook, or the replay's player inside a replay."""

import contextlib
import os
import sys
from types import ModuleType
from typing import Any

from lastgood.errors import LastgoodError
from lastgood.intercept import seeds, sources
from lastgood.system import environment
from lastgood.system.imports import when_imported
from lastgood.system.warnings import write_line

_attached = False


_overrides: dict[str, Any] = {}


def _is_disabled() -> bool:
    return os.environ.get("LASTGOOD_DISABLE", "").strip().lower() in ("1", "true", "yes", "on")


def attach_at_startup() -> None:
    global _attached
    if environment.REPLAY in os.environ:
        from lastgood.isolation import forks
        from lastgood.isolation.inside import enter
        from lastgood.replay.surroundings import collector, inside, script_imports

        _attached = True
        collector.hold_back()
        enter()
        inside.enter()
        if task := inside.surroundings().task:
            from lastgood.replay.standins.pools import InlinePools

            InlinePools(task).install()
        if forks.are_wanted():
            script_imports.follow()
        when_imported("torch", _start_replay)
    elif environment.RUN in os.environ and not _is_disabled():
        _attach(by_watch=False)


def attach_by_request(overrides: dict[str, Any]) -> None:
    from lastgood import settings

    if environment.REPLAY in os.environ:
        from lastgood.replay.surroundings import inside

        return inside.watch_called()
    if _is_disabled():
        return
    for problem in settings.unknown_keys(overrides):
        write_line(problem)
    _overrides.update(overrides)
    with contextlib.suppress(LastgoodError):  # a later call may mend it; if none does, the first step warns
        if settings.load(_overrides).disable:
            return
    _attach(by_watch=True)


def _attach(by_watch: bool) -> None:
    global _attached
    if _attached:
        return
    _attached = True
    # Scripts change both as they start; a replay needs them as they were.
    cwd, variables = os.getcwd(), dict(os.environ)
    seeds.install()
    sources.install()

    def start_hook(_torch: ModuleType) -> None:
        try:
            from lastgood.hook.install import install

            sources.keep(sys.argv[0] if sys.argv else None)  # a spawned process learns its script late
            install(cwd, variables, _overrides, by_watch)
        except Exception as error:
            write_line(f"cannot attach, the job runs unwatched: {error!r}")

    when_imported("torch", start_hook)


def _start_replay(_torch: ModuleType) -> None:
    from lastgood.replay.start import start

    start()
