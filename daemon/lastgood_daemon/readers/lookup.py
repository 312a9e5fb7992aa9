"""Lists and finds incidents, over any number of readers."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, TypeVar

from lastgood.bundle.manifest import ID_PATTERN, MANIFEST, Bundle
from lastgood.errors import LastgoodError
from lastgood.records.summaries import ListEntry, Node, Summary
from lastgood.settings import LOCAL, Settings
from lastgood_daemon.incidents import joining
from lastgood_daemon.readers.archive import ArchiveReader
from lastgood_daemon.readers.local import LocalReader
from lastgood_daemon.store.store import UnknownIncidentError
from lastgood_daemon.terminal import say

Asked = TypeVar("Asked")
Answer = TypeVar("Answer")

log = logging.getLogger(__name__)


class Reader(Protocol):
    address: str | None

    def summaries(self, job: str = "") -> list[Summary]: ...

    def open(self, incident_id: str) -> Bundle:
        """Opens a bundle and checks its manifest. Its files may be on another machine, so get them through `read`."""

    def read(self, incident_id: str, path: str, offset: int) -> Iterator[bytes]: ...


def open_reader(address: str, settings: Settings) -> Reader:
    if address == LOCAL:
        return LocalReader(settings)
    from lastgood_daemon.readers.remote import RemoteReader  # only now: gRPC is slow to import

    return RemoteReader(address, settings)


def open_readers(settings: Settings) -> list[Reader]:
    """The state folder only if nothing else is named, or as the daemon `local`."""
    addresses = settings.daemon or ([] if settings.archive else [LOCAL])
    readers = [open_reader(address, settings) for address in dict.fromkeys(addresses)]
    return [ArchiveReader(settings.archive), *readers] if settings.archive else readers


def ask_all(readers: Sequence[Asked], question: Callable[[Asked], Answer]) -> list[tuple[Asked, Answer]]:
    """One node that is down must not hide the others' answers."""
    answers, errors = [], []
    with ThreadPoolExecutor(32) as threads:
        for reader, future in [(reader, threads.submit(question, reader)) for reader in readers]:
            try:
                answers.append((reader, future.result()))
            except LastgoodError as error:
                errors.append(error)
    if errors and not answers:
        raise errors[0]
    for unanswered in errors:
        say(str(unanswered))
    return answers


def list_incidents(readers: list[Reader], job: str = "", near: str | None = None) -> list[ListEntry]:
    """Lists the incidents of all readers. With `near`, it may leave out all but the failure that this names."""

    def ask(reader: Reader) -> list[Summary]:
        return reader.near(near, job) if near and isinstance(reader, ArchiveReader) else reader.summaries(job)

    answers = ask_all(readers, ask)
    return joining.join_nodes((summary, reader.address) for reader, summaries in answers for summary in summaries)


def find(settings: Settings, wanted: str | None, job: str | None) -> tuple[Reader, str, list[Node]]:
    """An incident by its id, a unique end of it, or `last`; or a job's newest. Also its nodes, if that took a list."""
    if not (settings.archive and wanted and ID_PATTERN.fullmatch(wanted)):
        return _find(open_readers(settings), wanted, job)
    try:
        (archive := ArchiveReader(settings.archive)).open(wanted)
        return archive, wanted, []
    except LastgoodError:  # the archive may be a standing setting, and this incident may not have reached it
        for address in settings.daemon or [LOCAL]:
            with contextlib.suppress(LastgoodError):
                (reader := open_reader(address, settings)).open(wanted)
                return reader, wanted, []
        raise


def _find(readers: list[Reader], wanted: str | None, job: str | None) -> tuple[Reader, str, list[Node]]:
    if len(readers) == 1 and wanted and ID_PATTERN.fullmatch(wanted):
        return readers[0], wanted, []
    if not wanted and not job:
        raise LastgoodError("name an incident: its id from `lastgood list`, `last`, or --job NAME")
    matches = joining.named(list_incidents(readers, job or "", wanted or "last"), wanted or "last")
    if len(matches) > 1:
        raise LastgoodError(f"{len(matches)} incidents end in {wanted}: give more of the id")
    if not matches:
        raise UnknownIncidentError(wanted or f"of job {job}")
    node, entry = matches[0]
    return next(reader for reader in readers if reader.address == node.daemon), node.id, entry.nodes


def nodes_of(reader: Reader, incident_id: str) -> list[Node]:
    """An incident's nodes. It is empty if the list cannot be had, which is no reason to withhold the incident."""
    try:
        entries = list_incidents([reader], near=incident_id)
        return next((entry.nodes for _, entry in joining.named(entries, incident_id)), [])
    except (LastgoodError, OSError) as error:
        log.debug("cannot list the nodes of incident %s: %s", incident_id, error)
        return []


def bundle_at(name: str | None) -> Bundle | None:
    """The bundle that a path names: its folder, its manifest, or a folder that holds it and no other."""
    if not name or not ("/" in name or Path(name).exists()):
        return None
    path = Path(name)
    inside = [found.parent for found in path.glob(f"[!.]*/{MANIFEST}")] if path.is_dir() else []
    if path.name == MANIFEST:
        path = path.parent
    elif len(inside) == 1 and not (path / MANIFEST).exists():
        path = inside[0]
    return Bundle.open(path.absolute())
