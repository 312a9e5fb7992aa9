"""A daemon, over gRPC."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from lastgood.bundle.manifest import Bundle, checksum, validate
from lastgood.errors import LastgoodError
from lastgood.records.codec import to_json
from lastgood.records.incidents import Incident
from lastgood.records.status import NodeStatus
from lastgood.records.summaries import Summary
from lastgood.relay import channel
from lastgood.settings import Settings
from lastgood.system import documents
from lastgood_daemon.store.store import UnknownIncidentError
from lastgood_protos import v1

_TIMEOUT_SECONDS = 15
_TLS_WORDS = ("ssl", "tls", "handshake", "certificate", "peer name")

log = logging.getLogger(__name__)


class RemoteReader:
    def __init__(self, address: str, settings: Settings) -> None:
        self.address: str | None = address
        self.stub = v1.Stub(channel.open_channel(address, settings))

    def answers(self, within_seconds: float) -> bool:
        try:
            self.stub.GetStatus(v1.GetStatusRequest(), timeout=within_seconds, wait_for_ready=True)
        except grpc.RpcError:
            return False
        return True

    def explain(self, error: Any) -> LastgoodError:
        if error.code().name in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
            is_tls = any(word in error.details().lower() for word in _TLS_WORDS)
            why = "the TLS handshake failed: check --tls-ca and the host's name" if is_tls else "it does not answer"
            return LastgoodError(f"no daemon at {self.address} ({why})")
        return LastgoodError(f"{self.address}: {error.details()}")

    @contextlib.contextmanager
    def _call(self, incident_id: str | None = None) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            if incident_id is not None and error.code() == grpc.StatusCode.NOT_FOUND:
                raise UnknownIncidentError(incident_id, self.address) from None
            raise self.explain(error) from None

    def summaries(self, job: str = "") -> list[Summary]:
        found = []
        with self._call():
            pages = self.stub.ListIncidents(v1.ListIncidentsRequest(job=job), timeout=_TIMEOUT_SECONDS)
            for text in (text for page in pages for text in page.summary_json):
                try:
                    found.append(documents.parse(Summary, text, "an incident's summary"))
                except LastgoodError as error:
                    log.debug("%s: %s", self.address, error)
        return found

    def open(self, incident_id: str) -> Bundle:
        with self._call(incident_id):
            reply = self.stub.GetIncident(v1.GetIncidentRequest(id=incident_id), timeout=_TIMEOUT_SECONDS)
        manifest = validate(documents.decode(reply.manifest_json, "the manifest"), f"incident {incident_id}")
        return Bundle(Path("/dev/null"), manifest)  # its files are not here

    def read(self, incident_id: str, path: str, offset: int) -> Iterator[bytes]:
        with self._call(incident_id):
            for chunk in self.stub.Pull(v1.PullRequest(id=incident_id, path=path, offset=offset)):
                yield chunk.data

    def status(self) -> NodeStatus:
        with self._call():
            reply = self.stub.GetStatus(v1.GetStatusRequest(), timeout=5)
        return documents.parse(NodeStatus, reply.status_json, f"the status of {self.address}")

    def send_orphan(self, incident: Incident, capture: Bundle) -> None:
        manifest = {**capture.manifest, "incident": to_json(incident)}
        sealed = Bundle(capture.folder, {**manifest, "checksum": checksum(manifest)})
        with self._call():
            channel.upload(self.stub, sealed, "ORPHAN", incident.id)
