"""Reads a dataset that has no indices from its start, and says where each sample is from."""

import itertools
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from lastgood.batches import refetch
from lastgood.batches.structure import take_apart

SEARCH_SECONDS = 5.0


@dataclass
class _Keys:
    """Follows the records with a `__key__` that pass between a pipeline's stages, as in WebDataset's."""

    first_seen: dict[str, int] = field(default_factory=dict)  # after how many samples
    newest: str | None = None
    samples: int = 0

    def on_event(self, _frame: FrameType, event: str, value: Any) -> None:
        if event == "return" and type(value) is dict and isinstance(value.get("__key__"), str):
            self.newest = f"{value['__key__']} in {value['__url__']}" if "__url__" in value else value["__key__"]
            self.first_seen.setdefault(self.newest, self.samples)

    def of_sample(self) -> str | None:
        """The newest key, unless that record may have gone into a buffer from which an older one came."""
        if self.newest is None:
            return None
        is_in_step = len(self.first_seen) == self.samples + 1
        return self.newest if is_in_step or self.newest != next(reversed(self.first_seen)) else None


@dataclass
class Found:
    position: int
    sample: Any
    key: str | None


def _timed(dataset: Any) -> Iterator[Any]:
    deadline = time.monotonic() + SEARCH_SECONDS
    return itertools.takewhile(lambda _: time.monotonic() < deadline, dataset)


def find(dataset: Any, values: Any) -> Found | None:
    """The first sample that has a field with these values, if it comes by in time."""
    keys, before = _Keys(), sys.getprofile()
    with refetch.as_in_loader():
        sys.setprofile(keys.on_event)
        try:
            for keys.samples, sample in zip(itertools.count(), _timed(dataset)):
                if any(refetch.equal_values(leaf, values) for leaf in take_apart(sample).leaves.values()):
                    return Found(keys.samples, sample, keys.of_sample())
        finally:
            sys.setprofile(before)
    return None
