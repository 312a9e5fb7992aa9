"""Gives each loader its source, which is the same in a replay, and counts the passes over it."""

import itertools
import weakref
from collections import Counter

from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Pass, Source
from lastgood.records.kinds import SourceKind

_MAX_SOURCES = 4096
_MAX_ALIKE = 32


class Sources:
    def __init__(self, task: str | None = None) -> None:
        self.task = task
        self.by_key: dict[str, Source] = {}
        self._of_kind: Counter[SourceKind] = Counter()
        self._loose_passes: dict[str, Pass] = {}

    def _source(self, key: str, kind: SourceKind) -> Source:
        if key not in self.by_key:
            if len(self.by_key) >= _MAX_SOURCES:
                self._of_kind[self.by_key.popitem()[1].kind] -= 1
            self.by_key[key] = Source(key, kind, self._of_kind[kind], self.task)
            self._of_kind[kind] += 1
        return self.by_key[key]

    def _source_of(self, loader: Loader) -> Source:
        """A loader's source. Loaders of one shape share it, as when each epoch builds one, unless read side by side."""
        keys = (loader.key, *(f"{loader.key}#{number}" for number in range(2, _MAX_ALIKE)))
        alike = [self.by_key[key] for key in itertools.takewhile(self.by_key.__contains__, keys)]
        own = [source for source in alike if source.latest_loader() is loader.original()]
        fitting = own or [source for source in alike if not source.is_open]
        return fitting[0] if fitting else self._source(keys[min(len(alike), len(keys) - 1)], SourceKind.LOADER)

    def new_pass(self, loader: Loader, held: bool) -> Pass:
        source = self._source_of(loader)
        source.passes += 1
        pass_ = Pass(
            source,
            source.passes,
            told_epoch=loader.epoch,
            held=held,
            earlier_batches=source.batches,
            endless_epoch=loader.endless_epoch,
            has_indices=loader.has_indices,
        )
        source.latest_loader, source.latest_pass, pass_.loader = loader.original, weakref.ref(pass_), loader.weakly()
        return pass_

    def loose_pass(self, key: str, kind: SourceKind) -> Pass:
        """The one pass of batches that come from no loader."""
        if key not in self._loose_passes:
            self._loose_passes[key] = Pass(self._source(key, kind), 1)
        return self._loose_passes[key]
