"""Which batch files stay in the spool: recent steps, unconfirmed ones, and each loader's last good batch."""

import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from lastgood.guards.learning import FollowedBatch, LoaderLimits
from lastgood.hook.state.mapped_files import MappedFiles
from lastgood.records.spool import FetchRecord, KeptBatches
from lastgood.spool import batch_files, layout
from lastgood.system import documents

MIN_STEPS, USUAL_STEPS, MAX_STEPS = 4, 8, 96
_USUAL_BYTES = 256 << 20
_MAX_KEPT_LOADERS = 8


@dataclass(eq=False, slots=True)
class Stored:
    """A batch in the spool."""

    record: FetchRecord
    size: int
    on_device: dict[str, Sequence[Tensor]]  # ranges to note once their step begins
    number: int = 0  # in the ring of fetches
    followed: FollowedBatch | None = None  # while limits are learned from it
    odd_fields: tuple[LoaderLimits, list[str]] | None = None  # with NaN or inf, and where to note that this did no harm
    frozen: bool = False  # linked from frozen evidence, so its file must not be written again


@dataclass(eq=False, slots=True)
class Entry:
    number: int
    batches: list[Stored]
    good: bool | None = None  # None until the device has finished the step


class Window:
    def __init__(self, spool: Path) -> None:
        self.entries: deque[Entry] = deque()
        self.kept: dict[str, Stored] = {}  # last good batches that have left `entries`
        self.live: set[Stored] = set()
        self.bytes = 0
        self.pinned: Entry | None = None  # it may yet be evidence, so nothing goes while there is room
        self.files = MappedFiles(str(spool))
        self._spool = spool
        self._last_good: dict[str, Stored] = {}

    def store(self, stored: Stored) -> Stored:
        self.live.add(stored)
        self.bytes += stored.size
        return stored

    def release(self, stored: Stored) -> None:
        self.live.discard(stored)
        self.bytes -= stored.size
        if stored.record.file and not self.files.release(stored.record.file, reuse=not stored.frozen):
            recycle = stored.size >= batch_files.LARGE and not stored.frozen
            batch_files.release(str(self._spool), stored.record.file, recycle=recycle)

    def confirm(self, entry: Entry, good: bool) -> None:
        entry.good = good
        for stored in entry.batches if good else ():
            self._last_good[stored.record.source] = stored
            if stored.record.source in self.kept:
                self.release(self.kept.pop(stored.record.source))

    def trim(self, budget: int) -> None:
        while len(self.entries) > MIN_STEPS:
            finished = self.entries[MIN_STEPS - 1].good is not None
            plenty = (len(self.entries) > USUAL_STEPS or self.bytes > _USUAL_BYTES) and self.pinned is None
            if not ((finished and plenty) or self.bytes > budget or len(self.entries) > MAX_STEPS):
                return
            for stored in self.entries.popleft().batches:
                if self._last_good.get(stored.record.source) is stored:
                    self._keep(stored)
                else:
                    self.release(stored)

    def _keep(self, stored: Stored) -> None:
        self.kept[stored.record.source] = stored
        if len(self.kept) > _MAX_KEPT_LOADERS:
            oldest = self.kept.pop(next(iter(self.kept)))
            self._last_good.pop(oldest.record.source, None)
            self.release(oldest)
        listed = KeptBatches(by_source={source: kept.record for source, kept in self.kept.items()})
        documents.write(self._spool / layout.LOADERS, listed)

    def freeze(self) -> list[str]:
        """The names of the batches, whose files will not be written again."""
        for stored in self.live:
            stored.frozen = True
        return [stored.record.file for stored in self.live if stored.record.file]

    def sweep(self, prefixes: set[str]) -> None:
        """Remove what workers wrote ahead for passes that are over."""
        used = {stored.record.file for stored in self.live} | self.files.file_names()
        for name in os.listdir(self._spool / layout.BATCHES):
            if name not in used and name.partition("-")[0] not in prefixes:
                batch_files.release(str(self._spool), name, recycle=False)
