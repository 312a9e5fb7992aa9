"""The part of isolation that runs in each of the command's Python processes."""

import errno
import json
import os
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lastgood.isolation import trackers
from lastgood.isolation.environment import SETTINGS
from lastgood.isolation.network_log import NetworkLog
from lastgood.isolation.patching import replace_functions
from lastgood.system import frames
from lastgood.system.memory import within_hard_limit

_entered = False


def enter() -> None:
    """Call before any of the user's code runs. Does nothing outside a `Sandbox`, or a second time."""
    global _entered
    if _entered or SETTINGS not in os.environ:
        return
    _entered = True
    settings = json.loads(os.environ[SETTINGS])
    trackers.overrule_script(settings["scratch"])
    resource.setrlimit = _within_isolation(resource.setrlimit)
    if not settings["network"]:
        from lastgood.isolation import offline

        offline.install(NetworkLog(Path(settings["exchange"])))
    if settings["mode"] == "redirect":
        from lastgood.isolation.redirect.install import install

        install(settings["scratch"], settings["direct"], settings["tmpdir"])
    else:
        replace_functions({rename: _copying_if_refused(rename) for rename in (os.rename, os.replace)})


def _within_isolation(set_limit: Callable[..., None]) -> Callable[..., None]:
    """Wraps `setrlimit`, so that a script which limits its own memory does not fail on the replay's lower bound."""

    def set_at_most(kind: int, limits: tuple[int, int], /) -> None:
        is_memory = kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)
        set_limit(kind, tuple(within_hard_limit(kind, limit) for limit in limits) if is_memory else limits)

    return set_at_most


def _copying_if_refused(rename: Callable[..., None]) -> Callable[..., None]:
    """Wraps a rename so that it copies. Unprivileged overlays refuse to rename a folder, or across their mounts."""

    def rename_or_copy(src: Any, dst: Any, **folders: int | None) -> None:
        try:
            rename(src, dst, **folders)
        except OSError as error:
            called_by_move = frames.caller(2).module == "shutil"  # which copies by itself
            if error.errno != errno.EXDEV or any(folders.values()) or called_by_move:
                raise
            import shutil

            if os.path.isdir(dst) and not os.path.islink(dst):
                os.rmdir(dst)  # fails, as a rename would, unless it is empty
            elif os.path.lexists(dst):
                os.unlink(dst)
            shutil.move(os.fsdecode(src), os.fsdecode(dst))

    return rename_or_copy
