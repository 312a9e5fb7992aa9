"""Empties the archive's outbox. Weights go on a thread of their own, so that a verdict never waits behind them."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from lastgood.archive.sending import SMALL_BYTES, DamagedError, Sender, size_without_weights
from lastgood.archive.storage import ArchiveError
from lastgood.bundle.manifest import Bundle
from lastgood.bundle.tensors import CHUNK
from lastgood.errors import LastgoodError
from lastgood.settings import LOCAL, Settings
from lastgood_daemon.readers.lookup import Reader, open_reader
from lastgood_daemon.store.outbox import Outbox, Parcel
from lastgood_daemon.store.store import UnknownIncidentError, summarise

_POLL_SECONDS = 0.05


class Archiver:
    def __init__(self, settings: Settings, box: Outbox) -> None:
        self._box, self._problems = box, dict[Path, str]()
        self.given_up: list[str] = []  # why, for each parcel that no retry would help
        self._reader = functools.cache(lambda daemon: open_reader(daemon or LOCAL, settings))
        self._sender = functools.cache(lambda owner: Sender(settings.archive or "", owner))

    def run(self) -> list[str]:
        """Returns the problems. A parcel that has one stays, and does not hold up the others."""
        begun: set[Path] = set()  # their small files are there
        large: threading.Thread | None = None
        while True:
            busy_with = large.name if large and large.is_alive() else None
            waiting = {path: parcel for path, parcel in self._box.waiting().items() if path not in self._problems}
            if not waiting and not busy_with:
                return [problem for path, problem in self._problems.items() if path.exists()]  # else superseded
            fresh = (
                path for path, p in waiting.items() if path not in begun and not (p.withdrawn and p.id == busy_with)
            )
            if path := next(fresh, None):
                self._attempt(self._withdraw if waiting[path].withdrawn else self._send_small, path, waiting[path])
                begun.add(path)
            elif not busy_with:
                path, parcel = next(iter(waiting.items()))
                large = threading.Thread(target=self._attempt, args=(self._send_all, path, parcel), name=parcel.id)
                large.start()
            elif large:
                large.join(_POLL_SECONDS)

    def _attempt(self, send: Callable[[Parcel], bool], path: Path, parcel: Parcel) -> None:
        try:
            if send(parcel):
                path.unlink(missing_ok=True)
            self._heartbeat()
        except UnknownIncidentError:
            path.unlink(missing_ok=True)
        except DamagedError as error:
            self._problems[path] = f"{error}, so incident {parcel.id} is not archived"
            self.given_up.append(self._problems[path])
            path.unlink(missing_ok=True)
        except Exception as error:
            why = str(error) if isinstance(error, LastgoodError | OSError) else type(error).__name__
            self._problems[path] = why if isinstance(error, ArchiveError) else f"cannot archive {parcel.id}: {why}"

    def _heartbeat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._box.lock)

    def _withdraw(self, parcel: Parcel) -> bool:
        self._sender(parcel.owner).withdraw(parcel.id)
        return True

    def _send_small(self, parcel: Parcel) -> bool:
        return self._send(parcel, lambda _: SMALL_BYTES)

    def _send_all(self, parcel: Parcel) -> bool:
        return self._send(parcel, size_without_weights) or self._send(parcel, lambda bundle: bundle.size)

    def _send(self, parcel: Parcel, limit: Callable[[Bundle], int]) -> bool:
        """Sends a bundle. Returns True if the archive has the whole of it."""
        reader, sender = self._reader(parcel.daemon), self._sender(parcel.owner)
        while True:
            version, bundle = time.time_ns(), reader.open(parcel.id)
            summary = replace(summarise(bundle.incident), final=bundle.incident.final)
            read = functools.partial(self._read, reader, bundle)
            try:
                return sender.send(bundle, summary, read, version, limit(bundle))
            except (LastgoodError, OSError) as error:
                if isinstance(error, ArchiveError) or reader.open(parcel.id) == bundle:
                    raise  # else it has been replaced, or moved by a daemon that adopted its capture

    def _read(self, reader: Reader, bundle: Bundle, name: str) -> Iterator[bytes]:
        for chunk in reader.read(bundle.id, name, 0) if reader.address else _chunks(bundle, name):
            self._heartbeat()
            yield chunk


def _chunks(bundle: Bundle, name: str) -> Iterator[bytes]:
    try:
        path = bundle.path(name)
    except LastgoodError as error:
        raise DamagedError(str(error)) from None
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(CHUNK), b"")
