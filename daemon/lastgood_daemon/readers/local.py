"""The store, and the captures that no daemon has taken yet."""

from collections.abc import Iterator

from lastgood.bundle.manifest import Bundle
from lastgood.bundle.tensors import file_range
from lastgood.records.incidents import Incident
from lastgood.records.kinds import Verdict
from lastgood.records.summaries import Summary
from lastgood.settings import Settings
from lastgood_daemon.incidents.orphans import find_orphans
from lastgood_daemon.store import assembly
from lastgood_daemon.store.store import Store, summarise


class LocalReader:
    address: str | None = None

    def __init__(self, settings: Settings) -> None:
        self.store, self._state_dir = Store(settings), settings.state_dir

    def _orphans(self) -> Iterator[tuple[Incident, Bundle]]:
        """The captures that say more than the store. A relay can die before it has sent its batches."""
        for orphan in find_orphans(self._state_dir):
            if orphan.incident:
                stored = self.store.summary_of(orphan.incident.id)
                if not (stored and (stored.has_batches or stored.verdict == Verdict.REPRODUCED or orphan.is_held)):
                    yield orphan.incident, orphan.capture

    def summaries(self, job: str = "") -> list[Summary]:
        found = {stored.id: stored for stored in self.store.summaries(None)}
        found |= {incident.id: summarise(incident) for incident, _ in self._orphans()}
        return [summary for summary in found.values() if job in ("", summary.job)]

    def open(self, incident_id: str) -> Bundle:
        stored = self.store.summary_of(incident_id)
        for incident, capture in () if stored and stored.has_batches else self._orphans():
            if incident.id == incident_id:
                folder = capture.folder / ".bundle"  # of links, and gone with the capture
                if folder.exists():
                    return Bundle.open(folder)
                return assembly.assemble(folder, incident, assembly.BundleParts(capture))
        return self.store.open(incident_id, None)

    def read(self, incident_id: str, path: str, offset: int) -> Iterator[bytes]:
        found = self.open(incident_id).path(path)
        with open(found, "rb") as file:
            yield from file_range(file, offset, found.stat().st_size - offset)
