"""The gRPC methods. None runs a command, and none takes a path outside a bundle."""

import contextlib
import functools
import inspect
import itertools
import logging
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import grpc

from lastgood.bundle import manifest as manifests
from lastgood.bundle.manifest import Bundle
from lastgood.bundle.tensors import CHUNK
from lastgood.errors import LastgoodError
from lastgood.records.captures import Finding, JobEnd
from lastgood.records.incidents import Incident
from lastgood.records.kinds import Verdict
from lastgood.records.status import NodeStatus, RankStatus
from lastgood.system import documents
from lastgood.system.text import job_label, printable
from lastgood.version import VERSION
from lastgood_daemon.gpu.watch import GpuWatch
from lastgood_daemon.incidents import builder
from lastgood_daemon.incidents.coordinator import Coordinator
from lastgood_daemon.incidents.ranks import Rank, slow_ranks
from lastgood_daemon.server import uploads
from lastgood_daemon.server.access import Caller, Identify
from lastgood_daemon.store.assembly import BundleParts
from lastgood_daemon.store.store import Store, UnknownIncidentError
from lastgood_protos import v1

_SUMMARIES_PER_MESSAGE = 1000
_MAX_OUTPUT = 256 << 10
_METHODS = {
    **{"Watch": "watch", "Upload": "upload", "EndJob": "end_job", "ListIncidents": "list_incidents"},
    **{"GetIncident": "get_incident", "Pull": "pull", "GetStatus": "get_status"},
}
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
_REFUSED = (LastgoodError, OSError, *_MALFORMED)

log = logging.getLogger(__name__)


def _refuse(context: Any, error: Exception) -> None:
    codes = ((UnknownIncidentError, "NOT_FOUND"), (OSError, "RESOURCE_EXHAUSTED"), (Exception, "INVALID_ARGUMENT"))
    code = next(grpc.StatusCode[name] for kind, name in codes if isinstance(error, kind))
    message = str(error) if isinstance(error, LastgoodError | OSError) else f"malformed request: {error!r}"
    message = printable(message)[:500]  # a long one would not fit in the reply's headers
    log.debug("refusing a call: %s", message)
    context.abort(code, message)


def _behaviour(method: Callable[..., Any], identify: Identify) -> Callable[[Any, Any], Any]:
    def unary(request: Any, context: Any) -> Any:
        caller = identify(context)
        try:
            return method(request, caller)
        except _REFUSED as error:
            return _refuse(context, error)

    def streaming(request: Any, context: Any) -> Iterator[Any]:
        caller = identify(context)
        try:
            yield from method(request, caller)
        except _REFUSED as error:
            _refuse(context, error)

    return streaming if inspect.isgeneratorfunction(method) else unary


class Service:
    def __init__(self, coordinator: Coordinator, store: Store, gpus: GpuWatch, upload_folder: Path) -> None:
        self._coordinator, self._store, self._gpus, self._upload_folder = coordinator, store, gpus, upload_folder

    def handler(self, identify: Identify) -> Any:
        return v1.handler({name: _behaviour(getattr(self, method), identify) for name, method in _METHODS.items()})

    def watch(self, reports: Iterator[Any], caller: Caller) -> Iterator[Any]:
        streamed: Rank | None = None
        try:
            for report in reports:
                if streamed and report.identity.session != streamed.identity.session:
                    raise LastgoodError("a stream carries one rank")
                rank, orders = self._coordinator.hear(caller.owner, report)
                if streamed is None:
                    streamed = rank
                    self._coordinator.stream_changed(rank, +1)
                yield orders
        except grpc.RpcError:
            return  # the relay hung up
        finally:
            if streamed:
                self._coordinator.stream_changed(streamed, -1)

    def upload(self, chunks: Iterator[Any], caller: Caller) -> Any:
        first = next(chunks, None) or v1.UploadChunk()
        manifest = manifests.validate(documents.decode(first.manifest_json, "the upload's manifest"), "the upload")
        purpose = v1.UploadChunk.Purpose.Name(first.purpose)
        tell = functools.partial(self._coordinator.receive, caller.owner, first.incident_id)
        if purpose != "ORPHAN" and not self._coordinator.is_open(caller.owner, first.incident_id):
            raise UnknownIncidentError(first.incident_id)
        try:
            bundle = uploads.receive(manifest, chunks, self._upload_folder, self._store.limit)
        except (uploads.UnstorableError, OSError) as error:
            if purpose != "ORPHAN":
                tell(None, purpose, str(error))
            raise
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, bundle.folder, ignore_errors=True)
            if purpose == "ORPHAN":
                self.adopt(caller.owner, bundle.incident, bundle)
            else:
                tell(bundle, purpose)
                cleanup.pop_all()  # it is the case's now
        return v1.UploadReply()

    def adopt(self, owner: str, incident: Incident, capture: Bundle) -> None:
        """Stores an incident that was sealed without a daemon, unless it is here already with its batches."""
        record = self._store.record(incident.id)
        if record and record.owner != owner:
            raise LastgoodError(f"the id {incident.id} is taken")
        if self._coordinator.is_open(owner, incident.id):
            raise LastgoodError(f"incident {incident.id} is still open")
        if record and record.summary.final and record.summary.has_batches:
            return
        if record and record.summary.verdict != Verdict.PENDING:
            incident = builder.finished(self._store.open(incident.id, owner).incident, capture.recording)
        if incident.job is None or incident.time is None:
            raise LastgoodError(f"incident {incident.id} has no job or time")
        incident = replace(incident, job=job_label(incident.job), time=float(incident.time), final=True)
        self._store.publish(owner, incident, BundleParts(capture))
        if not record:
            self._coordinator.announcements.announce(incident, is_new=True)

    def end_job(self, request: Any, caller: Caller) -> Iterator[Any]:
        coordinator, started = self._coordinator, time.monotonic()
        end = JobEnd(exit_code=request.exit_code, cancelled=request.cancelled, output=request.log_tail[-_MAX_OUTPUT:])
        end.finding = documents.parse(Finding, request.finding_json or "{}", "the log's finding")
        if not request.run:
            raise LastgoodError("the request names no run")
        try:
            while not coordinator.have_all_ended(caller.owner, request.sessions[:4096], time.monotonic() - started):
                yield v1.JobProgress(
                    message="waiting for the ranks' evidence" if time.monotonic() - started > 2 else ""
                )
                time.sleep(0.02)
            coordinator.end_job(caller.owner, request.run, end, request.job, request.host)
            while not (progress := coordinator.job_progress(caller.owner, request.run)).done:
                yield progress
                with coordinator.lock:
                    coordinator.lock.wait(0.5)
            yield progress
        finally:
            coordinator.cancel(caller.owner, request.run)

    def list_incidents(self, request: Any, caller: Caller) -> Iterator[Any]:
        found = (documents.encode(s) for s in self._store.summaries(caller.view) if request.job in ("", s.job))
        while page := list(itertools.islice(found, _SUMMARIES_PER_MESSAGE)):
            yield v1.IncidentSummaries(summary_json=page)

    def get_incident(self, request: Any, caller: Caller) -> Any:
        return v1.Incident(manifest_json=documents.encode(self._store.open(request.id, caller.view).manifest))

    def pull(self, request: Any, caller: Caller) -> Iterator[Any]:
        bundle = self._store.open(request.id, caller.view)
        if request.path not in bundle.files:
            raise LastgoodError(f"the bundle has no file {request.path[:100]!r}")
        with open(bundle.path(request.path), "rb") as file:
            file.seek(min(request.offset, bundle.files[request.path]["size"]))
            while data := file.read(CHUNK):
                yield v1.FileChunk(path=request.path, data=data)

    def get_status(self, _request: Any, caller: Caller) -> Any:
        with self._coordinator.lock:
            attempts = [
                attempt for attempt in self._coordinator.attempts.values() if caller.view in (None, attempt.owner)
            ]
            ranks = [_rank_status(rank, slow) for a in attempts for slow in [slow_ranks(a.ranks)] for rank in a.ranks]
        about, gpus = self._gpus.describe(), self._gpus.latest()
        status = NodeStatus(host=socket.gethostname(), version=VERSION, ranks=ranks, gpu_watch=about, gpus=gpus)
        return v1.Status(status_json=documents.encode(status))


def _rank_status(rank: Rank, slow: list[Rank]) -> RankStatus:
    states = {
        "ended": not rank.is_alive,
        "lost": not rank.streams,
        "stalled": rank.is_alive and rank.state.stalled,
        "slow": rank in slow,
    }
    try:
        limits = documents.decode(rank.state.limits_json or "{}", "limits").get("limits")
    except LastgoodError:
        limits = None
    return RankStatus(
        **vars(rank.latest),
        job=rank.job,
        rank=rank.identity.rank,
        pid=rank.identity.pid,
        gpu_uuid=rank.identity.gpu_uuid or None,
        state=next((state for state, holds in states.items() if holds), "running"),
        last_seen=rank.last_progress,
        memory_bytes=rank.state.memory_bytes,
        skipped_samples=rank.state.skipped_samples,
        limits=[limit for limit in limits if isinstance(limit, dict)] if isinstance(limits, list) else [],
        asserts=list(rank.asserts),
    )
