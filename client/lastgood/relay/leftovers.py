"""Bounds what lies in the captures folder while no daemon takes it."""

import contextlib
import shutil
import time
from pathlib import Path

from lastgood import state
from lastgood.bundle import private_start
from lastgood.bundle.manifest import MANIFEST, Bundle
from lastgood.bundle.writer import PARTIAL_PREFIX
from lastgood.errors import LastgoodError
from lastgood.settings import Settings
from lastgood.system import locks

_JUST_MADE_SECONDS = 60  # a writer takes its lock right after it has made its folder
_STATE_SECONDS = 3600  # by then, each capture that wants it has its own link


def remove(capture: Path) -> None:
    with contextlib.suppress(OSError):
        (capture / MANIFEST).unlink()  # first, so that nobody lists the rest
    shutil.rmtree(capture, ignore_errors=True)


def prune(settings: Settings) -> None:
    """Removes what killed writers left, and the oldest captures beyond the store's limits. Held ones stay."""
    for folder in state.saved_states(settings.state_dir).glob("*/"):
        with contextlib.suppress(OSError):
            if folder.is_dir() and time.time() - folder.stat().st_mtime > _STATE_SECONDS:
                remove(folder)
    private_start.prune(settings.state_dir, settings.store_days)
    found = []
    for folder in state.captures(settings.state_dir).glob("*"):
        with contextlib.suppress(OSError, LastgoodError):
            age = time.time() - folder.stat().st_mtime
            if not folder.name.startswith(PARTIAL_PREFIX) and (folder / MANIFEST).exists():
                found.append((age, Bundle.open(folder).size, folder))
            elif age > _JUST_MADE_SECONDS and not locks.is_held(folder / state.CAPTURE_LOCK):
                remove(folder)
    total = 0
    for age, size, folder in sorted(found):
        total += size
        expired = 0 < settings.store_days * 86400 < age
        if (total > settings.store_limit or expired) and not locks.is_held(folder / state.CAPTURE_LOCK):
            remove(folder)
