"""Fetches a batch's samples again, from the same indices and under the RNG state that built it."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lastgood.batches import rows
from lastgood.batches.copying import copy_of
from lastgood.batches.patience import patience
from lastgood.batches.structure import take_apart
from lastgood.tensors import rng, torch_private
from lastgood.tensors.contents import as_tensor


class _Loading(threading.local):
    """What dataset code does is no part of a step: transforms can be modules, and datasets hold loaders."""

    is_active = False


loading = _Loading()


@contextlib.contextmanager
def as_in_loader(states: rng.States | None = None) -> Iterator[None]:
    """Runs dataset code unseen by any observer, and leaves the script's own random numbers as they were."""
    before, was_fetching = rng.read(), loading.is_active
    loading.is_active = True
    try:
        rng.restore(states or {})
        with torch.inference_mode(False), torch.enable_grad(), patience.limit():
            yield
    finally:
        loading.is_active = was_fetching
        rng.restore(before)


@torch_private.never_compile
def load(advance: Callable[[Any], Any], iterator: Any) -> Any:
    """Takes a loader's next batch. An error that has passed through here is the loader's."""
    loading.is_active = True
    try:
        return advance(iterator)
    finally:
        loading.is_active = False


def samples_here(dataset: Any, indices: list[int]) -> list[Any]:
    many = getattr(dataset, "__getitems__", None)
    with patience.limit():
        return list(many(indices)) if many else [dataset[index] for index in indices]


def samples_of(
    dataset: Any,
    indices: list[int],
    states: rng.States | None,
    around: Callable[[int], contextlib.AbstractContextManager[Any]] | None = None,
) -> list[Any]:
    """Fetches samples as a loader would. `around(row)` wraps the fetch of each."""
    with as_in_loader(states):
        if around is None:
            return samples_here(dataset, indices)
        samples = []
        for row, index in enumerate(indices):
            with around(row):
                samples.append(dataset[index])
        return samples


def last_profiled(dataset: Any, indices: list[int], states: rng.States | None, profiler: Callable[..., Any]) -> Any:
    """Fetches samples as a loader would, and returns the last, whose fetch `profiler` follows."""

    @contextlib.contextmanager
    def around(row: int) -> Iterator[None]:
        before = sys.getprofile()
        sys.setprofile(profiler if row == len(indices) - 1 else before)
        try:
            yield
        finally:
            sys.setprofile(before)

    return samples_of(dataset, indices, states, around)[-1]


def sample_under(dataset: Any, index: int, seed: int) -> Any:
    with as_in_loader():
        rng.seed(seed)
        return samples_here(dataset, [index])[0]


def copies(samples: list[Any]) -> list[Any]:
    """One by one: a sample may fill several rows, and a collate function may change each."""
    return [copy_of(sample) for sample in samples]


def equal_values(first: Any, second: Any) -> bool:
    left, right = as_tensor(first), as_tensor(second)
    if left is None or right is None or left.shape != right.shape or left.dtype != right.dtype:
        return False
    left, right = left.cpu(), right.cpu()
    if not left.is_floating_point():
        return torch.equal(left, right)
    # Workers compute on one thread and this process may not, which changes the last bits of a sum.
    return torch.allclose(left, right, rtol=1e-5, atol=1e-7, equal_nan=True)


def rows_in(batch: Any, singles: list[Any]) -> dict[int, int]:
    """The row of each sample that is found in `batch`, by its position. `singles` has each as a batch of its own."""
    whole = {path: leaf for path, leaf in take_apart(batch).leaves.items() if leaf.ndim}
    size = len(singles) if len(singles) in map(len, whole.values()) else rows.row_count(batch) or 0
    found: dict[int, int] = {}
    for position, single in enumerate(singles):
        pairs = ((leaf, whole[path]) for path, leaf in take_apart(single).leaves.items() if path in whole)
        stacked = [
            (own[0], all_) for own, all_ in pairs if own.ndim == all_.ndim and (len(own), len(all_)) == (1, size)
        ]
        stacked.sort(key=lambda pair: math.prod(pair[0].shape))  # a label rules a row out more cheaply than an image
        for row in sorted(set(range(size if stacked else 0)) - set(found.values()), key=position.__ne__):
            if all(equal_values(own, all_[row][tuple(map(slice, own.shape))]) for own, all_ in stacked):  # less padding
                found[position] = row
                break
    return found


def is_same_batch(first: Any, second: Any) -> bool:
    left, right = take_apart(first), take_apart(second)
    same_structure = repr(left.tree) == repr(right.tree)
    return same_structure and all(equal_values(leaf, right.leaves[path]) for path, leaf in left.leaves.items())
