"""Copies a bundle to an archive. Each version that a reader can see is a whole bundle, with all that it lists."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from lastgood.archive.catalog import FORMAT, Catalog, Entry, folder_of
from lastgood.archive.storage import NotThereError, Storage
from lastgood.bundle.manifest import Bundle, checksum, is_replayed
from lastgood.errors import LastgoodError
from lastgood.records.summaries import ArchiveRecord, Summary
from lastgood.system import documents
from lastgood.system.documents import Json
from lastgood.system.text import job_label

SMALL_BYTES = 8 << 20
_AT_ONCE = 4
_WEIGHTS = ("weights/", "shards/")
_NOT_THERE = "they have not reached the archive"

Read = Callable[[str], Iterable[bytes]]  # a bundle's file, by its name


class DamagedError(LastgoodError):
    """A file differs from its manifest. So it also seems when a newer bundle has replaced this one."""


def size_without_weights(bundle: Bundle) -> int:
    return sum(entry["size"] for name, entry in bundle.files.items() if not name.startswith(_WEIGHTS))


def _without(bundle: Bundle, is_dropped: Callable[[str], bool], what: str, recording: Json) -> Bundle:
    incident = {**bundle.manifest["incident"], "has_state": False}
    incident["lacks"] = [*incident.get("lacks", []), f"{what}: {_NOT_THERE}"]
    files = {name: entry for name, entry in bundle.files.items() if not is_dropped(name)}
    manifest = {**bundle.manifest, "incident": incident, "recording": recording, "files": files}
    return Bundle(bundle.folder, {**manifest, "checksum": checksum(manifest)})


def editions(bundle: Bundle) -> Iterator[Bundle]:
    """The bundle, then smaller and smaller ones that say what they lack."""
    yield bundle
    recording = bundle.manifest["recording"]
    light = recording and {**recording, "weights": {"snapshots": [], "absent": _NOT_THERE}}
    yield _without(bundle, lambda name: name.startswith(_WEIGHTS), "the weights", light)

    def is_large(name: str) -> bool:
        return is_replayed(name) or name.startswith(_WEIGHTS) or bundle.files[name]["size"] > SMALL_BYTES

    yield _without(bundle, is_large, "the batches and weights", {})


def _checked(chunks: Iterable[bytes], name: str, listed: Json) -> Iterator[bytes]:
    """Yields a file's chunks, and the last only after its checksum, so that a file of the right size is right."""
    digest, last = hashlib.sha256(), b""
    try:
        for chunk in chunks:
            yield last
            digest.update(last := chunk)
    except OSError as error:  # not the archive's
        raise LastgoodError(f"cannot read {name}: {error.strerror}") from None
    if digest.hexdigest() != listed["sha256"]:
        raise DamagedError(f"{name} does not match its checksum")
    yield last


def owner_folder(owner: str) -> tuple[str, int | None]:
    """The folder for an owner's incidents, and the uid that may read it beside this one.

    A shared daemon keeps its own folder for each user: in the user's, they could lead its writes astray.
    """
    uid = owner.removeprefix("uid:")
    if uid == str(os.getuid()):
        return f"uid-{uid}", None
    return (f"uid-{uid}-by-{os.getuid()}", int(uid)) if uid.isdecimal() else (f"token-by-{os.getuid()}", None)


class Sender:
    def __init__(self, url: str, owner: str) -> None:
        self.owner, reader = owner_folder(owner)
        self.storage = Storage(url, reader)
        self.catalog = Catalog(self.storage, [self.owner])

    def _present(self, incident_id: str) -> dict[str, int]:
        with contextlib.suppress(NotThereError):
            return self.storage.sizes(folder_of(self.owner, incident_id))
        return {}

    def send(self, bundle: Bundle, summary: Summary, read: Read, version: int, limit: int) -> bool:
        """Sends the fullest edition that takes no more than `limit` new bytes. True if that was the whole bundle.

        `version` must grow with the time at which the bundle was opened.
        """
        present, folder = self._present(bundle.id), folder_of(self.owner, bundle.id)
        for edition in editions(bundle):
            absent = {e["sha256"]: name for name, e in edition.files.items() if present.get(e["sha256"]) != e["size"]}
            if sum(bundle.files[name]["size"] for name in absent.values()) <= limit:
                break

        def copy(name: str) -> None:
            listed = bundle.files[name]
            self.storage.write(f"{folder}/{listed['sha256']}", _checked(read(name), name, listed), listed["size"])

        threads = ThreadPoolExecutor(_AT_ONCE)
        try:
            list(threads.map(copy, sorted(absent.values(), key=lambda name: bundle.files[name]["size"])))
        finally:
            threads.shutdown(cancel_futures=True)
        manifest = f"manifest-{edition.manifest['checksum'][:16]}.json"
        self.storage.write(f"{folder}/{manifest}", [json.dumps(edition.manifest).encode()])
        summary = replace(summary, has_batches=bool(edition.manifest["recording"]))
        record = ArchiveRecord(format=FORMAT, manifest=manifest, size=edition.size, summary=summary)
        entry = Entry(bundle.id, version, job_label(summary.job), self.owner)
        self._check(edition, manifest)
        self.storage.write(entry.path, [documents.encode(record).encode()])
        try:
            self._check(edition, manifest)
        except NotThereError:
            self.storage.remove(entry.path)
            raise
        for old in self._versions(bundle.id)[:-1]:
            self.storage.remove(old.path)
        if summary.final and edition is bundle:
            self._remove_files(bundle.id, set(present) - {manifest, *(e["sha256"] for e in bundle.files.values())})
        return edition is bundle

    def _check(self, bundle: Bundle, manifest: str) -> None:
        """A mount that drops leaves an empty folder, in which writing goes on without an error."""
        present = self._present(bundle.id)
        if manifest not in present or any(present.get(e["sha256"]) != e["size"] for e in bundle.files.values()):
            raise NotThereError(f"cannot use the archive {self.storage.name}: files that were sent to it have gone")

    def _versions(self, incident_id: str) -> list[Entry]:
        return [entry for entry in self.catalog.versions(self.owner, incident_id[:8]) if entry.id == incident_id]

    def _remove_files(self, incident_id: str, names: Iterable[str]) -> None:
        for name in names:
            self.storage.remove(f"{folder_of(self.owner, incident_id)}/{name}")

    def withdraw(self, incident_id: str) -> None:
        """Removes what has turned out to be no incident."""
        for entry in self._versions(incident_id):
            self.storage.remove(entry.path)
        self._remove_files(incident_id, self._present(incident_id))
