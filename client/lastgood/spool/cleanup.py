"""Removes spools that nobody will come back for, once their evidence is sealed."""

import contextlib
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from lastgood.records.spool import Identity
from lastgood.settings import Settings
from lastgood.spool import layout
from lastgood.system import documents, environment, locks, processes

CANCELLED = "cancelled"  # in a spool: its job has been told to end, so a SIGKILL that follows is no fault
_SETTING_UP_SECONDS = 60
_SEALING_SECONDS = 600
_SALVAGE = "import sys; sys.path[0] = sys.argv[1]; from lastgood.relay.salvage import main; main(*sys.argv[2:])"


def remove(spool: Path) -> None:
    """Removes a spool. The remover may die halfway, so the order matters.

    The identity goes first, or a new relay would take what is left for a killed rank's spool.
    The lock goes last, or what is left would look like a spool that is being set up.
    """
    with contextlib.suppress(OSError):
        (spool / layout.IDENTITY).unlink(missing_ok=True)
        for path in spool.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != layout.RELAY_LOCK:
                path.unlink(missing_ok=True)
    shutil.rmtree(spool, ignore_errors=True)


def identity_of(spool: Path) -> Identity | None:
    return documents.load(Identity, spool / layout.IDENTITY)


def _is_in_use(spool: Path, ended_run: str | None) -> bool:
    had_relay = (spool / layout.RELAY_LOCK).exists()  # it is created after the identity
    if rank := identity_of(spool):
        return processes.is_alive(rank.pid, rank.pid_started) or (
            rank.run != ended_run and processes.is_run_alive(rank.run)
        )
    return not had_relay and time.time() - spool.stat().st_mtime < _SETTING_UP_SECONDS


def _seal(spools: list[Path], settings: Settings) -> bool:
    """Seals the spools' evidence. Returns False if they should be tried again."""
    places = (environment.PACKAGE_FOLDER.parent, settings.state_dir, *spools)
    quiet = subprocess.DEVNULL
    try:
        command = [sys.executable, "-c", _SALVAGE, *map(str, places)]
        ended = subprocess.run(
            command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=_SEALING_SECONDS, start_new_session=True
        )
    except subprocess.TimeoutExpired:
        return True
    except OSError:
        return False
    return ended.returncode not in (-signal.SIGTERM, -signal.SIGKILL)


def remove_stale(settings: Settings, ended_run: str | None = None) -> None:
    """Seals and removes the spools of dead ranks. That can take as long as a copy of the weights."""
    stale = []
    for spool in layout.existing(settings):
        with contextlib.suppress(OSError):
            if not _is_in_use(spool, ended_run) and not locks.is_held(spool / layout.RELAY_LOCK):
                stale.append(spool)
    left = [spool for spool in stale if (rank := identity_of(spool)) and not (ended_run and rank.run == ended_run)]
    is_sealed = not left or _seal(left, settings)
    for spool in stale:
        if is_sealed or spool not in left:
            remove(spool)
