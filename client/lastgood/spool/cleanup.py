"""Removes spools that nobody will come back for."""

import shutil
import time

from lastgood import documents, locks, processes
from lastgood.settings import Settings
from lastgood.spool import layout

_SETTING_UP_SECONDS = 60


def remove_stale(settings: Settings) -> None:
    for spool in layout.existing(settings):
        identity = documents.read_if_there(spool / layout.IDENTITY)
        try:
            in_use = (
                processes.is_alive(identity["pid"], identity["pid_started"]) or processes.is_run_alive(identity["run"])
                if identity
                else time.time() - spool.stat().st_mtime < _SETTING_UP_SECONDS
            )
        except (OSError, KeyError):
            continue
        if not in_use and not locks.is_held(spool / layout.RELAY_LOCK):
            shutil.rmtree(spool, ignore_errors=True)
