"""Takes each batch into the spool as it leaves its loader, and has it screened."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from lastgood.batches import datasets
from lastgood.batches.sources import Pass
from lastgood.batches.structure import Parts, take_apart
from lastgood.hook.device.arena import Arena
from lastgood.hook.device.devices import CpuDevice, Device
from lastgood.hook.rank.spool_writer import SpoolWriter
from lastgood.hook.state.batch_writer import Destination, Lag, Written, write_batch
from lastgood.hook.state.window import MIN_STEPS, Stored, Window
from lastgood.records.batches import Indices
from lastgood.records.kinds import SourceKind
from lastgood.records.spool import FetchRecord
from lastgood.system.warnings import warn_once
from lastgood.tensors.rng import States

_ARENA_BYTES = 256 << 20
_SPARE_BATCHES = 3  # fetched ahead by the script, or each loader's last good one


@dataclass
class PassNotes:
    destination: Destination
    ahead: int = 0  # batches that workers hold ready
    has_indices: bool = True
    listing: str | None = None
    fetch_began: float = 0.0
    rng: States | None = None  # as that fetch began


class Intake:
    def __init__(self, spool: SpoolWriter, contents: bool, device_of: Callable[[Iterable[Any]], Device]) -> None:
        """`device_of(leaves)` gives the rank's device, which these tensors may be the first to show."""
        self.window = Window(spool.folder)
        self.reserved = 0  # bytes that the batches need, before the weights get any
        self._spool, self._contents, self._device_of = spool, contents, device_of
        self._arena: Arena | None = None
        self.notes: weakref.WeakKeyDictionary[Pass, PassNotes] = weakref.WeakKeyDictionary()
        self._passes = 0

    def open(self, pass_: Pass, loader: Any = None) -> PassNotes:
        """Without a loader for batches that come from none."""
        ahead = loader.num_workers * (loader.prefetch_factor or 1) if loader is not None else 0
        self._passes += 1
        share = self._spool.budget // (MIN_STEPS + ahead + _SPARE_BATCHES)
        notes = PassNotes(
            Destination(str(self._spool.folder), str(self._passes), share, self._contents, pass_.source.key)
        )
        if loader is not None:
            notes.ahead = ahead
            notes.has_indices = not isinstance(loader.dataset, IterableDataset)
            notes.listing = datasets.listing(loader.dataset) if notes.has_indices else None
            for other, others in list(self.notes.items()):
                if other.loader() is loader and loader.persistent_workers:
                    notes.destination = others.destination  # those workers keep what they were started with
                    other.ended = True
        if ahead:
            self.window.sweep({others.destination.prefix for other, others in self.notes.items() if not other.is_over})
        self.notes[pass_] = notes
        return notes

    def restore(self) -> None:
        self.window.files.restore()
        if self._arena:
            self._arena.restore()

    def abandoned_passes(self) -> list[Pass]:
        return [pass_ for pass_ in self.notes if pass_.is_over and not pass_.ended]

    def write(self, pass_: Pass, batch: Any, parts: Parts, indices: Indices, rng: States | None = None) -> Written:
        is_settled = pass_.fetched > 0 and pass_.source.kind == SourceKind.LOADER  # its first batch showed the device
        device = self._device = self._device_of(() if is_settled else parts.leaves.values())
        lag = None if isinstance(device, CpuDevice) else Lag(device.holds, self._copy_out)
        written = write_batch(batch, parts, self.notes[pass_].destination, indices, rng, lag, self.window.files.write)
        if self._arena:
            self._arena.end_batch()
        return written

    def _copy_out(self, tensor: torch.Tensor) -> int | None:
        if self._arena is None:
            capacity = max(4096, min(self._spool.budget // 4, _ARENA_BYTES, max(16 << 20, 64 * tensor.nbytes)))
            self._arena = Arena(self._spool.folder, self._device, capacity)
            self._spool.budget -= capacity
        return self._arena.copy(tensor)

    def store_unbuilt(self, pass_: Pass, indices: Indices, rng: States | None) -> Stored:
        stored = self.store(pass_, self.write(pass_, None, take_apart(None), indices, rng), 0.0)
        stored.record.unbuilt = True
        return stored

    def store(self, pass_: Pass, written: Written, wait: float) -> Stored:
        if written.problem:
            warn_once("budget", f"recording less than a whole batch: {written.problem}")
        record = FetchRecord(
            source=pass_.source.key[:200],
            kind=pass_.source.kind,
            ordinal=pass_.source.ordinal,
            earlier_batches=pass_.earlier_batches,
            listing=self.notes[pass_].listing,
            pass_=pass_.number,
            position=pass_.fetched,
            file=written.file,
            wait=wait,
            fields=written.fields,
        )
        self.reserved = max(self.reserved, written.size * (MIN_STEPS + self.notes[pass_].ahead + _SPARE_BATCHES))
        return self.window.store(Stored(record, written.size, written.on_device))
