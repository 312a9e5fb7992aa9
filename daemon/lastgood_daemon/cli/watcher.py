"""What `lastgood run` does beside the job and after it. No error here may change the job or its exit status."""

import contextlib
import functools
import os
import queue
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lastgood import documents, locks, quarantine_file, state
from lastgood.asserts.logs import LogScanner
from lastgood.documents import Json
from lastgood.errors import LastgoodError
from lastgood.redaction import Redactor
from lastgood.settings import Settings
from lastgood.spool import cleanup, layout
from lastgood.spool.relay_process import start_relay
from lastgood_daemon.cli.job import CANCELLING, Job
from lastgood_daemon.cli.options import say
from lastgood_daemon.cli.progress import Progress, screen_size

_TAIL_BYTES = 64 << 10
_SILENCE_SECONDS = 15
_CONNECT_SECONDS = 3
_MAX_RESTARTS = 5
_EMBEDDED = "import sys; del sys.path[0]; from lastgood_daemon.server.embedded import main; main(sys.argv[1])"


def _fail_open(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def guarded(self: "Watcher", *arguments: Any) -> None:
        try:
            method(self, *arguments)
        except Exception as error:
            self.warn(f"an error of its own; the job is not affected: {type(error).__name__}: {error}")

    return guarded


class Watcher:
    def __init__(self, settings: Settings, run: str, command: list[str]) -> None:
        self._settings, self._run, self._command = settings, run, command
        self._scanner = LogScanner()
        self._tail = bytearray()
        self._warned = False
        self._daemons: list[subprocess.Popen[bytes]] = []
        self._revived: dict[Path, int] = {}
        self._address = next(iter(settings.daemon), f"unix:{state.daemon_socket(settings.state_dir, run)}")
        self.look_around()

    def warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            say(message)

    @_fail_open
    def read_output(self, data: bytes) -> None:
        self._tail += data
        del self._tail[:-_TAIL_BYTES]
        self._scanner.feed(data)

    @_fail_open
    def look_around(self) -> None:
        self._keep_daemon()
        for spool in layout.existing(self._settings, self._run):
            if warning := documents.read_if_there(spool / layout.RELAY_WARNING):
                self.warn(warning["message"])

    def _keep_daemon(self) -> None:
        if (
            self._settings.daemon
            or len(self._daemons) > _MAX_RESTARTS
            or (self._daemons and self._daemons[-1].poll() is None)
        ):
            return
        if self._daemons:
            self.warn("its daemon died and is being restarted; training goes on")
        variables = {**os.environ, **self._settings.as_environment(), "GRPC_VERBOSITY": "NONE"}
        command = [sys.executable, "-c", _EMBEDDED, self._run]
        self._daemons.append(
            subprocess.Popen(
                command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
            )
        )

    def _revive_relays(self) -> list[Path]:
        """A relay may have died together with its rank, and the evidence still lies in the spool."""
        spools = [spool for spool in layout.existing(self._settings, self._run) if (spool / layout.IDENTITY).exists()]
        for spool in spools:
            with contextlib.suppress(OSError):  # its relay has just finished, and is removing it
                abandoned = (spool / layout.RELAY_LOCK).exists() and not locks.is_held(spool / layout.RELAY_LOCK)
                if abandoned and self._revived.get(spool, 0) < 2 and (relay := start_relay(spool)):
                    self._revived[spool] = self._revived.get(spool, 0) + 1
                    relay.wait()
        return spools

    @_fail_open
    def finish(self, job: Job, status: int) -> None:
        try:
            self._report(job, status)
        finally:
            self._stop_relays()
            self._stop_daemon(job)
            cleanup.remove_stale(self._settings)

    def _report(self, job: Job, status: int) -> None:
        redactor = Redactor(self._command, os.environ, enabled=not self._settings.keep_secrets)
        finding = redactor.document(self._scanner.finding().to_json())
        end = {
            "exit_code": status,
            "cancelled": job.cancelled,
            "finding": finding,
            "output": redactor.text(self._tail.decode(errors="replace")),
        }
        had_ranks = bool(self._revive_relays())
        if not (had_ranks or status or self._settings.daemon or self._has_stored_something()):
            return
        from lastgood_daemon.cli.sources import LocalSource, RemoteSource

        source: Any = RemoteSource(self._address, self._settings)
        try:
            ids = self._end_job(source, job, end)
            source.deliver_orphans()
        except LastgoodError as error:
            self.warn(f"{error}; faults are still sealed on this node")
            ids = None
        if ids is None:
            self._stop_relays()
            source, ids = LocalSource(self._settings), self._own_orphans(end)
        incidents = [source.manifest(incident_id)["incident"] for incident_id in ids]
        self._quarantine(incidents)
        self._print(incidents, job, isinstance(source, RemoteSource) and bool(self._settings.daemon))

    @_fail_open
    def _quarantine(self, incidents: list[Json]) -> None:
        from lastgood_daemon.store.assembly import blamed

        for incident in filter(blamed, incidents):
            path = self._settings.quarantine or state.quarantine(self._settings.state_dir, incident["job"])
            quarantine_file.add(path, tuple(incident["dataset"]), blamed(incident))

    def _has_stored_something(self) -> bool:
        """Since the job began: a rank that went non-finite, and whose relay has already left."""
        started = state.daemon_socket(self._settings.state_dir, self._run)
        return started.exists() and state.incidents(self._settings.state_dir).stat().st_mtime >= started.stat().st_mtime

    def _end_job(self, source: Any, job: Job, end: Json) -> list[str] | None:
        """None if the user would not wait. A daemon that dies meanwhile is replaced, if it is ours."""
        while True:
            self._keep_daemon()
            try:
                return self._wait_for_incidents(source, job, end)
            except LastgoodError:
                if self._settings.daemon or len(self._daemons) > _MAX_RESTARTS:
                    raise
                self._daemons[-1].kill()
                self._daemons[-1].wait()

    def _wait_for_incidents(self, source: Any, job: Job, end: Json) -> list[str] | None:
        from lastgood.relay.messages import wire_text
        from lastgood_protos import v1

        request = v1.EndJobRequest(
            run=self._run,
            sessions=[spool.name for spool in self._revive_relays()],
            exit_code=end["exit_code"],
            cancelled=end["cancelled"],
            log_tail=wire_text(end["output"]),
            finding_json=documents.encode(end["finding"]),
            job=wire_text(self._settings.job or os.environ.get("SLURM_JOB_ID") or f"run-{self._run}"),
            host=socket.gethostname(),
        )
        call, updates = source.stub.EndJob(request, wait_for_ready=True), queue.SimpleQueue[Any]()
        threading.Thread(target=_forward, args=(call, updates), daemon=True).start()
        signals_before, heard, ids = len(job.signals), None, []
        started = checked = time.monotonic()
        with Progress() as progress, contextlib.ExitStack() as cleanup_call:
            cleanup_call.callback(call.cancel)
            while not any(number in CANCELLING for number in job.signals[signals_before:]):
                now = time.monotonic()
                patience = _CONNECT_SECONDS if heard is None and self._settings.daemon else _SILENCE_SECONDS
                if now - (heard or started) > patience:
                    raise LastgoodError(f"no daemon at {self._address} (it does not answer)")
                if now - checked > 1:
                    checked = now
                    self._revive_relays()
                with contextlib.suppress(queue.Empty):
                    update = updates.get(timeout=0.1)
                    if isinstance(update, Exception):
                        raise source.explain(update)
                    if update.message and not job.ends_in_newline and os.isatty(2):
                        job.ends_in_newline = True
                        print(file=sys.stderr)
                    heard, ids = time.monotonic(), list(update.incident_ids)
                    progress(update.message)
                    if update.message.startswith("the daemon cannot store"):
                        raise LastgoodError(update.message)
                    if update.done:
                        return ids
        time.sleep(1)  # for the daemon to store what is known so far
        return ids or None

    def _own_orphans(self, end: Json) -> list[str]:
        from lastgood_daemon.store.captures import find_orphans

        def own() -> list[Any]:
            return [
                o for o in find_orphans(self._settings.state_dir) if o.capture.incident["report"]["run"] == self._run
            ]

        for capture in (capture for orphan in own() for capture in orphan.group):
            documents.write(capture.folder / state.CAPTURE_END, end)
        return [orphan.incident["id"] for orphan in own() if orphan.incident]

    def _print(self, incidents: list[Json], job: Job, is_remote: bool) -> None:
        from lastgood_daemon.cli.show import next_steps
        from lastgood_daemon.report import text

        if not incidents:
            return
        incidents.sort(key=lambda incident: incident["time"])
        lines = [] if job.ends_in_newline else [""]
        lines += [f"lastgood: earlier, {text.headline(other)} See {other['id']}." for other in incidents[-6:-1]]
        where = f" --daemon {shlex.quote(self._address)}" if is_remote else ""
        width, height = screen_size()
        lines.append(text.render(incidents[-1], next_steps(incidents[-1], where), width, height or 24))
        with contextlib.suppress(OSError):
            print("\n".join(lines), file=sys.stderr, flush=True)

    def _stop_relays(self) -> None:
        """Those whose ranks are dead leave at once, with their captures on disk if no daemon took them."""
        spools = layout.existing(self._settings, self._run)
        for spool in spools:
            with contextlib.suppress(OSError):
                (spool / layout.RELAY_STOP).touch()
        deadline = time.monotonic() + _SILENCE_SECONDS
        while any(locks.is_held(spool / layout.RELAY_LOCK) for spool in spools) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _stop_daemon(self, job: Job) -> None:
        if not self._daemons:
            return
        daemon, signals_before = self._daemons[-1], len(job.signals)
        assert daemon.stdin
        daemon.stdin.close()
        deadline = time.monotonic() + (90 if self._settings.metrics and not job.cancelled else 5)
        with Progress() as progress:
            while daemon.poll() is None and time.monotonic() < deadline and len(job.signals) == signals_before:
                time.sleep(0.01)
                progress(
                    "waiting for Prometheus to see the incident"
                    if deadline - time.monotonic() > 5 and deadline - time.monotonic() < 88
                    else ""
                )
        daemon.kill()


def _forward(call: Any, updates: "queue.SimpleQueue[Any]") -> None:
    try:
        for update in call:
            updates.put(update)
    except Exception as error:
        updates.put(error)
