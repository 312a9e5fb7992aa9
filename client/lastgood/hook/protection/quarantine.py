"""Applies a quarantine file: the listed samples of a training pass are replaced as their indices are drawn."""

import itertools
import operator
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
import torch

from lastgood import quarantine_file
from lastgood.batches import marks, quarantine
from lastgood.batches.datasets import length_of
from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Pass
from lastgood.hook.protection.training import Training
from lastgood.system.text import plural
from lastgood.system.warnings import warn_once

_CHECKED_EACH_PASS = 256  # of a longer list that has matched before


@dataclass
class _Listing:
    """The quarantine as it applies to one pass."""

    key: tuple[str, str]
    entries: quarantine_file.Entries
    size: int  # of the dataset
    is_batched: bool
    shown: set[int] | None = None  # the entries that stand for their own samples; checked when one is first drawn
    _good: list[Any] = field(default_factory=list)  # of the newest batch that had any

    def index_of(self, key: Any) -> int | None:
        try:
            return operator.index(key)
        except TypeError:
            kind = type(key).__name__
            warn_once("quarantine", f"the quarantine cannot be applied to a sampler's keys of type {kind}", kind)
            return None

    def replace(self, keys: list[Any], bad: set[int], salt: int) -> list[Any]:
        """Replaces bad keys with others that the sampler has drawn, since it may keep to a split or to one shape."""
        self._good = [key for key in keys if self.index_of(key) not in bad] or self._good
        others = itertools.cycle(self._good or [quarantine.substitute(0, self.size, set(self.entries), salt)])
        return [next(others) if self.index_of(key) in bad else key for key in keys]


class Quarantine:
    def __init__(self, path: Path | None, training: Training) -> None:
        self.left_out: set[tuple[tuple[str, str], int]] = set()
        self._path, self._training = path, training
        self._sections: quarantine_file.Sections | None = None
        self._of_pass: weakref.WeakKeyDictionary[Pass, _Listing] = weakref.WeakKeyDictionary()
        self._blamed: dict[int, quarantine_file.Entries] = {}  # while the job ran
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._shown_before: dict[tuple[str, str], set[int]] = {}

    def add(self, dataset: int, index: int, mark: str) -> None:
        """Lists a sample for the rest of the run, and of the passes that are open. `dataset` is its digest."""
        self._blamed.setdefault(dataset, {}).setdefault(index, set()).add(mark)
        self._shown_before.clear()
        for pass_ in list(self._passes):
            if not pass_.is_over and (loader := pass_.loader()):
                self.apply_to(pass_, loader)

    def apply_to(self, pass_: Pass, loader: Loader) -> None:
        dataset = loader.dataset
        self._passes.add(pass_)
        if not ((self._path or self._blamed) and loader.has_indices and (size := length_of(dataset))):
            return
        if self._sections is None:
            self._sections = quarantine_file.read(self._path) if self._path else {}
        kind, fingerprint = key = quarantine.identify(dataset)
        listed = self._sections.get(key, {}) | self._blamed.get(quarantine.digest(key), {})
        if entries := {index: kept for index, kept in listed.items() if index < size}:
            self._of_pass[pass_] = _Listing(key, entries, size, loader.is_batched)
            pass_.edits_indices = True
        elif stale := [other for other, its in self._sections.items() if other[0] == kind and its]:
            was = f"its list is for {stale[0][1]}, and this one is {fingerprint}"
            message = f"the quarantine is not applied to this {kind}, which has changed or is another split: {was}"
            warn_once("quarantine", message, about=key)

    def without_listed(self, pass_: Pass, drawn: Any) -> Any:
        """What a sampler has drawn: one index or several. Without a batch sampler, a tuple is the dataset's own key."""
        if isinstance(drawn, numpy.ndarray | torch.Tensor) and drawn.ndim == 1:
            others = self._replace(pass_, drawn.tolist())
            return drawn.new_tensor(others) if isinstance(drawn, torch.Tensor) else numpy.array(others, drawn.dtype)
        if self._of_pass[pass_].is_batched or isinstance(drawn, list):
            return self._replace(pass_, list(drawn))
        return self._replace(pass_, [drawn])[0]

    def _replace(self, pass_: Pass, keys: list[Any]) -> list[Any]:
        listing = self._of_pass[pass_]
        bad = {index for index in map(listing.index_of, keys) if index is not None and index in listing.entries}
        if bad and not self._training.is_expected(pass_):
            message = f"the quarantine is not applied to a pass over {listing.key[0]} that is not seen to train"
            warn_once("quarantine", message, about=(listing.key, "untrained"))
            return keys
        if bad := bad and bad & self._shown(pass_, listing):
            self._training.note_replacement(pass_, f"sample {min(bad)} of {listing.key[0]} is in the quarantine")
            self.left_out.update((listing.key, index) for index in bad)
        return listing.replace(keys, bad, pass_.number)

    def _shown(self, pass_: Pass, listing: _Listing) -> set[int]:
        if listing.shown is None:
            before, loader = self._shown_before.get(listing.key, set()), pass_.loader()
            assert loader
            some = {index: listing.entries[index] for index in itertools.islice(before, _CHECKED_EACH_PASS)}
            is_unchanged = len(some) < len(before) and marks.matching(loader, some) == set(some)
            listing.shown = before if is_unchanged else marks.matching(loader, listing.entries)
            self._shown_before[listing.key] = listing.shown
            _tell(listing.key, len(listing.shown), sorted(listing.entries.keys() - listing.shown))
        return listing.shown


def _tell(key: tuple[str, str], applied: int, others: list[int]) -> None:
    if applied:
        warn_once("quarantine", f"leaving out {plural(applied, 'quarantined sample')} of {key[0]}", (key, applied))
    if others:
        which = f"{len(others)} of its entries for {key[0]}, such as {others[0]}"
        why = "it cannot be shown that they still stand for the listed samples, which may have moved or been mended"
        warn_once("quarantine", f"the quarantine is not applied to {which}: {why}", about=(key, "others"))
