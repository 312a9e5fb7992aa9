"""Ties a quarantine file's sections to datasets, and keeps their samples out of a run."""

import contextlib
import hashlib
import os
import zlib
from typing import Any

from torch.utils.data import Subset, TensorDataset

from lastgood.batches import datasets
from lastgood.batches.datasets import length_of

_PROBES = 64


def identify(dataset: Any) -> tuple[str, str]:
    """A dataset's type, with a fingerprint of its length and of some of what it lists. It loads no sample."""
    size = length_of(dataset) or 0
    digest = hashlib.sha256()
    for index in range(0, size, max(1, size // _PROBES)):
        with contextlib.suppress(Exception):  # a Subset may have any indices, and its loader will say so
            inner, position = datasets.resolve(dataset, index)[-1]
            name = datasets.listed_name(inner, position) or ""
            digest.update(os.fsencode(f"{position}:{'/'.join(name.split('/')[-2:])};"))
            if isinstance(inner, TensorDataset) and inner.tensors[0].is_cpu:
                digest.update(repr(inner.tensors[0][position].reshape(-1)[:4].tolist()).encode())
    kind = type(dataset).__name__ + (f"({type(dataset.dataset).__name__})" if isinstance(dataset, Subset) else "")
    return kind, f"{size}-{digest.hexdigest()[:12]}"


def digest(dataset: tuple[str, str]) -> int:
    """A number for what `identify` returns."""
    return zlib.crc32(ascii(list(dataset)).encode())


def substitute(index: int, size: int, quarantined: set[int], salt: int) -> int:
    """Chooses another index, the same in every run. Dropping the sample would give the ranks unequal batches."""
    start = (index * 2654435761 + salt * 40503 + 1) % size
    return next((at % size for at in range(start, start + size) if at % size not in quarantined), index)


def with_good_ones(indices: list[int], bad: list[int], good: list[int]) -> list[int]:
    """The indices, with the good ones taking turns in place of the bad."""
    return [good[bad.index(index) % len(good)] if index in bad else index for index in indices]
