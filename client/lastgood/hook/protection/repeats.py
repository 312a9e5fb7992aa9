"""Tells a fault that comes again with the same samples from a new one, and narrows those samples down.

A sample moves between ranks, so they pool what they know at each dropped update. All then come to the same answer.
"""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from lastgood.batches import quarantine
from lastgood.batches.sources import Pass
from lastgood.guards import causes
from lastgood.guards.agreement import Peers, place_in_job
from lastgood.guards.gate import Decision
from lastgood.records.batches import Indices, as_list
from lastgood.steps.observer import Step

_MAX_BATCHES, _MAX_SAMPLES, _MAX_SERIES = 256, 8192, 128  # the first two are of one update
_INDEX_BITS, _DATASET_BITS = 36, 16  # of a sample's key, which must fit in a float64


@dataclass
class Series:
    """Dropped updates of one cause, with the samples that were in all of them and in no good update between."""

    code: int
    keys: set[int]
    count: int = 1


class Repeats:
    def __init__(self) -> None:
        self.series: list[Series] = []
        self._batches: deque[tuple[Pass, Indices]] = deque(maxlen=_MAX_BATCHES)  # behind the open update
        self._is_dropped = False
        self._suspected: set[int] = set()
        self._cleared: set[int] = set()  # on this rank, since the last drop
        self._prefixes: weakref.WeakKeyDictionary[Pass, int] = weakref.WeakKeyDictionary()

    def step_began(self, step: Step, *, begins_update: bool) -> None:
        if begins_update:
            if self._suspected and not self._is_dropped:
                self._cleared |= self._suspected & self._keys()
            self._batches.clear()
            self._is_dropped = False
        for fetch in step.fetches if step.training else ():
            self._batches.append((fetch.pass_, fetch.indices))

    def _prefix(self, pass_: Pass) -> int | None:
        if pass_ not in self._prefixes and (loader := pass_.loader()):
            digest = quarantine.digest(quarantine.identify(loader.dataset))
            self._prefixes[pass_] = digest % 2**_DATASET_BITS << _INDEX_BITS
        return self._prefixes.get(pass_)

    def _keys(self) -> set[int]:
        return {
            prefix + index % 2**_INDEX_BITS
            for pass_, indices in self._batches
            if indices is not None and (prefix := self._prefix(pass_)) is not None
            for index in as_list(indices)
        }

    def _pool(self, decision: Decision, peers: Peers) -> tuple[set[int], set[int]]:
        """The samples that may be behind this update, and the suspected ones that have trained well on any rank."""
        rank, world = place_in_job()
        rows, row = (world, rank) if decision.code == causes.GRADIENT else (1, 0)  # a bad gradient is no one rank's
        own = sorted(self._keys()) if rows > 1 or rank == decision.rank else []
        width = int(peers.highest([len(own)])[0])
        width = width if rows * width <= _MAX_SAMPLES else 0
        cells, suspected = [-1.0] * (rows * width), sorted(self._suspected)
        if width:
            cells[row * width : row * width + len(own)] = own
        pooled = peers.highest([*(key in self._cleared for key in suspected), *cells, 0])
        cleared = {key for key, is_cleared in zip(suspected, pooled, strict=False) if is_cleared}
        return {int(key) for key in pooled[len(suspected) : -1] if key >= 0}, cleared

    def count(self, decision: Decision, peers: Peers) -> int:
        """How often this update's fault has now come. Every rank of the job must call it, for each dropped update."""
        (dropped, cleared), count = self._pool(decision, peers), 1
        for series in self.series:
            series.keys -= cleared
            if series.code == decision.code and (common := series.keys & dropped):
                series.keys, series.count = common, series.count + 1
                count = max(count, series.count)
        new = [Series(decision.code, dropped)] if count == 1 else []
        self.series = [series for series in (*self.series, *new) if series.keys][-_MAX_SERIES:]
        self._suspected = {key for series in self.series for key in series.keys}
        self._cleared, self._is_dropped = set(), True
        return count

    def samples_of(self, series: Series) -> tuple[Any, list[int]] | None:
        """A series' dataset and indices, if they are all of one that this rank is reading."""
        for pass_, _ in self._batches:
            prefix, loader = self._prefixes.get(pass_), pass_.loader()
            if prefix is not None and loader and all(0 <= key - prefix < 2**_INDEX_BITS for key in series.keys):
                return loader.dataset, sorted(key - prefix for key in series.keys)
        return None
