"""Finds the sample at which a stream raises, by reading it as the job's worker did."""

import collections
import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import Dataset

from lastgood.batches import opened_files, refetch
from lastgood.batches.loaders import Loader
from lastgood.batches.patience import patience
from lastgood.system import frames
from lastgood.tensors import torch_private

_SECONDS = 20


@dataclass
class Reading:
    """The failing batch's samples as far as they load, and those of a batch beside it."""

    samples: list[Any] = field(default_factory=list)
    others: list[Any] = field(default_factory=list)
    error: Exception | None = None
    count: int = 0  # of all samples that loaded
    last_file: str | None = None  # that was opened before the error


def read_batch(loader: Loader, position: int) -> Reading | None:
    """Reads up to a pass's batch. Workers take turns, each with its own part of the stream. None if that is too far."""
    size, workers, reading = loader.batch_size or 1, loader.workers, Reading()
    before, deadline = position // (workers or 1) * size, time.monotonic() + _SECONDS
    earlier, files = collections.deque[Any](maxlen=size), collections.deque[str](maxlen=1)
    with contextlib.ExitStack() as stack:
        stack.enter_context(refetch.as_in_loader())
        stack.enter_context(opened_files.seen(files.append))
        if workers:
            stack.enter_context(torch_private.as_worker(position % workers, workers, loader.dataset))
        try:
            for number, sample in enumerate(patience.each(loader.dataset)):
                reading.count += 1
                (reading.samples if before <= number < before + size else earlier).append(sample)
                if len(reading.samples) == len(earlier) == size or time.monotonic() > deadline:
                    break
        except Exception as error:  # the user's dataset decides what is raised
            reading.error, reading.last_file = error, next(iter(files), None)
    reading.others = list(earlier)
    is_there = reading.samples or (reading.error and len(earlier) == min(before, size))
    return reading if is_there else None


def record_behind(error: Exception) -> tuple[Any, int] | None:
    """The dataset and index that a stream was reading from as it raised, if it stands on one with indices."""
    for frame in (frames.ReplayFrame(each.live) for each in frames.raised_through(error)):
        if frame.function == "__getitem__" and frame.code.co_argcount > 1:
            dataset, index = (frame.variables.get(name) for name in frame.code.co_varnames[:2])
            if isinstance(dataset, Dataset) and isinstance(index, int):
                return dataset, index
    return None
