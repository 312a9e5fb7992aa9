"""What `lastgood run` does beside the job and after it. No error here may change the job or its exit status."""

import contextlib
import functools
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lastgood import state
from lastgood.errors import LastgoodError
from lastgood.faults.logs.scanner import LogScanner
from lastgood.records.captures import Finding, JobEnd
from lastgood.records.codec import from_json, to_json
from lastgood.records.incidents import Incident
from lastgood.redaction.redactor import Redactor
from lastgood.settings import Settings
from lastgood.spool import cleanup
from lastgood.system.text import printable
from lastgood_daemon.server.dispatch import GRACE_SECONDS
from lastgood_daemon.supervisor.embedded_daemon import EmbeddedDaemon
from lastgood_daemon.supervisor.job import CANCELLING, Job
from lastgood_daemon.supervisor.relays import Relays
from lastgood_daemon.supervisor.sending import Sending, write_termination_log
from lastgood_daemon.terminal import ProgressLine, say, write

if TYPE_CHECKING:
    from lastgood_daemon.readers.remote import RemoteReader

_TAIL_BYTES = 64 << 10
_STANDING_CONNECT_SECONDS, _EMBEDDED_CONNECT_SECONDS = 3, 15
_LAST_RANKS_SECONDS = 5
_LAST_CHANCE_SECONDS = 10  # for the archive, if the job has used up its time after SIGTERM and is still here


class Watcher:
    def __init__(self, settings: Settings, run: str, command: list[str], job: Job) -> None:
        self._settings, self._run, self._command, self._job = settings, run, command, job
        self._signals_at_end = 0
        self._scanner = LogScanner()
        self._tail = bytearray()
        self._warned: set[str] = set()
        self._has_reported = False
        self._daemon, self._relays = EmbeddedDaemon(settings, run), Relays(settings, run)
        self._address = next(iter(settings.daemon), f"unix:{self._daemon.socket}")
        self._sending = Sending(settings, run, functools.partial(self.warn, "sending"))
        self.poll_helpers()
        self._salvage = threading.Thread(target=self._recover_leftovers, daemon=True)
        self._salvage.start()

    def _recover_leftovers(self) -> None:
        """Takes up the evidence of earlier jobs, which were killed whole or found no daemon."""

        def post(incident: Incident, daemon: str | None) -> None:
            self._post(incident, daemon)
            self.warn("leftover", f"an earlier job has left incident {incident.id}; see `lastgood list`")

        with self._fail_open():
            cleanup.remove_stale(self._settings)
            if any(state.captures(self._settings.state_dir).glob("[0-9]*")):
                from lastgood_daemon.readers.remote import RemoteReader
                from lastgood_daemon.supervisor import job_end

                daemon = RemoteReader(self._address, self._settings)
                answers = daemon.answers(
                    _STANDING_CONNECT_SECONDS if self._settings.daemon else _EMBEDDED_CONNECT_SECONDS
                )
                job_end.deliver_orphans(self._settings, daemon if answers else None, post, self._run)

    def _post(self, incident: Incident, daemon: str | None) -> None:
        with self._fail_open():
            self._sending.post(incident, daemon)

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            say(message)

    @contextlib.contextmanager
    def _fail_open(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warn("own", f"an error of its own; the job is not affected: {type(error).__name__}: {error}")

    def read_output(self, data: bytes) -> None:
        with self._fail_open():
            self._tail += data
            del self._tail[:-_TAIL_BYTES]
            self._scanner.feed(data)

    def poll_helpers(self) -> None:
        with self._fail_open():
            self._pass_on_daemons_warnings()
            if self._daemon.ensure_running():
                self.warn("daemon", "its daemon died or froze, and is being restarted; the job is not affected")
            self._relays.revive()
            if self._job.cancelled:
                self._relays.note_cancelled()
            for message in self._relays.warnings():
                self.warn("daemon" if message.startswith("no daemon") else "lost", message)
            if not self._sending.has_job_ended:
                self._print_early_reports()

    def _print_early_reports(self) -> None:
        for name, report in self._relays.early_reports().items():
            if name not in self._warned:
                self._warned.add(name)
                lines = "".join(f"{printable(line)}\n" for line in report.splitlines())
                write("\n" * (not self._job.ends_in_newline) + f"lastgood: {lines}")

    def _pass_on_daemons_warnings(self) -> None:
        for message in self._daemon.warnings():
            if not message.startswith("cannot store"):  # it tries again, and `_report` tells if that never helps
                self.warn("daemon's log", message)

    def finish(self, status: int) -> None:
        self._signals_at_end, self._sending.has_job_ended = len(self._job.signals), True
        with self._fail_open():
            self._report(status)
        with self._fail_open():
            self._finish_sending()
        with self._fail_open():
            self._relays.stop()
            signals = len(self._job.signals)
            self._daemon.stop(
                bool(self._settings.metrics) and not self._job.cancelled, lambda: len(self._job.signals) > signals
            )
            if not self._has_reported:  # the report stays the last thing on the screen
                self._pass_on_daemons_warnings()
            cleanup.remove_stale(self._settings, ended_run=self._run)

    def _finish_sending(self) -> None:
        """Waits for the couriers. A SIGTERM only shortens that: the node's disk may be about to go."""
        started, signals = time.monotonic(), len(self._job.signals)

        def goes_on() -> bool:
            deadline = started + self._settings.archive_wait_seconds
            if self._job.terminated_at is not None:
                deadline = min(deadline, max(self._job.terminated_at + GRACE_SECONDS, started + _LAST_CHANCE_SECONDS))
            return time.monotonic() < deadline and signal.SIGINT not in self._job.signals[signals:]

        with ProgressLine() as progress:
            while self._salvage.is_alive() and goes_on():
                self._salvage.join(0.05)
            problems = self._sending.finish(goes_on, progress)
        for problem in problems:
            say(problem)

    def _report(self, status: int) -> None:
        redactor = Redactor(self._command, os.environ, enabled=not self._settings.keep_secrets)
        finding = from_json(Finding, redactor.document(to_json(self._scanner.finding())), "the log's finding")
        output = redactor.text(self._tail.decode(errors="replace"))
        end = JobEnd(exit_code=status, cancelled=self._job.cancelled, finding=finding, output=output)
        if self._ranks_outlive():
            self.warn("outlived", "the command has ended, but its ranks go on; `lastgood list` will show their faults")
            return
        left_behind = any(state.captures(self._settings.state_dir).glob("[0-9]*"))
        if not (
            self._relays.revive() or status or self._settings.daemon or left_behind or self._has_stored_something()
        ):
            return
        from lastgood_daemon.readers.remote import RemoteReader  # only now: a job that went well needs no gRPC
        from lastgood_daemon.supervisor import job_end

        daemon, ids = RemoteReader(self._address, self._settings), None
        try:
            ids = self._end_job(daemon, end)
        except job_end.CannotStoreError as error:
            self.warn("lost", next(iter(self._relays.warnings()), str(error)))
        except LastgoodError as error:
            self.warn("daemon", f"{error}; faults are still sealed on this node")
        if ids is not None:
            self._relays.wait()  # for their release: a capture that stayed would count as another incident
        self._relays.stop()
        if incidents := job_end.collect_incidents(self._settings, self._run, end, daemon, ids, self._post):
            with self._fail_open():
                job_end.quarantine(incidents, self._settings)
            self._has_reported = True
            self._sending.own.update(incident.id for incident in incidents)
            with self._fail_open():
                write_termination_log(incidents[-1], self._settings)
            standing = self._address if ids is not None and self._settings.daemon else None
            own_command = shlex.join(["lastgood", *redactor.command(sys.argv[1:])])
            job_end.print_report(incidents, standing, self._settings.archive, own_command, self._job.ends_in_newline)

    def _ranks_outlive(self) -> bool:
        """A shell that is signalled, or a launcher that is killed, leaves its ranks behind."""
        deadline, signals = time.monotonic() + _LAST_RANKS_SECONDS, len(self._job.signals)
        while self._relays.spools(alive=True):
            if time.monotonic() > deadline or len(self._job.signals) > signals:
                return True
            time.sleep(0.05)
        return False

    def _has_stored_something(self) -> bool:
        """Whether an incident was stored since the job began, as by a relay that has already left."""
        started = self._daemon.socket
        return started.exists() and state.incidents(self._settings.state_dir).stat().st_mtime >= started.stat().st_mtime

    def _end_job(self, daemon: "RemoteReader", end: JobEnd) -> list[str] | None:
        """Waits for the incidents' ids; None if the user would not. Our own daemon is replaced if it dies."""
        from lastgood_daemon.supervisor import job_end

        signals, started, looked = len(self._job.signals), time.monotonic(), time.monotonic()
        patience = _STANDING_CONNECT_SECONDS if self._settings.daemon else _EMBEDDED_CONNECT_SECONDS

        def goes_on() -> bool:
            nonlocal looked
            if time.monotonic() - looked > 1:
                looked = time.monotonic()
                self.poll_helpers()
            # One that came just after the job's end counts too, once the daemon has had time to hear the ranks.
            since = self._signals_at_end if time.monotonic() - started > _LAST_RANKS_SECONDS else signals
            return not any(number in CANCELLING for number in self._job.signals[since:])

        def show(message: str, headline: str) -> None:
            is_news = bool(headline) and headline not in self._warned
            if (is_news or (message and os.isatty(2))) and not self._job.ends_in_newline:
                self._job.ends_in_newline = True
                with contextlib.suppress(OSError):
                    os.write(2, b"\n")
            if is_news:
                self._warned.add(headline)
                progress.clear()
                job_end.print_headline(headline)
            progress(message)

        while True:
            self.poll_helpers()
            sessions = [spool.name for spool in self._relays.spools(alive=False)]
            try:
                with ProgressLine() as progress:
                    request = job_end.end_request(self._run, self._settings.job, sessions, end)
                    return job_end.wait_for_incidents(daemon, request, patience, show, goes_on)
            except LastgoodError as error:
                if isinstance(error, job_end.CannotStoreError) or not self._daemon.can_start:
                    raise
                self._daemon.kill()
