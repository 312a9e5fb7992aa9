"""What `lastgood run` does for `--archive` and `--notify`, and for Kubernetes' termination log.

An embedded daemon fills the outboxes itself. A standing one may be another user's, with other settings and without
this user's credentials, so then `lastgood run` follows its job's incidents there.
"""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from lastgood.archive import urls
from lastgood.errors import LastgoodError
from lastgood.records.incidents import Incident
from lastgood.redaction.redactor import Redactor
from lastgood.settings import Settings
from lastgood.spool import cleanup, layout
from lastgood.system.text import job_label
from lastgood_daemon.server.dispatch import Dispatcher
from lastgood_daemon.store import outbox

if TYPE_CHECKING:
    from lastgood_daemon.readers.remote import RemoteReader

_QUIET_SECONDS = 10  # between two looks at a standing daemon, while no relay has a fault
_TERMINATION_BYTES = 3000  # the kubelet reads the last 4096

log = logging.getLogger(__name__)


class Sending:
    def __init__(self, settings: Settings, run: str, warn: Callable[[str], None]) -> None:
        self.has_job_ended = False
        self.own: set[str] = set()  # the incidents of this run, and those that it has found
        self._settings, self._run, self._owner = settings, run, f"uid:{os.getuid()}"
        self._boxes, self._started = outbox.outboxes(settings), time.time()
        self._dispatcher = Dispatcher(settings, warn, lambda: self.has_job_ended)
        self._jobs: set[str] = set()
        self._seen: dict[str, tuple[str, bool]] = {}  # each incident's checksum, and whether it was final
        self._stopped = threading.Event()
        self._follower = threading.Thread(target=self._follow, daemon=True)
        if self._boxes and settings.daemon:
            self._follower.start()

    def post(self, incident: Incident, daemon: str | None) -> None:
        """Puts an incident in the outboxes. `daemon` is the standing one that holds it."""
        self.own.add(incident.id)
        outbox.post(self._boxes, self._owner, incident, daemon)

    def _follow(self) -> None:
        from lastgood_daemon.readers.remote import RemoteReader

        daemon, looked, took = None, time.monotonic(), 0.0
        while True:
            is_last = self._stopped.wait(0.5)
            spools = layout.existing(self._settings, self._run)
            self._jobs |= {job_label(rank.job) for rank in map(cleanup.identity_of, spools) if rank}
            has_fault = any((spool / layout.RELAY_STATE).exists() for spool in spools)
            if is_last or time.monotonic() - looked > max(20 * took, 0 if has_fault else _QUIET_SECONDS):
                began = time.monotonic()
                try:
                    self._look(daemon := daemon or RemoteReader(self._settings.daemon[0], self._settings))
                except (LastgoodError, OSError) as error:  # the relays tell of a daemon that is down
                    log.debug("cannot follow the job's incidents: %s", error)
                looked = time.monotonic()
                took = min(looked - began, 1)
            if is_last:
                return

    def _look(self, daemon: "RemoteReader") -> None:
        listed = (summary for job in self._jobs for summary in daemon.summaries(job))
        ids = {
            summary.id for summary in listed if summary.time >= self._started and summary.host == socket.gethostname()
        }
        for gone in set(self._seen) - ids:
            if not self._seen.pop(gone)[1]:  # a final one was only pruned
                outbox.withdraw(self._boxes, self._owner, gone)
        for bundle in map(daemon.open, ids):
            if self._seen.get(bundle.id) != (version := (bundle.manifest["checksum"], bundle.incident.final)):
                self.post(bundle.incident, daemon.address)
                self._seen[bundle.id] = version

    def finish(self, goes_on: Callable[[], bool], show: Callable[[str], None]) -> list[str]:
        """Returns what could not be sent, in words."""
        self._stopped.set()
        if self._follower.is_alive() and self._seen:
            self._follower.join(2)
        return self._dispatcher.finish(goes_on, show, self.own)


def write_termination_log(incident: Incident, settings: Settings) -> None:
    """The kubelet makes the file, and shows it in the pod's status. What the script has put there stays."""
    from lastgood_daemon.report import brief

    is_chosen = settings.termination_log != Settings().termination_log
    if is_chosen or settings.termination_log.exists():
        command = urls.pull_command(incident.id, settings.archive) if settings.archive else None
        text = brief.compose(Redactor([], os.environ).document(incident), command)
        with contextlib.suppress(OSError), open(settings.termination_log, "ab") as file:
            file.write(b"\n" * bool(file.tell()) + text.encode()[:_TERMINATION_BYTES].decode(errors="ignore").encode())
