"""Reads a whole dataset in order, in batches, with the script's own collate function and number of workers."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Dataset

from lastgood.batches import refetch, rows
from lastgood.batches.datasets import length_of
from lastgood.batches.loaders import Loader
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


def is_stream(loader: Loader) -> bool:
    """Whether a dataset has no plain indices. Names or pairs are known only to its own sampler."""
    size = (length_of(loader.dataset) or 0) if loader.has_indices else 0
    return not any(_loads(loader.dataset, index) for index in range(0, size, -(-size // _PROBES) or 1))


def batch_size(loader: Loader) -> int:
    return loader.usual_size or _USUAL_SIZE


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]


class Chunks(Dataset[Chunk]):
    def __init__(self, loader: Loader, inspect: Inspect | None, good: list[Any] | None = None) -> None:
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
                samples += refetch.samples_here(dataset, [index])
            except Exception as error:
                chunk.unloadable[index] = _describe(error)
        chunk.positions = [index for index in chunk.positions if index not in chunk.unloadable]
        return samples

    def _drop_odd_ones(self, chunk: Chunk, samples: list[Any], error: Exception) -> list[Any]:
        """Keeps the samples that collate with a good one, or else the largest set that do with one another."""

        def fits(pair: list[Any]) -> bool:
            try:
                self._loader.collate(refetch.copies(pair))
            except Exception:
                return False
            return True

        models = self._good[:1] or samples[:4]
        kept = max(([row for row, other in enumerate(samples) if fits([first, other])] for first in models), key=len)
        kept = kept if fits([samples[row] for row in kept]) else []
        for row, index in enumerate(chunk.positions):
            if row not in kept and self._loader.may_group and fits([samples[row]] * 2):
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
                self._loader.collate(refetch.copies([self._good[0], *samples[: self._size - 1]]))
            chunk.batch = self._loader.collate(samples) if samples else None
        except Exception as error:
            samples = self._drop_odd_ones(chunk, samples, error)
            chunk.batch = self._loader.collate(samples) if samples else None
        chunk.samples = samples
        if self._inspect:  # in the worker, so that no tensor has to travel
            chunk.failing = self._inspect(chunk) if samples else []
            for index, sample in chunk.apart.items():
                chunk.failing += self._inspect(Chunk([index], self._loader.collate([sample]), [sample]))
            chunk.batch, chunk.samples, chunk.states, chunk.apart = None, None, None, dict.fromkeys(chunk.apart)
        return chunk


def _same(chunk: Any) -> Any:
    return chunk


def read(
    loader: Loader, draw: int, first: int = 0, inspect: Inspect | None = None, good: list[Any] | None = None
) -> Iterator[Chunk]:
    """Reads a loader's chunks. Each draw has its own random numbers. `inspect` answers in place of a batch."""
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(draw)
    if is_stream(loader):
        yield from _read_stream(loader, first, inspect)
        return
    chunks = Chunks(loader, inspect, good)
    numbers = range(first, len(chunks))
    if inspect and 0 < 4 * loader.workers < len(chunks):
        workers: dict[str, Any] = {"num_workers": loader.workers, "worker_init_fn": loader.worker_init_fn}
        forked = DataLoader(chunks, None, sampler=numbers, collate_fn=_same, multiprocessing_context="fork", **workers)
        with refetch.as_in_loader():  # so that it is not taken for one of the script's
            unseen = iter(forked)
        yield from unseen
    else:
        yield from (chunks[number] for number in numbers)


def _read_stream(loader: Loader, first: int, inspect: Inspect | None) -> Iterator[Chunk]:
    batches, position, number = loader.start(), 0, 0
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
