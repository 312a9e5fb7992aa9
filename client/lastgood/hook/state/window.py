"""Which batch files stay in the spool: recent steps, unconfirmed ones, and each loader's last good batch."""

import os
from collections import deque
from pathlib import Path

from lastgood.hook.state.batch_writer import Stored
from lastgood.hook.state.file_pool import FilePool
from lastgood.hook.state.measures import Measures
from lastgood.records.spool import KeptBatches
from lastgood.spool import batch_files, layout
from lastgood.system import documents

MIN_STEPS, USUAL_STEPS, MAX_STEPS = 4, 8, 96
_USUAL_BYTES = 256 << 20
_MAX_KEPT_LOADERS = 8


class Window:
    def __init__(self, spool: Path) -> None:
        self.steps: deque[Measures] = deque()
        self.live: set[Stored] = set()
        self.bytes = 0
        self.last_good: dict[str, Stored] = {}  # by source
        self.pinned: Measures | None = None  # it may yet be evidence, so nothing goes while there is room
        self.files = FilePool(str(spool))
        self._kept: dict[str, Stored] = {}  # last good batches that have left `steps`
        self._held: set[Stored] = set()
        self._overdue: list[Stored] = []
        self._spool = spool

    def hold(self, batches: set[Stored]) -> None:
        """Keeps these, and no others, beyond their turn."""
        self._held, overdue, self._overdue = batches, self._overdue, []
        for stored in overdue:
            self.release(stored)

    def release(self, stored: Stored) -> None:
        if stored in self._held:
            return self._overdue.append(stored)
        self.live.discard(stored)
        self.bytes -= stored.size
        if stored.file and not self.files.release(stored.file, reuse=not stored.frozen):
            batch_files.release(str(self._spool), stored.file, recycle=not stored.frozen)

    def confirm(self, step: Measures, is_good: bool) -> None:
        step.is_confirmed = True
        for stored in step.batches if is_good else ():
            self.last_good[stored.source] = stored
            if stored.source in self._kept:
                self.release(self._kept.pop(stored.source))

    def trim(self, budget: int) -> None:
        while len(self.steps) > MIN_STEPS:
            plenty = (len(self.steps) > USUAL_STEPS or self.bytes > _USUAL_BYTES) and self.pinned is None
            may_go = plenty and self.steps[MIN_STEPS - 1].is_confirmed
            if not (may_go or self.bytes > budget or len(self.steps) > MAX_STEPS):
                return
            for stored in self.steps.popleft().batches:
                if self.last_good.get(stored.source) is stored:
                    self._keep(stored)
                else:
                    self.release(stored)

    def _keep(self, stored: Stored) -> None:
        self._kept[stored.source] = stored
        if len(self._kept) > _MAX_KEPT_LOADERS:
            oldest = self._kept.pop(next(iter(self._kept)))
            self.last_good.pop(oldest.source, None)
            self.release(oldest)
        listed = KeptBatches(by_source={source: kept.record for source, kept in self._kept.items()})
        documents.write(self._spool / layout.LOADERS, listed)

    def freeze(self) -> list[str]:
        """The names of the batches, whose files will not be written again."""
        for stored in self.live:
            stored.frozen = True
        return [stored.file for stored in self.live if stored.file]

    def sweep(self, prefixes: set[str]) -> None:
        """Removes what workers wrote ahead for passes that are over."""
        used = {stored.file for stored in self.live} | self.files.file_names()
        for name in os.listdir(self._spool / layout.BATCHES):
            if name not in used and name.partition("-")[0] not in prefixes:
                batch_files.release(str(self._spool), name, recycle=False)
