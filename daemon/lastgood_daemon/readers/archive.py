"""An archive, which holds every node's incidents."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

from lastgood.archive.catalog import Catalog, Entry, time_of
from lastgood.archive.storage import NotThereError, Storage
from lastgood.bundle.manifest import ID_PATTERN, Bundle
from lastgood.records.summaries import ArchiveRecord, Summary
from lastgood.system.text import job_label
from lastgood_daemon.store.store import UnknownIncidentError
from lastgood_daemon.terminal import say

_MAX_LISTED = 20_000
_NEAR_SECONDS = 3 * 3600  # far more than one failure's nodes are apart


class ArchiveReader:
    def __init__(self, url: str) -> None:
        self._catalog = Catalog(Storage(url))
        self.address: str | None = self._catalog.storage.name
        self._listed: dict[str, tuple[Entry, ArchiveRecord]] = {}  # it spares each node's first `open` a listing
        self._opened: dict[str, tuple[Entry, Bundle]] = {}

    def _newest_first(self, job: str) -> Iterator[Entry]:
        return (entry for entry in self._catalog.newest_first() if not job or entry.job == job_label(job))

    def _summaries(self, entries: Iterable[Entry], job: str) -> list[Summary]:
        records = self._catalog.records(entries)
        self._listed |= {entry.id: (entry, record) for entry, record in records.items()}
        return [record.summary for record in records.values() if job in ("", record.summary.job)]

    def summaries(self, job: str = "") -> list[Summary]:
        entries = list(itertools.islice(self._newest_first(job), _MAX_LISTED))
        if len(entries) == _MAX_LISTED:
            say(f"listing only the archive's newest {_MAX_LISTED} bundles; --job narrows the list")
        return self._summaries(entries, job)

    def around(self, moment: float, job: str, seconds: float = _NEAR_SECONDS) -> list[Summary]:
        entries = self._catalog.around(moment, seconds)
        return self._summaries((entry for entry in entries if entry.job == job_label(job)), "")

    def near(self, wanted: str, job: str = "") -> list[Summary]:
        """The summaries needed to join the failure that `wanted` names, without reading a year of others."""
        if ID_PATTERN.fullmatch(wanted):
            found = list(filter(None, [self._catalog.entry(wanted)]))
        elif wanted == "last":  # a damaged record must not hide the one before it
            found = list(itertools.islice((e for e in self._newest_first(job) if self._summaries([e], job)), 1))
        else:
            found = list(
                itertools.islice((entry for entry in self._newest_first(job) if entry.id.endswith(wanted)), 16)
            )
        return [summary for entry in found for summary in self.around(time_of(entry.id), entry.job)]

    def open(self, incident_id: str) -> Bundle:
        for _ in range(3):  # its node may replace it between any two of these reads
            entry, record = self._listed.pop(incident_id, (None, None))
            if (entry := entry or self._catalog.entry(incident_id)) is None:
                raise UnknownIncidentError(incident_id, f"the archive {self.address}")
            with contextlib.suppress(NotThereError):
                self._opened[incident_id] = entry, self._catalog.open(entry, record or self._catalog.record(entry))
                return self._opened[incident_id][1]
        raise NotThereError(f"incident {incident_id} in the archive is damaged: its manifest is missing")

    def read(self, incident_id: str, path: str, offset: int) -> Iterator[bytes]:
        """Reads a file of the bundle that was opened last."""
        return self._catalog.read(*self._opened[incident_id], path, offset)
