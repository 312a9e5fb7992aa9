"""Lists one loader's failing samples, each once and with its name."""

from collections.abc import Callable
from typing import Any

from lastgood.batches import marks, quarantine
from lastgood.batches.naming import Namer
from lastgood.records.codec import fields_of
from lastgood.records.scans import FailingSample, InDataset, LoaderScan

MAX_LISTED = 100_000
_MAX_DOUBTED, _MAX_FETCHED_FOR_NAMES = 100, 1000


class FailingSamples:
    def __init__(
        self, scan: LoaderScan, dataset: Any, namer: Namer, is_stream: bool, before_adding: Callable[[], None]
    ) -> None:
        self.scan, self._before_adding = scan, before_adding
        self._dataset, self._namer, self._is_stream = dataset, namer, is_stream
        self.may_quote, self.adds_marks = namer.may_quote, False
        scan.dataset = None if is_stream else quarantine.identify(dataset)
        self._seen = {sample.position for sample in scan.samples}

    def __contains__(self, position: int) -> bool:
        return position in self._seen

    def doubt(self, position: int) -> None:
        if position not in self.scan.doubted and len(self.scan.doubted) < _MAX_DOUBTED:
            self.scan.doubted.append(position)

    def add(self, sample: FailingSample, draw: int) -> None:
        if sample.position in self._seen:
            return
        self._before_adding()
        if sample.position in self.scan.doubted:
            self.scan.doubted.remove(sample.position)
        self.scan.counts[sample.cause] = self.scan.counts.get(sample.cause, 0) + 1
        self._seen.add(sample.position)
        if len(self._seen) <= MAX_LISTED:
            sample.draw, sample.loader = draw, self.scan.loader
            if not self._is_stream:
                self._namer.may_fetch = len(self._seen) <= _MAX_FETCHED_FOR_NAMES
                name = self._namer.describe(self._dataset, sample.position)
                sample.index, sample.located = name.index, InDataset(**fields_of(name, InDataset))
                sample.mark = marks.mark_of(self._dataset, sample.position) if self.adds_marks else ""
            self.scan.samples.append(sample)
