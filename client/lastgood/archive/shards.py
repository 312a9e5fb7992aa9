"""Gets a sharded model's other pieces, which the job's other nodes have put in the archive."""

import contextlib
import hashlib
import logging
import os
import threading
import time
from pathlib import Path

from lastgood.archive.catalog import Catalog, Entry
from lastgood.archive.storage import ArchiveError, NotThereError, Storage
from lastgood.bundle.manifest import Bundle
from lastgood.bundle.shards import files_of
from lastgood.errors import LastgoodError
from lastgood.records.summaries import ArchiveRecord
from lastgood.system.text import job_label

_SAME_FAULT_SECONDS = 120  # ranks reach the gate together; this allows for their clocks
_SEARCHED_SECONDS = 12 * 3600
_STUCK_SECONDS = 30
_POLL_SECONDS = 0.5

log = logging.getLogger(__name__)


def same_failure(records: dict[Entry, ArchiveRecord], restart: int | None, when: float) -> dict[Entry, ArchiveRecord]:
    """The record of each node that is nearest in time. A victim may have noticed some steps later."""
    found = {entry: record for entry, record in records.items() if (record.summary.restart or 0) == (restart or 0)}
    apart = {entry: abs(record.summary.time - when) for entry, record in found.items()}
    near = sorted((entry for entry in found if apart[entry] <= _SAME_FAULT_SECONDS), key=apart.__getitem__)
    users = [entry.user for entry in near]
    user = own if (own := f"uid-{os.getuid()}") in users else next(iter(users), None)
    nearest: dict[tuple[str, int | None], Entry] = {}
    for entry in near:
        if entry.user == user:
            nearest.setdefault((found[entry].summary.host, found[entry].summary.first_rank), entry)
    return {entry: found[entry] for entry in nearest.values()}


class _Fetcher(threading.Thread):
    """A thread, so that its caller can leave it behind in a mount that hangs."""

    def __init__(self, url: str, job: str, fault: tuple[int | None, float], folder: Path) -> None:
        super().__init__(daemon=True)
        self.missing: set[int] = set()
        self.deadline = self.progressed = time.monotonic()
        self._url, self._job, self._fault, self._folder = url, job_label(job), fault, folder
        self._records: dict[Entry, ArchiveRecord] = {}
        self._searched: set[Entry] = set()

    def run(self) -> None:
        while True:
            try:
                self._look(Catalog(Storage(self._url)))
            except NotThereError:
                pass  # no node has written yet, or one has just replaced its bundle
            except (LastgoodError, OSError) as error:
                log.info("cannot fetch shards: %s", error)
                return
            self.progressed = time.monotonic()
            if not self.missing or time.monotonic() + _POLL_SECONDS > self.deadline:
                return
            time.sleep(_POLL_SECONDS)

    def _look(self, catalog: Catalog) -> None:
        listed = [e for e in catalog.around(self._fault[1], _SEARCHED_SECONDS) if e.job == self._job]
        known = {entry: self._records[entry] for entry in listed if entry in self._records}
        self._records = known | catalog.records(entry for entry in listed if entry not in known)
        for entry, record in same_failure(self._records, *self._fault).items():
            if self.missing and entry not in self._searched:
                try:
                    self._take(catalog, entry, catalog.open(entry, record))
                except LastgoodError as error:
                    if type(error) is ArchiveError:
                        raise
                    log.info("passing over incident %s: %s", entry.id, error)
                self._searched.add(entry)

    def _take(self, catalog: Catalog, entry: Entry, bundle: Bundle) -> None:
        for rank in [rank for rank in self.missing if set(files_of(rank)) <= set(bundle.files)]:
            partials = {name: self._folder / f".{os.path.basename(name)}" for name in files_of(rank)}
            try:
                if all(self._copy(catalog, entry, bundle, name, path) for name, path in partials.items()):
                    for path in partials.values():
                        path.replace(path.with_name(path.name[1:]))
                    self.missing = self.missing - {rank}
            finally:
                for path in partials.values():
                    path.unlink(missing_ok=True)

    def _copy(self, catalog: Catalog, entry: Entry, bundle: Bundle, name: str, path: Path) -> bool:
        digest, listed = hashlib.sha256(), bundle.files[name]
        with open(path, "wb") as file:
            for data in catalog.read(entry, bundle, name):
                digest.update(data)
                file.write(data)
                self.progressed = time.monotonic()
                if file.tell() > listed["size"]:
                    break
        return digest.hexdigest() == listed["sha256"]


def fetch_shards(
    url: str,
    job: str,
    restart: int | None,
    missing: set[int],
    folder: Path,
    wait_seconds: float,
    when: float,
) -> set[int]:
    """Puts `rank-N.safetensors` and `rank-N.json` into `folder` for each missing rank that it finds, and returns those.

    `when` is the time of the fault.
    It waits up to `wait_seconds` for bundles to appear; copying may take longer. A broken archive gives no error.
    """
    fetcher = _Fetcher(url, job, (restart, when), folder)
    fetcher.missing, fetcher.deadline = set(missing), time.monotonic() + wait_seconds
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    fetcher.start()
    while fetcher.is_alive() and time.monotonic() - fetcher.progressed < _STUCK_SECONDS:
        fetcher.join(0.1)
    return missing - fetcher.missing
