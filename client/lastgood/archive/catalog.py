"""Finds incidents in an archive. Names say whose they are, of which job and when, so few files have to be read."""

import calendar
import contextlib
import logging
import re
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from lastgood.archive.storage import ArchiveError, NotPermittedError, NotThereError, Storage
from lastgood.bundle.manifest import ID_PATTERN, Bundle, validate
from lastgood.errors import LastgoodError
from lastgood.records.summaries import ArchiveRecord
from lastgood.system import documents

FORMAT = 1
_MAX_RECORD_BYTES = 1 << 16
_AT_ONCE = 16
_OWNER = re.compile(r"(?:uid-\d+|token)(?:-by-\d+)?", re.ASCII)
_ENTRY = re.compile(rf"({ID_PATTERN.pattern})\.(\d{{1,20}})\.([\w.-]{{1,64}})\.json", re.ASCII)
_MANIFEST = re.compile(r"manifest-[0-9a-f]{16}\.json")

log = logging.getLogger(__name__)


def time_of(incident_id: str) -> float:
    try:
        return calendar.timegm(time.strptime(incident_id[:15], "%Y%m%d-%H%M%S"))
    except ValueError:
        return 0


def folder_of(owner: str, incident_id: str) -> str:
    return f"{owner}/{incident_id[:8]}/{incident_id}"


class Entry(NamedTuple):
    """A file in a day's index."""

    id: str
    version: int
    job: str
    owner: str

    @property
    def path(self) -> str:
        return f"{self.owner}/{self.id[:8]}/index/{self.id}.{self.version}.{self.job}.json"

    @property
    def folder(self) -> str:
        return folder_of(self.owner, self.id)

    @property
    def user(self) -> str:
        """Whose job it was, whether they sent it or a shared daemon did."""
        return self.owner.partition("-by-")[0]


class Catalog:
    """What this user may read of an archive."""

    def __init__(self, storage: Storage, owners: list[str] | None = None) -> None:
        self.storage, self._owners = storage, owners

    def _names(self, folder: str) -> list[str]:
        try:
            return self.storage.names(folder)
        except (NotThereError, NotPermittedError):
            return []

    def owners(self) -> list[str]:
        """The archive's owners. Raises NotThereError if there is no such folder or bucket."""
        return self._owners or sorted(filter(_OWNER.fullmatch, self.storage.names("")))

    def versions(self, owner: str, day: str) -> list[Entry]:
        """The entries of that owner and day, oldest first."""
        found = filter(None, map(_ENTRY.fullmatch, self._names(f"{owner}/{day}/index")))
        return sorted(Entry(name[1], int(name[2]), name[3], owner) for name in found if name[1].startswith(day))

    def _entries(self, places: Iterable[tuple[str, str]]) -> list[Entry]:
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            found = threads.map(lambda place: self.versions(*place), places)
            return list({entry.id: entry for entry in sorted(e for entries in found for e in entries)}.values())

    def newest_first(self) -> Iterator[Entry]:
        """Yields the entries, newest first. Days are listed only as needed: one, then more and more at a time."""
        owners = self.owners()
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            days = dict(zip(owners, map(set, threads.map(self._names, owners)), strict=True))
        left, count = sorted(day for day in set().union(*days.values()) if re.fullmatch(r"\d{8}", day)), 1
        while left:
            left, taken, count = left[:-count], left[-count:], min(2 * count, _AT_ONCE)
            yield from reversed(self._entries((owner, day) for day in taken for owner in owners if day in days[owner]))

    def around(self, moment: float, seconds: float) -> list[Entry]:
        """The entries whose id is within `seconds` of that moment. `seconds` must be less than a day."""
        edges = (max(0, moment - seconds), moment, moment + seconds)
        first, _, last = stamps = [time.strftime("%Y%m%d-%H%M%S", time.gmtime(edge)) for edge in edges]
        places = [(owner, day) for owner in self.owners() for day in {stamp[:8] for stamp in stamps}]
        return [entry for entry in self._entries(places) if first <= entry.id[:15] <= last]

    def entry(self, incident_id: str) -> Entry | None:
        entries = self._entries((owner, incident_id[:8]) for owner in self.owners())
        return next((entry for entry in entries if entry.id == incident_id), None)

    def record(self, entry: Entry) -> ArchiveRecord:
        what = f"incident {entry.id} in the archive"
        record = documents.parse(ArchiveRecord, self.storage.read_small(entry.path, _MAX_RECORD_BYTES), what)
        if record.format > FORMAT:
            raise LastgoodError(f"{what} was stored by a newer lastgood: upgrade this one")
        if record.summary.id != entry.id or not _MANIFEST.fullmatch(record.manifest):
            raise LastgoodError(f"{what} is damaged: its record is another's")
        return record

    def _readable(self, entry: Entry) -> tuple[Entry, ArchiveRecord] | None:
        try:
            with contextlib.suppress(NotThereError):
                return entry, self.record(entry)
            newer = self.entry(entry.id)  # it has replaced this one since the listing
            return newer and (newer, self.record(newer))
        except LastgoodError as error:
            if type(error) is ArchiveError:
                raise
            log.debug("passing over incident %s: %s", entry.id, error)
            return None

    def records(self, entries: Iterable[Entry]) -> dict[Entry, ArchiveRecord]:
        """The entries' records, without any that is damaged."""
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return dict(filter(None, threads.map(self._readable, entries)))

    def open(self, entry: Entry, record: ArchiveRecord) -> Bundle:
        """Opens an entry's bundle. Get its files through `read`."""
        what = f"incident {entry.id} in the archive"
        text = self.storage.read_small(f"{entry.folder}/{record.manifest}", documents.MAX_DOCUMENT_BYTES)
        bundle = Bundle(Path("/dev/null"), validate(documents.decode(text, what), what))
        if bundle.id != entry.id or not all(re.fullmatch("[0-9a-f]{64}", f["sha256"]) for f in bundle.files.values()):
            raise LastgoodError(f"{what} is damaged: its manifest is another's, or has a malformed checksum")
        return bundle

    def read(self, entry: Entry, bundle: Bundle, name: str, offset: int = 0) -> Iterator[bytes]:
        return self.storage.read(f"{entry.folder}/{bundle.files[name]['sha256']}", offset)
