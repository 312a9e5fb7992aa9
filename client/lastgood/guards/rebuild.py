"""`--on-fault skip` after a loader has raised: builds the batch again, with good samples in place of the bad ones."""

from typing import Any, NamedTuple

from lastgood.batches.datasets import length_of
from lastgood.batches.loaders import Loader
from lastgood.batches.quarantine import substitute, with_good_ones
from lastgood.records.batches import as_list

_WITNESSES = 8  # samples from elsewhere in the dataset, which say what a usual one is like


class Rebuilt(NamedTuple):
    batch: Any
    indices: list[int] | int
    bad: list[int]  # none if the error did not come again


def _try(loader: Loader, indices: list[int] | int) -> tuple[Any] | None:
    try:
        return (loader.fetch(indices),)
    except Exception:
        return None


def _usual(loader: Loader, indices: list[int]) -> list[int]:
    """The largest group of those that load and can be collated with each other."""
    groups: list[list[int]] = []
    for index in indices:
        if group := next((group for group in groups if _try(loader, [group[0], index])), None):
            group.append(index)
        elif _try(loader, [index, index]):
            groups.append([index])
    return max(groups, key=len, default=[])


def rebuild(loader: Loader, indices: list[int] | int) -> Rebuilt | None:
    """Builds a batch without the samples that fail. None if most do, which is a bug and no bad sample."""
    if again := _try(loader, indices):
        return Rebuilt(again[0], indices, [])
    own, size = as_list(indices), length_of(loader.dataset) or 1
    others = [substitute(own[0], size, set(own), salt) for salt in range(_WITNESSES)]
    if isinstance(indices, int):
        found = ((_try(loader, index), index) for index in others)
        return next((Rebuilt(batch[0], index, own) for batch, index in found if batch), None)
    usual = _usual(loader, own)
    if 2 * len(usual) <= len(own):
        usual = _usual(loader, own + others)
        if 2 * len(usual) <= len(others):
            return None
    bad, good = [index for index in own if index not in usual], [index for index in own if index in usual] or usual
    chosen = with_good_ones(own, bad, good)
    batch = _try(loader, chosen) if bad else None
    return Rebuilt(batch[0], chosen, bad) if batch else None


def still_bad(loader: Loader, samples: list[int], good: list[int]) -> list[int]:
    """The samples that again do not load, or do not collate with a sample of `good`."""
    if not good:  # the loader makes no batches
        return [index for index in samples if not _try(loader, index)]
    return [index for index in samples if not _try(loader, [good[0], index])] if _try(loader, good[:1] * 2) else []
