"""Tells the daemon that the job has ended, waits until its incidents are final, and prints them."""

import contextlib
import os
import queue
import shlex
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from lastgood import quarantine_file, state
from lastgood.archive import urls
from lastgood.bundle.manifest import Bundle
from lastgood.errors import LastgoodError
from lastgood.records.captures import JobEnd
from lastgood.records.incidents import Incident
from lastgood.relay.messages import wire_text
from lastgood.settings import Settings
from lastgood.system import documents
from lastgood_daemon import terminal
from lastgood_daemon.incidents import orphans
from lastgood_daemon.readers.local import LocalReader
from lastgood_daemon.readers.remote import RemoteReader
from lastgood_daemon.report import text
from lastgood_protos import v1

_SILENCE_SECONDS = 15

Post = Callable[[Incident, str | None], None]  # to the outboxes, with the standing daemon that holds it


class CannotStoreError(LastgoodError):
    """The daemon cannot store an incident, and another would do no better."""


def end_request(run: str, job_name: str | None, sessions: list[str], end: JobEnd) -> Any:
    return v1.EndJobRequest(
        run=run,
        sessions=sessions,
        exit_code=end.exit_code,
        cancelled=end.cancelled,
        log_tail=wire_text(end.output),
        finding_json=documents.encode(end.finding),
        job=wire_text(job_name or os.environ.get("SLURM_JOB_ID") or f"run-{run}"),
        host=socket.gethostname(),
    )


def _forward(call: Any, updates: "queue.SimpleQueue[Any]") -> None:
    try:
        for update in call:
            updates.put(update)
    except Exception as error:
        updates.put(error)


def wait_for_incidents(
    daemon: RemoteReader,
    request: Any,
    connect_seconds: float,
    show: Callable[[str, str], None],
    goes_on: Callable[[], bool],
) -> list[str] | None:
    """The incidents' ids. None if `goes_on` said no before any was known. `show` gets the progress and the headline."""
    call, updates = daemon.stub.EndJob(request, wait_for_ready=True), queue.SimpleQueue[Any]()
    threading.Thread(target=_forward, args=(call, updates), daemon=True).start()
    deadline, ids = time.monotonic() + connect_seconds, []
    try:
        while goes_on():
            if time.monotonic() > deadline and updates.empty():
                raise LastgoodError(f"no daemon at {daemon.address} (it does not answer)")
            with contextlib.suppress(queue.Empty):
                update = updates.get(timeout=0.1)
                if isinstance(update, Exception):
                    raise daemon.explain(update)
                if update.message.startswith("the daemon cannot store"):
                    raise CannotStoreError(update.message)
                deadline, ids = time.monotonic() + _SILENCE_SECONDS, list(update.incident_ids)
                show(update.message, update.headline)
                if update.done:
                    return ids
    finally:
        call.cancel()
    time.sleep(1)  # for the daemon to store what is known so far
    return ids or None


def collect_incidents(
    settings: Settings, run: str, end: JobEnd, daemon: RemoteReader, ids: list[str] | None, post: Post
) -> list[Incident]:
    """The run's incidents, oldest first: the daemon's `ids` (None without an answer), and those sealed without it."""

    def own() -> list[orphans.Orphan]:
        return [orphan for orphan in orphans.find_orphans(settings.state_dir) if orphan.capture.report.run == run]

    def load_and_post(name: str) -> Incident:
        """Each is posted from where it was found. `deliver_orphans` passes over a capture that is locked just then."""
        if ids is not None:
            with contextlib.suppress(LastgoodError):
                incident = daemon.open(name).incident
                if settings.daemon:  # an embedded one has posted it
                    post(incident, daemon.address)
                return incident
        post(incident := LocalReader(settings).open(name).incident, None)
        return incident

    for capture in (capture for orphan in own() for capture in orphan.group):
        with contextlib.suppress(OSError):  # a standing daemon has just taken it
            documents.write(capture.folder / state.CAPTURE_END, end)
    names = {*(ids or ()), *(orphan.incident.id for orphan in own() if orphan.incident)}
    deliver_orphans(settings, daemon if ids is not None else None, post)
    return sorted(map(load_and_post, names), key=lambda incident: incident.time or 0)


def deliver_orphans(settings: Settings, daemon: RemoteReader | None, post: Post, but_of_run: str | None = None) -> None:
    """Gives captures to the daemon. Those that none takes stay, and go to the archive from where they are."""

    def send(incident: Incident, capture: Bundle) -> None:
        assert daemon
        daemon.send_orphan(incident, capture)
        post(incident, next(iter(settings.daemon), None))

    if daemon:
        with contextlib.suppress(LastgoodError, OSError):
            orphans.deliver(settings.state_dir, send, but_of_run)
    for orphan in orphans.find_orphans(settings.state_dir):
        if orphan.incident and orphan.is_free(but_of_run):
            post(orphan.incident, None)


def quarantine(incidents: list[Incident], settings: Settings) -> None:
    for incident in incidents:
        if incident.dataset and (lines := quarantine_file.blamed(incident, incident.id)):
            path = settings.quarantine or state.quarantine(settings.state_dir, str(incident.job))
            quarantine_file.add(path, incident.dataset, lines)


def print_headline(headline: str) -> None:
    terminal.write("\n".join(text.head(headline, terminal.screen_size()[0])) + "\n")


def print_report(
    incidents: list[Incident], daemon: str | None, archive: str | None, own_command: str, ends_in_newline: bool
) -> None:
    lines = [] if ends_in_newline else [""]
    lines += [f"lastgood: earlier, {text.headline(other)} See {other.id}." for other in incidents[-6:-1]]
    width, height = terminal.screen_size()
    elsewhere = [("archive", urls.pull_command(incidents[-1].id, archive))] if archive else []
    if (restarts := incidents[-1].restarts) and restarts.quarantine:
        elsewhere.append(("past it", f"LASTGOOD_QUARANTINE={shlex.quote(restarts.quarantine)} {own_command}"))
    lines.append(text.render(incidents[-1], [*elsewhere, text.next_step(incidents[-1], daemon)], width, height or 24))
    terminal.complete("\n".join(lines) + "\n")
