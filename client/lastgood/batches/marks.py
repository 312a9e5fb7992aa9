"""A sample's mark: a digest by which a later run can tell that an index still stands for the same sample."""

import contextlib
import hashlib
import io
import multiprocessing
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy
import torch

from lastgood.batches import datasets, naming, refetch
from lastgood.batches.loaders import Loader
from lastgood.quarantine_file import UNMARKED
from lastgood.tensors.contents import as_bytes, as_tensor

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_SECONDS_A_SAMPLE = 60


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


class _ByValue(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        tensor = as_tensor(value) if isinstance(value, torch.Tensor | numpy.ndarray) else None
        return None if tensor is None else (tuple(tensor.shape), hashlib.sha256(as_bytes(tensor.cpu())).hexdigest())


def _of_files(paths: list[str]) -> str:
    return _digest("files", [PurePath(path).parts[-2:] for path in paths])


def _of_loading(dataset: Any, index: int) -> tuple[str | None, bool]:
    """The digest of what the sample holds, or of its error; and whether it loads."""
    try:
        sample = refetch.sample_under(dataset, index, 0)
    except Exception as error:  # the user's dataset decides what is raised
        return _digest("error", type(error).__name__, _ADDRESS.sub("", str(error))), False
    pickler = _ByValue(buffer := io.BytesIO(), protocol=4)
    pickler.fast = True  # so that it does not matter which equal parts are one object
    try:
        pickler.dump(sample)
    except Exception:  # and its classes
        return None, True
    return _digest("contents", hashlib.sha256(buffer.getvalue()).hexdigest()), True


def mark_of(dataset: Any, index: int) -> str:
    """A fingerprint of a sample.

    UNMARKED if nothing about the sample stays the same. One that does not load matches only while it fails alike.
    """
    loaded, loads = _of_loading(dataset, index)
    if not loads:
        return loaded or UNMARKED
    inner = datasets.resolve(dataset, index)[-1]
    files, listed = naming.own_files(*inner), datasets.listed_name(*inner)
    if listed and any(_of_files([listed]) == _of_files([path]) for path in files):
        return _of_files([listed])  # it can be checked without loading anything
    if loaded and loaded == _of_loading(dataset, index)[0]:
        return loaded
    return _of_files(files) if files else UNMARKED


def _matches_by_listing(dataset: Any, index: int, marks: set[str]) -> bool:
    inner = datasets.resolve(dataset, index)[-1]
    if UNMARKED in marks and datasets.lists_its_samples(inner[0]):
        return True  # the section's fingerprint covers that list
    return (listed := datasets.listed_name(*inner)) is not None and _of_files([listed]) in marks


def _matches_by_loading(dataset: Any, index: int, marks: set[str]) -> bool:
    loaded, loads = _of_loading(dataset, index)
    if loaded in marks or not loads:
        return loaded in marks or UNMARKED in marks
    return _of_files(naming.own_files(*datasets.resolve(dataset, index)[-1])) in marks


def _answer(pipe: Any, dataset: Any, entries: Mapping[int, set[str]]) -> None:
    torch.set_num_threads(1)  # as in a loader's worker: OpenMP does not survive a fork
    for index, marks in entries.items():
        pipe.send(_matches_by_loading(dataset, index, marks))


def _in_a_fork(dataset: Any, entries: Mapping[int, set[str]]) -> Iterator[bool]:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    (child := context.Process(target=_answer, args=(theirs, dataset, entries), daemon=True)).start()
    theirs.close()
    with ours, contextlib.suppress(EOFError):
        while ours.poll(_SECONDS_A_SAMPLE):
            yield ours.recv()
    child.kill()
    child.join()


def matching(loader: Loader, entries: Mapping[int, set[str]]) -> set[int]:
    """The indices that stand for a sample with one of their marks.

    A dataset that has workers may open its files at the first fetch, and they must not inherit those. So it is then
    read in a fork.
    """
    dataset = loader.dataset
    shown = {index for index, marks in entries.items() if _matches_by_listing(dataset, index, marks)}
    rest = {index: marks for index, marks in entries.items() if index not in shown}
    if rest and loader.workers:
        answers = list(_in_a_fork(dataset, rest))
    else:
        answers = [_matches_by_loading(dataset, index, marks) for index, marks in rest.items()]
    return shown | {index for index, matches in zip(rest, answers, strict=False) if matches}
