"""Tells a bad sample from a bad draw. A mosaic, for one, can take a bad label from any other sample."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from lastgood.batches import refetch
from lastgood.tensors.rng import States

_SWAPS = 2
_MANY_REDRAWS, _OFTEN = 32, 5
_FIRST_SEED = 1 << 20  # beyond those of a scan's own draws
REDRAWS = range(_FIRST_SEED, _FIRST_SEED + 3)

Check = Callable[[Any], Generator[Any, Any, bool | None]]  # whether a batch fails that has this one sample in it


def fails_again(check: Check, dataset: Any, index: int, failing: Any = None) -> Generator[Any, Any, bool]:
    """Whether the sample fails under other random states too. One that equals `failing` needs no check."""
    for seed in REDRAWS:
        sample = refetch.sample_under(dataset, index, seed)
        if (failing is None or not refetch.is_same_batch(sample, failing)) and not (yield from check(sample)):
            return False
    return True


def fails_often(check: Check, dataset: Any, index: int) -> Generator[Any, Any, bool]:
    """Whether a sample fails more often than it would by now and then drawing a bad partner."""
    failures = 0
    for seed in range(_FIRST_SEED, _FIRST_SEED + _MANY_REDRAWS):
        failures += bool((yield from check(refetch.sample_under(dataset, index, seed))))
        if failures == _OFTEN:
            return True
    return False


def far_from(index: int, size: int) -> list[int]:
    return sorted({(index + turn * size // (_SWAPS + 1)) % size for turn in range(1, _SWAPS + 1)} - {index})


def spoils_others(
    check: Check, dataset: Any, indices: Sequence[int], row: int, states: States | None
) -> Generator[Any, Any, bool]:
    """Whether other samples fail as well when they are fetched in this one's place, and so get its random numbers."""
    others = far_from(indices[row], len(dataset))
    for other in others:
        if not (yield from check(refetch.samples_of(dataset, [*indices[:row], other], states)[-1])):
            return False
    return bool(others)
