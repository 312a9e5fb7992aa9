"""Samples that a run leaves out: it counts, reports and quarantines them, and applies a quarantine file."""

import itertools
import operator
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import IterableDataset

from lastgood import quarantine_file, state
from lastgood.batches import naming, quarantine
from lastgood.batches.sources import Pass, length_of
from lastgood.errors import BadBatchError, LastgoodError
from lastgood.records.kinds import Family
from lastgood.records.spool import Notice
from lastgood.redaction.redactor import Redactor
from lastgood.settings import Settings
from lastgood.system.warnings import warn_once, write_line

MAX_NAMED, _NAMES_SHOWN = 64, 3


class Skip(NamedTuple):
    source: str
    loader: Any
    samples: list[int]  # none in a stream
    cause: str
    family: Family


class Skips:
    def __init__(self, settings: Settings, namers: naming.Namers) -> None:
        self.job = settings.job or "unnamed"
        self.tell: Callable[[Notice], None] = lambda _: None
        self._settings = settings
        self._namer = naming.Namer(namers, settings.batch_contents)
        self._different: set[tuple[str, int]] = set()
        self._count = 0

    def has(self, source: str, sample: int) -> bool:
        return (source, sample) in self._different

    def add(self, skip: Skip, notice: Notice) -> None:
        """Raises BadBatchError once they are over the budget."""
        self._count = notice.skipped_so_far = self._count + notice.skipped
        known = len(self._different)
        self._different |= {
            (skip.source, key) for key in skip.samples or range(-self._count, notice.skipped - self._count)
        }
        self.tell(notice)
        if len(self._different) > known:  # each epoch meets the same samples again
            write_line(f"skipped in {notice.message}{self._quarantine(skip) if skip.samples else ''}")
        if len(self._different) > self._settings.skip_budget:
            budget = f"{len(self._different)} different samples, over the budget of {self._settings.skip_budget:g}"
            raise BadBatchError(
                f"lastgood stopped the run after skipping {budget}. The last: {notice.message}", skip.family
            )

    def _quarantine(self, skip: Skip) -> str:
        dataset = skip.loader.dataset
        path = self._settings.quarantine or state.quarantine(self._settings.state_dir, self.job)
        hide = Redactor(sys.argv, os.environ, enabled=not self._settings.keep_secrets).text
        names = {index: hide(self._namer.name(dataset, index) or "") for index in skip.samples[:MAX_NAMED]}
        notes = {index: ": ".join(filter(None, (names.get(index), hide(skip.cause)))) for index in skip.samples}
        shown = "".join(f"; {index} is {name}" for index, name in list(names.items())[:_NAMES_SHOWN] if name)
        try:
            quarantine_file.add(path, quarantine.identify(dataset), notes)
        except (OSError, LastgoodError) as error:
            return f"{shown}; cannot add to {path}: {error}"
        return f"{shown}; listed in {path}"


@dataclass
class _Listing:
    """The quarantine as it applies to one pass."""

    listed: set[int]
    size: int  # of the dataset
    is_batched: bool
    _good: list[Any] = field(default_factory=list)  # of the newest batch that had any

    def _has(self, key: Any) -> bool:
        try:
            return operator.index(key) in self.listed
        except TypeError:
            kind = type(key).__name__
            warn_once("quarantine", f"the quarantine cannot be applied to a sampler's keys of type {kind}", kind)
            return False

    def replace(self, keys: list[Any], salt: int) -> list[Any]:
        """With others that the sampler has drawn, since it may keep to a split of the dataset, or to one shape."""
        self._good = [key for key in keys if not self._has(key)] or self._good
        others = itertools.cycle(self._good or [quarantine.substitute(0, self.size, self.listed, salt)])
        return [next(others) if self._has(key) else key for key in keys]


class Quarantine:
    def __init__(self, settings: Settings) -> None:
        self._path = settings.quarantine
        self._sections: quarantine_file.Sections | None = None
        self._of_pass: weakref.WeakKeyDictionary[Pass, _Listing] = weakref.WeakKeyDictionary()

    def apply_to(self, pass_: Pass, loader: Any) -> None:
        dataset = loader.dataset
        if self._path is None or isinstance(dataset, IterableDataset) or not (size := length_of(dataset)):
            return
        if self._sections is None:
            self._sections = quarantine_file.read(self._path)
        kind, fingerprint = key = quarantine.identify(dataset)
        if found := self._sections.get(key):
            warn_once("quarantine", f"leaving out {len(found)} quarantined samples of {kind}", about=key)
            self._of_pass[pass_], pass_.edits_indices = _Listing(found, size, loader.batch_sampler is not None), True
        elif stale := [other for other, listed in self._sections.items() if other[0] == kind and listed]:
            was = f"its list is for {stale[0][1]}, and this one is {fingerprint}"
            warn_once(
                "quarantine",
                f"the quarantine is not applied to this {kind}, which has changed or is another split: {was}",
                about=key,
            )

    def without_listed(self, pass_: Pass, drawn: Any) -> Any:
        """What a sampler has drawn: one index or several. Without a batch sampler, a tuple is the dataset's own key."""
        listing = self._of_pass[pass_]
        if isinstance(drawn, numpy.ndarray | torch.Tensor) and drawn.ndim == 1:
            others = listing.replace(drawn.tolist(), pass_.number)
            return drawn.new_tensor(others) if isinstance(drawn, torch.Tensor) else numpy.array(others, drawn.dtype)
        if listing.is_batched or isinstance(drawn, list):
            return listing.replace(list(drawn), pass_.number)
        return listing.replace([drawn], pass_.number)[0]
