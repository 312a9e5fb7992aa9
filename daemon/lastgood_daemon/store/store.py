"""The incidents on disk. Several daemons may share one store, also over NFS, so it uses renames and no database.

incidents/ID/record.json   the owner, a summary, and the name of the current bundle: the commit point
incidents/ID/bundle-N/     a bundle, never changed once it is named
index.jsonl                copies of final records, which spare a list most of its reads; it may be deleted
"""

import contextlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from lastgood import state
from lastgood.bundle.manifest import ID_PATTERN, MANIFEST, Bundle
from lastgood.errors import LastgoodError
from lastgood.records.codec import from_json
from lastgood.records.incidents import Incident
from lastgood.records.summaries import StoreRecord, Summary
from lastgood.settings import Settings
from lastgood.system import documents, locks
from lastgood_daemon.store import outbox
from lastgood_daemon.store.assembly import BundleParts, assemble

FORMAT = 1
RECORD = "record.json"
_INDEXED_FROM = 100  # incidents
_UPLOAD_LOCK = ".lock"
_UNPOSTED = ".unposted"  # beside a record that the outboxes have not been told of
_ABANDONED_SECONDS = 3600
_MAX_TEXT, _MAX_NUMBER = 255, 2**63

log = logging.getLogger(__name__)


class UnknownIncidentError(LastgoodError):
    def __init__(self, incident_id: str, where: str | None = None) -> None:
        super().__init__(f"{f'{where}: ' if where else ''}no incident {incident_id[:80]}")


def summarise(incident: Incident) -> Summary:
    """An incident's summary. It is bounded whatever a client sent, since it goes into everyone's list."""
    summary = Summary(id=incident.id, role=incident.role)
    for name in ("job", "host", "family", "verdict", "origin"):
        setattr(summary, name, str(getattr(incident, name))[:_MAX_TEXT])
    for name in ("restart", "rank", "epoch", "step", "time"):
        if (number := getattr(incident, name)) is not None and abs(number) < _MAX_NUMBER:  # NaN is not
            setattr(summary, name, number)
    if incident.local_ranks and abs(first := min(incident.local_ranks)) < _MAX_NUMBER:
        summary.first_rank = first
    return summary


class Store:
    def __init__(self, settings: Settings) -> None:
        self.folder = state.incidents(settings.state_dir)
        self.limit = settings.store_limit
        self.errors = self.bytes = self.count = 0
        self._index = settings.state_dir / "index.jsonl"
        self._max_age = settings.store_days * 86400
        self._state_dir, self._outboxes = settings.state_dir, outbox.outboxes(settings)

    def record(self, incident_id: str) -> StoreRecord | None:
        if not ID_PATTERN.fullmatch(incident_id):
            return None
        try:
            with open(f"{self.folder}/{incident_id}/{RECORD}", "rb", buffering=0) as file:
                record = documents.parse(StoreRecord, file.read(1 << 16), RECORD)
        except FileNotFoundError:
            return None
        except (OSError, LastgoodError) as error:
            log.debug("passing over incident %s: %s", incident_id, error)
            return None
        return record if record.summary.id == incident_id and record.owner and record.size >= 0 else None

    def _has_record(self, incident_id: str) -> bool:
        return bool(ID_PATTERN.fullmatch(incident_id)) and os.path.exists(self.folder / incident_id / RECORD)

    def records(self) -> Iterator[StoreRecord]:
        try:
            names = set(os.listdir(self.folder))
        except (FileNotFoundError, NotADirectoryError):
            return
        with contextlib.suppress(OSError, ValueError, LastgoodError), open(self._index, encoding="ascii") as index:
            while lines := index.readlines(1 << 16):
                for record in from_json(list[StoreRecord], json.loads(f"[{','.join(lines)}]"), "the index"):
                    if record.summary.id in names:
                        names.remove(record.summary.id)
                        yield record
        yield from filter(None, map(self.record, names))

    def _records_into_index(self) -> Iterator[StoreRecord]:
        """Yields the records, and renews the index where the disk allows."""
        lines = []
        for record in self.records():
            lines += [documents.encode(record) + "\n"] if record.summary.final else []
            yield record
        draft = self._index.with_name(f".index-{os.urandom(4).hex()}")
        try:
            if len(lines) >= _INDEXED_FROM:
                with open(draft, "w", encoding="ascii") as file:
                    file.writelines(lines)
                draft.replace(self._index)
            else:
                self._index.unlink(missing_ok=True)
        except OSError as error:
            log.debug("cannot renew the index: %s", error)
            with contextlib.suppress(OSError):
                draft.unlink()

    def summaries(self, owner: str | None) -> Iterator[Summary]:
        """The summaries of that owner's incidents, or with None of everyone's."""
        return (record.summary for record in self.records() if owner in (None, record.owner))

    def owner_of(self, incident_id: str) -> str | None:
        return record.owner if (record := self.record(incident_id)) else None

    def summary_of(self, incident_id: str) -> Summary | None:
        return record.summary if (record := self.record(incident_id)) else None

    def open(self, incident_id: str, owner: str | None) -> Bundle:
        for last_try in (False, True):
            record = self.record(incident_id)
            if record is None and owner is None and self._has_record(incident_id):
                raise LastgoodError(f"incident {incident_id} is damaged: its {RECORD} cannot be read")
            if record is None or owner not in (None, record.owner):
                raise UnknownIncidentError(incident_id)
            if record.format > FORMAT:
                raise LastgoodError(f"incident {incident_id} was stored by a newer lastgood: upgrade this one")
            try:
                return Bundle.open(self.folder / incident_id / os.path.basename(record.bundle))
            except LastgoodError:
                if last_try:  # on the first, a newer bundle may just have replaced it
                    raise
        raise AssertionError

    @contextlib.contextmanager
    def uploads(self) -> Iterator[Path]:
        """A folder for one daemon's uploads, from which bundles link their files."""
        folder = Path(tempfile.mkdtemp(prefix=".uploads-", dir=self.folder))
        locks.acquire(folder / _UPLOAD_LOCK)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, owner: str, incident: Incident, parts: BundleParts) -> None:
        folder, name = self.folder / incident.id, f"bundle-{os.urandom(4).hex()}"
        try:
            if (before := self.summary_of(incident.id)) and before.final:
                self._index.unlink(missing_ok=True)
            bundle, summary = assemble(folder / name, incident, parts), summarise(incident)
            summary.final, summary.has_batches = incident.final, bundle.recording is not None
            size = bundle.size + (bundle.folder / MANIFEST).stat().st_size  # a client decides the manifest's too
            record = StoreRecord(
                format=FORMAT, owner=owner, bundle=name, size=size, stored=time.time(), summary=summary
            )
            if self._outboxes:
                (folder / _UNPOSTED).touch()
            documents.write(folder / RECORD, record, durable=True)
            documents.sync(self.folder)
            self._post(owner, incident)
        except Exception as error:
            self.errors += isinstance(error, OSError)
            with contextlib.suppress(OSError):
                folder.rmdir()  # if this was its first bundle
            raise
        for old in folder.iterdir():
            if old.is_dir() and old != bundle.folder:
                shutil.rmtree(old, ignore_errors=True)
        if incident.final:
            self.prune(keep=incident.id)

    def _post(self, owner: str, incident: Incident) -> None:
        if self._outboxes:
            outbox.post(self._outboxes, owner, incident)
            (self.folder / incident.id / _UNPOSTED).unlink(missing_ok=True)

    def remove(self, incident_id: str) -> None:
        """Removes what has turned out to be no incident. The archive's copy goes too."""
        owner = self.owner_of(incident_id)
        self._delete(incident_id)
        if owner:
            with contextlib.suppress(OSError):
                outbox.withdraw(self._outboxes, owner, incident_id)

    def _evict(self, incident_id: str) -> None:
        outbox.forget(self._state_dir, incident_id)
        self._delete(incident_id)

    def _delete(self, incident_id: str) -> None:
        log.debug("removing incident %s", incident_id)
        (self.folder / incident_id / RECORD).unlink(missing_ok=True)
        shutil.rmtree(self.folder / incident_id, ignore_errors=True)

    def prune(self, keep: str | None = None) -> None:
        """Removes expired incidents, and more if the store is too large.

        Over the size limit, the oldest incident of whoever holds the most goes, so a flood hits its own maker. What an
        archive still lacks does not expire, and goes last. One that is over the limit by itself goes first.
        """
        now, unsent = time.time(), outbox.unsent(self._state_dir)
        by_owner: dict[str, list[tuple[float, str, int]]] = {}
        entries = ((r.stored or now, r.summary.id, r.size, r.owner) for r in self._records_into_index())
        ordered = sorted(entries, key=lambda e: (e[2] <= self.limit, e[1] in unsent, e), reverse=True)
        for stored, incident_id, size, owner in ordered:
            if self._max_age and now - stored > self._max_age and incident_id not in unsent:
                self._evict(incident_id)
            else:
                by_owner.setdefault(owner, []).append((stored, incident_id, size))
        sizes = {owner: sum(size for *_, size in held) for owner, held in by_owner.items()}
        count = sum(map(len, by_owner.values()))
        while sum(sizes.values()) > self.limit and (owners := [owner for owner in sizes if by_owner[owner]]):
            _, incident_id, size = by_owner[owner := max(owners, key=sizes.__getitem__)].pop()
            if incident_id != keep:
                self._evict(incident_id)
                sizes[owner] -= size
                count -= 1
        self.bytes, self.count = sum(sizes.values()), count

    def remove_abandoned(self) -> None:
        """What a daemon that died in the middle of a write left behind. What it had finished storing is sent."""
        for mark in self.folder.glob(f"*/{_UNPOSTED}") if self._outboxes else ():
            with contextlib.suppress(OSError, LastgoodError):
                if owner := self.owner_of(mark.parent.name):
                    self._post(owner, self.open(mark.parent.name, None).incident)
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(self.folder)):
                unfinished = entry.name.startswith(".") or not os.path.exists(f"{entry.path}/{RECORD}")
                old = unfinished and time.time() - entry.stat().st_mtime > _ABANDONED_SECONDS
                if old and not locks.is_held(Path(entry.path) / _UPLOAD_LOCK):
                    shutil.rmtree(entry.path, ignore_errors=True)
