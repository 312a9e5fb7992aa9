"""What has yet to reach the archive or the webhook. It lies in the state folder, so a later process can send it.

outbox/KIND-DESTINATION/ID.TIME.json   a parcel: word that this incident has changed. Its newest one counts.
"""

import contextlib
import hashlib
import os
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lastgood import state
from lastgood.archive import urls
from lastgood.bundle.manifest import ID_PATTERN
from lastgood.records.incidents import Incident
from lastgood.records.kinds import Family, Role
from lastgood.settings import Settings
from lastgood.system import documents, environment

Kind = Literal["archive", "notify"]

GAVE_UP = 3  # the exit code of a courier that has dropped a parcel for good

_PATIENCE_SECONDS = 120  # of a message, for a job that goes on after its fault
_ABANDONED_SECONDS = 600  # hosts may share the state folder, and each sends its own while it lives
_UNCONFIRMED = (Family.CRASH, Family.KILLED, Family.HOST_ERROR, Family.COLLECTIVE_TIMEOUT)


@dataclass(kw_only=True)
class Parcel:
    id: str
    owner: str
    host: str = field(default_factory=socket.gethostname)
    queued: float = field(default_factory=time.time)
    daemon: str | None = None  # the one that holds the bundle, unless this state folder does
    final: bool = False  # its message need not wait for anything
    due: float = 0  # when a message that is not final stops waiting for the job to end
    withdrawn: bool = False


class Outbox:
    def __init__(self, state_dir: Path, kind: Kind, url: str) -> None:
        self.kind = kind
        destination = urls.without_credentials(url) if kind == "archive" else url
        digest = hashlib.sha256(os.fsencode(destination)).hexdigest()[:12]
        self.folder = state.outboxes(state_dir) / f"{kind}-{digest}"
        self.lock = self.folder / f".{socket.gethostname()[:40]}.lock"  # its courier touches it as it makes progress

    def _paths(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.json"))

    def remove(self, incident_id: str, before: str = "~") -> None:
        for path in self.folder.glob(f"{incident_id}.*.json"):
            if path.name < before:
                path.unlink(missing_ok=True)

    def add(self, parcel: Parcel) -> None:
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(exist_ok=True, mode=0o700)
        name = f"{parcel.id}.{time.time_ns()}.json"
        documents.write(self.folder / name, parcel, durable=True)
        self.remove(parcel.id, before=name)

    def waiting(self) -> dict[Path, Parcel]:
        """The parcels that this host is to send, the newest incident first."""
        host, abandoned = socket.gethostname(), time.time() - _ABANDONED_SECONDS
        loaded = ((path, documents.load(Parcel, path)) for path in self._paths())
        newest = {
            p.id: (path, p)
            for path, p in loaded
            if p and ID_PATTERN.fullmatch(p.id) and path.name.startswith(f"{p.id}.")
        }
        return {path: p for path, p in reversed(newest.values()) if p.host == host or p.queued < abandoned}


def outboxes(settings: Settings) -> list[Outbox]:
    """The outboxes that the settings ask for. A replay has none, since its script may start lastgood again."""
    wanted: dict[Kind, str | None] = {"archive": settings.archive, "notify": settings.notify}
    in_replay = environment.REPLAY in os.environ or environment.REPLAY_STARTED in os.environ
    return [Outbox(settings.state_dir, kind, url) for kind, url in wanted.items() if url and not in_replay]


def is_worth_a_message(incident: Incident) -> bool:
    """Whether to post it. Until it is final, a death may turn out a victim's, and an exception an ordinary bug."""
    on_host = incident.family == Family.INDEX_RANGE and incident.error and not incident.error.on_device
    is_certain = incident.is_answered or incident.drop or not (on_host or incident.family in _UNCONFIRMED)
    if incident.spike and incident.family == Family.LOSS_SPIKE:
        is_certain = incident.is_answered or incident.spike.outcome == "lasting"
    return bool(is_certain) and incident.role != Role.VICTIM and not incident.recovered


def post(boxes: list[Outbox], owner: str, incident: Incident, daemon: str | None = None) -> None:
    parcel = Parcel(id=incident.id, owner=owner, daemon=daemon, final=incident.is_answered)
    parcel.due = (incident.time or 0) + _PATIENCE_SECONDS
    for box in boxes:
        if box.kind == "archive" or is_worth_a_message(incident):
            box.add(parcel)
        else:
            box.remove(incident.id)


def withdraw(boxes: list[Outbox], owner: str, incident_id: str) -> None:
    for box in boxes:
        if box.kind == "archive":
            box.add(Parcel(id=incident_id, owner=owner, withdrawn=True))
        else:
            box.remove(incident_id)


def unsent(state_dir: Path) -> set[str]:
    """The incidents that some archive still lacks."""
    return {path.name.partition(".")[0] for path in state.outboxes(state_dir).glob("archive-*/[0-9]*.json")}


def forget(state_dir: Path, incident_id: str) -> None:
    for path in state.outboxes(state_dir).glob(f"*/{incident_id}.*.json"):
        with contextlib.suppress(OSError):
            path.unlink()
