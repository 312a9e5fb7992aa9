"""Takes each batch into the spool as it leaves its loader."""

import weakref
from dataclasses import dataclass
from typing import Any

from lastgood.batches import datasets
from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Fetch, Pass
from lastgood.batches.structure import Parts
from lastgood.hook.device.arena import Arena
from lastgood.hook.rank.spool_writer import SpoolWriter
from lastgood.hook.state import fetch_notes
from lastgood.hook.state.batch_plan import Destination
from lastgood.hook.state.batch_writer import BatchWriter, Stored
from lastgood.hook.state.window import MIN_STEPS, Window
from lastgood.records.codec import to_json
from lastgood.records.spool import FetchRecord
from lastgood.system.warnings import warn_once
from lastgood.tensors.rng import States

_MAX_WRITERS = 8
_SPARE_BATCHES = 3  # fetched ahead by the script, or each loader's last good one


@dataclass
class PassNotes:
    """The recorder's payload of a pass."""

    where: Destination  # for its workers
    writer: BatchWriter
    record: dict[str, Any]  # what the JSON of all its FetchRecords has in common
    batches: int  # that may be in the spool at once
    has_workers: bool
    fetching: dict[str, Any]  # the JSON of its FetchNote, but for the indices
    fetch_began: float = 0.0
    rng: States | None = None  # as that fetch began


class Intake:
    def __init__(self, spool: SpoolWriter, window: Window, contents: bool) -> None:
        self.reserved = 0  # bytes that the batches need, before the weights get any
        self.arena: Arena | None = None  # once the rank has a device
        self.passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._spool, self._window, self._contents = spool, window, contents
        self._opened = 0
        self._writers: dict[str, BatchWriter] = {}  # by source

    def open(self, pass_: Pass, loader: Loader | None = None) -> PassNotes:
        """Prepares for a pass. `loader` is None for batches that come from none."""
        self._opened += 1
        source, batches = pass_.source, MIN_STEPS + (loader.ahead if loader else 0) + _SPARE_BATCHES
        share = self._spool.budget // batches
        where = Destination(str(self._spool.folder), str(self._opened), share, self._contents, source.key)
        if loader and loader.workers:
            for other in self.passes if loader.keeps_workers else ():
                if (its := other.loader()) and its.original() is loader.original():
                    where, other.ended = other.payload.where, True  # the workers keep what they began with
            fetch_notes.forget_ended_workers(self._spool.folder)
            self._window.sweep({other.payload.where.prefix for other in self.passes if not other.is_over})
        record = FetchRecord(source=source.key[:200], kind=source.kind, ordinal=source.ordinal, pass_=pass_.number)
        record.earlier_batches, record.task = pass_.earlier_batches, source.task
        record.listing = datasets.listing(loader.dataset) if loader and loader.has_indices else None
        writer = self._writer_for(where)
        known, workers = to_json(record), loader.workers if loader else 0
        note = {"record": known, "workers": workers}
        if loader and loader.dataset is not None and not loader.has_indices:
            note["is_stream"] = True
        pass_.payload = PassNotes(where, writer, known, batches, bool(workers), note)
        self.passes.add(pass_)
        return pass_.payload

    def _writer_for(self, where: Destination) -> BatchWriter:
        """The writer of the loader's last pass, if it fits, since it has a plan."""
        writer = self._writers.pop(where.source, None)
        if writer is None or writer.where.max_bytes != where.max_bytes:
            writer = BatchWriter(where, self._window.files.write)
        self._writers[where.source] = writer
        if len(self._writers) > _MAX_WRITERS:
            del self._writers[next(iter(self._writers))]
        return writer

    def store(self, fetch: Fetch, parts: Parts, wait: float) -> Stored:
        """Writes the batch, unless a worker has. It becomes the fetch's payload."""
        notes: PassNotes = fetch.pass_.payload or self.open(fetch.pass_)
        if (stored := fetch.payload) is None:
            built_with = fetch.built_with or notes.rng
            stored = fetch.payload = notes.writer.write(fetch.batch, parts, fetch.indices, built_with, self.arena)
        if stored.problem:
            warn_once("budget", f"recording less than a whole batch: {stored.problem}")
        own = {"position": fetch.pass_.fetched, "file": stored.file, "wait": wait, "fields": stored.fields}
        stored.record, self.reserved = notes.record | own, max(self.reserved, stored.size * notes.batches)
        self._window.live.add(stored)
        self._window.bytes += stored.size
        return stored
