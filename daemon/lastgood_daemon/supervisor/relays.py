"""Restarts and stops the relays of a run's dead ranks. A live rank looks after its own."""

import contextlib
import time
from collections import Counter
from pathlib import Path

from lastgood.records.spool import EarlyReports
from lastgood.settings import Settings
from lastgood.spool import cleanup, layout
from lastgood.spool.relay_process import FrozenWatch, start_relay
from lastgood.system import documents, locks, processes

_MAX_STARTS = 3
_SEAL_SECONDS, _LEAVE_SECONDS = 15, 10


class Relays:
    def __init__(self, settings: Settings, run: str) -> None:
        self._settings, self._run = settings, run
        self._starts: Counter[Path] = Counter()
        self._watches: dict[Path, FrozenWatch] = {}

    def spools(self, *, alive: bool) -> list[Path]:
        ranks = {spool: cleanup.identity_of(spool) for spool in layout.existing(self._settings, self._run)}
        return [spool for spool, r in ranks.items() if r and processes.is_alive(r.pid, r.pid_started) == alive]

    def warnings(self) -> list[str]:
        paths = (spool / layout.RELAY_WARNING for spool in layout.existing(self._settings, self._run))
        return [warning["message"] for warning in map(documents.read_if_there, paths) if "message" in warning]

    def early_reports(self) -> dict[str, str]:
        paths = (spool / layout.EARLY_REPORTS for spool in layout.existing(self._settings, self._run))
        loaded = filter(None, (documents.load(EarlyReports, path) for path in paths))
        return {name: report for each in loaded for name, report in each.by_incident.items()}

    def revive(self) -> list[Path]:
        """Restarts relays that died with their ranks, whose evidence still lies in the spool."""
        spools = self.spools(alive=False)
        self._watches = {spool: self._watches.get(spool) or FrozenWatch(spool) for spool in spools}
        for spool, watch in self._watches.items():
            watch.look()
            with contextlib.suppress(OSError):  # its relay has just finished, and is removing it
                abandoned = not locks.is_held(spool / layout.RELAY_LOCK) and (spool / layout.IDENTITY).exists()
                if abandoned and self._starts[spool] < _MAX_STARTS and (relay := start_relay(spool)):
                    self._starts[spool] += 1
                    relay.wait()
        return spools

    def note_cancelled(self) -> None:
        for spool in layout.existing(self._settings, self._run):
            with contextlib.suppress(OSError):
                (spool / cleanup.CANCELLED).touch()

    def wait(self, seconds: float = _LEAVE_SECONDS) -> None:
        """Waits until the relays have left."""
        deadline, looked = time.monotonic() + seconds, time.monotonic()
        while self.spools(alive=False) and time.monotonic() < deadline:
            time.sleep(0.02)
            if time.monotonic() - looked > 0.5:
                looked = time.monotonic()
                if not any(locks.is_held(spool / layout.RELAY_LOCK) for spool in self.revive()):
                    return

    def stop(self) -> None:
        """Tells the relays to leave at once, with their captures on disk if no daemon took them."""
        for spool in self.revive():
            with contextlib.suppress(OSError):
                (spool / layout.RELAY_STOP).touch()
        self.wait(_SEAL_SECONDS)
