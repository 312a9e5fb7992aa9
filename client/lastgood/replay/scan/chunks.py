"""Reads a whole dataset in order, in batches, with the script's own collate function and number of workers."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from lastgood.batches import refetch, rows
from lastgood.batches.sources import length_of
from lastgood.intercept.fetching import real_iterator
from lastgood.records.scans import FailingSample
from lastgood.tensors import rng

_USUAL_SIZE = 16
_PROBES = 8


@dataclass
class Chunk:
    positions: list[int]
    batch: Any = None
    samples: list[Any] | None = None
    unloadable: dict[int, str] = field(default_factory=dict)
    # Samples of another shape, where the loader's own batch sampler may keep them apart.
    apart: dict[int, Any] = field(default_factory=dict)
    ends_stream: bool = False
    failing: list[FailingSample] = field(default_factory=list)  # as `inspect` found
    doubted: list[int] = field(default_factory=list)  # likewise
    states: rng.States | None = None  # under which the samples were fetched; None if they drew nothing from them


Inspect = Callable[[Chunk], list[FailingSample]]


def _loads(dataset: Any, index: int) -> bool:
    try:
        refetch.sample_under(dataset, index, 0)
    except Exception:  # the user's dataset decides what is raised
        return False
    return True


def is_stream(loader: Any) -> bool:
    """Also a dataset that takes no plain index, but names or pairs. Only its own sampler knows those."""
    size = 0 if isinstance(loader.dataset, IterableDataset) else length_of(loader.dataset) or 0
    return not any(_loads(loader.dataset, index) for index in range(0, size, -(-size // _PROBES) or 1))


def collate(loader: Any, samples: list[Any]) -> Any:
    return loader.collate_fn(samples if loader.batch_sampler is not None else samples[0])


def batch_size(loader: Any) -> int:
    if loader.batch_sampler is None:
        return 1
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or _USUAL_SIZE


def _may_group(loader: Any) -> bool:
    sampler = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # inside Accelerate's
    return sampler is not None and type(sampler) is not BatchSampler


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]


class Chunks(Dataset[Chunk]):
    def __init__(self, loader: Any, inspect: Inspect | None, good: list[Any] | None = None) -> None:
        self._loader, self._inspect, self._size, self._good = loader, inspect, batch_size(loader), good or []

    def __len__(self) -> int:
        return -(-len(self._loader.dataset) // self._size)

    def _load(self, chunk: Chunk) -> list[Any]:
        dataset = self._loader.dataset
        try:
            return refetch.samples_here(dataset, chunk.positions)
        except Exception:  # one of them; a sample that cannot be loaded is a finding
            samples = []
        for index in chunk.positions:
            try:
                samples.append(dataset[index])
            except Exception as error:
                chunk.unloadable[index] = _describe(error)
        chunk.positions = [index for index in chunk.positions if index not in chunk.unloadable]
        return samples

    def _drop_odd_ones(self, chunk: Chunk, samples: list[Any], error: Exception) -> list[Any]:
        """Keep the samples that collate with a good one, or else the largest set that do with one another."""

        def fits(pair: list[Any]) -> bool:
            try:
                collate(self._loader, refetch.copies(pair))
            except Exception:
                return False
            return True

        models = self._good[:1] or samples[:4]
        kept = max(([row for row, other in enumerate(samples) if fits([first, other])] for first in models), key=len)
        kept = kept if fits([samples[row] for row in kept]) else []
        for row, index in enumerate(chunk.positions):
            if row not in kept and _may_group(self._loader) and fits([samples[row]] * 2):
                chunk.apart[index] = samples[row]
            elif row not in kept:
                chunk.unloadable[index] = _describe(error)
        chunk.positions = [chunk.positions[row] for row in kept]
        return [samples[row] for row in kept]

    def __getitem__(self, number: int) -> Chunk:
        start = number * self._size
        chunk = Chunk(list(range(start, min(start + self._size, len(self._loader.dataset)))))
        before = rng.read()
        samples = self._load(chunk)
        chunk.states = None if chunk.unloadable or rng.read() == before else before
        try:
            if self._good and self._size > 1:  # a chunk of odd ones alone would pass
                collate(self._loader, refetch.copies([self._good[0], *samples[: self._size - 1]]))
            chunk.batch = collate(self._loader, samples) if samples else None
        except Exception as error:
            samples = self._drop_odd_ones(chunk, samples, error)
            chunk.batch = collate(self._loader, samples) if samples else None
        chunk.samples = samples
        if self._inspect:  # in the worker, so that no tensor has to travel
            chunk.failing = self._inspect(chunk) if samples else []
            for index, sample in chunk.apart.items():
                chunk.failing += self._inspect(Chunk([index], collate(self._loader, [sample]), [sample]))
            chunk.batch, chunk.samples, chunk.states, chunk.apart = None, None, None, dict.fromkeys(chunk.apart)
        return chunk


def _same(chunk: Any) -> Any:
    return chunk


def read(
    loader: Any, draw: int, first: int = 0, inspect: Inspect | None = None, good: list[Any] | None = None
) -> Iterator[Chunk]:
    """Each draw has its own random numbers. With `inspect`, its answer comes in place of the batch."""
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(draw)
    if is_stream(loader):
        yield from _read_stream(loader, first, inspect)
        return
    chunks = Chunks(loader, inspect, good)
    numbers = range(first, len(chunks))
    if inspect and 0 < 4 * loader.num_workers < len(chunks):
        workers = {"num_workers": loader.num_workers, "worker_init_fn": loader.worker_init_fn}
        forked = DataLoader(chunks, None, sampler=numbers, collate_fn=_same, multiprocessing_context="fork", **workers)
        yield from real_iterator(forked)
    else:
        yield from (chunks[number] for number in numbers)


def _read_stream(loader: Any, first: int, inspect: Inspect | None) -> Iterator[Chunk]:
    batches, position, number = real_iterator(loader), 0, 0
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return
        except Exception as error:
            yield Chunk([], unloadable={position: _describe(error)}, ends_stream=True)
            return
        chunk = Chunk(list(range(position, position + (rows.row_count(batch) or 1))), batch)
        position, number = position + len(chunk.positions), number + 1
        if number > first:
            chunk.failing = inspect(chunk) if inspect else []
            yield chunk
