"""Turns a bundle's files back into batches, weights and RNG states."""

import importlib
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lastgood.batches import rows
from lastgood.batches.structure import take_apart
from lastgood.bundle import tensors as tensor_files
from lastgood.bundle.manifest import Bundle
from lastgood.records.batches import BatchHeader, TensorEntry, WeightEntry, WeightsHeader
from lastgood.records.recording import RecordedBatch, Recording, Snapshot


class UnusableBatchError(Exception):
    """The bundle lacks too much of a batch to feed it."""


def _read_span(file: io.BufferedReader, offset: int, size: int) -> bytearray:
    file.seek(offset)
    data = bytearray(size)
    del data[file.readinto(data) :]
    return data


def _read(bundle: Bundle, name: str) -> dict[str, bytearray]:
    with open(bundle.path(name), "rb") as file:
        return {key: _read_span(file, *span) for key, span in tensor_files.index(file).items()}


def _tensor(data: bytearray | None, entry: TensorEntry | WeightEntry) -> torch.Tensor:
    dtype = getattr(torch, entry.dtype or "", None)
    if not isinstance(dtype, torch.dtype) or entry.shape is None:
        raise UnusableBatchError(f"the bundle gives {entry.name} no shape, or no type that this torch knows")
    if not data:
        return torch.zeros(entry.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(entry.shape)


def read_tensors(bundle: Bundle, path: str, entries: list[WeightEntry]) -> Iterator[tuple[WeightEntry, torch.Tensor]]:
    with open(bundle.path(f"{path}.safetensors"), "rb") as file:
        spans = tensor_files.index(file)
        for entry in entries:
            yield entry, _tensor(_read_span(file, *spans[entry.name]), entry)


def from_tree(tree: Any, leaves: dict[str, Any]) -> Any:
    if not isinstance(tree, dict):
        return tree
    if "tensor" in tree:
        return leaves[tree["tensor"]]
    if "float" in tree:
        return float(tree["float"])
    if "dict" in tree:
        entries = {key: from_tree(item, leaves) for key, item in tree["dict"]}
        return importlib.import_module("transformers").BatchEncoding(entries) if "as" in tree else entries
    kind = list if "list" in tree else tuple
    return kind(from_tree(item, leaves) for item in tree[kind.__name__])


class _Unpickler(pickle.Unpickler):
    leaves: dict[str, Any]

    def persistent_load(self, reference: Any) -> Any:
        path, kind, attributes = reference
        leaf = self.leaves[path]
        if kind is not None and kind is not type(leaf):
            leaf = leaf.as_subclass(kind)
            vars(leaf).update(attributes)
        return leaf


class Recorded:
    def __init__(self, bundle: Bundle, device: str) -> None:
        self.bundle, self.recording = bundle, bundle.recording or Recording()
        self.notes: list[str] = []
        self._device = device
        self._headers: dict[str, BatchHeader] = {}

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def header(self, batch: RecordedBatch) -> BatchHeader:
        if batch.path is None:
            raise UnusableBatchError(f"the bundle lacks the batch ({'; '.join(batch.lacks)})")
        if batch.path not in self._headers:
            self._headers[batch.path] = self.bundle.load(BatchHeader, f"{batch.path}.json")
        return self._headers[batch.path]

    def rng(self, name: str | None) -> dict[str, bytes]:
        return {key: bytes(data) for key, data in _read(self.bundle, name).items()} if name else {}

    def leaves(self, batch: RecordedBatch) -> dict[str, Any]:
        """The tensors and arrays that were recorded, each time as new objects."""
        entries = [entry for entry in self.header(batch).tensors if entry.left_out is None]
        data = _read(self.bundle, f"{batch.path}.safetensors")
        return {entry.name: self._as_recorded(_tensor(data[entry.name], entry).clone(), entry) for entry in entries}

    def _as_recorded(self, tensor: torch.Tensor, entry: TensorEntry) -> Any:
        if entry.numpy:
            return tensor.numpy()
        if entry.device == "cuda" and self._device == "cuda":
            tensor = tensor.cuda()
        return tensor.requires_grad_() if entry.requires_grad else tensor

    def batch(self, batch: RecordedBatch, fetch_again: Callable[[], Any]) -> Any:
        """What was left out comes from `fetch_again`, which raises UnusableBatchError if it cannot be had."""
        header = self.header(batch)
        with torch.inference_mode(False):
            leaves = self.leaves(batch)
        missing = [entry for entry in header.tensors if entry.left_out is not None]
        if header.lacks is not None:
            self.note(f"a batch was fetched again, since the bundle lacks {header.lacks}")
            return rows.rebuild(fetch_again(), lambda path, _: leaves.get(path, rows.KEEP))
        if missing:
            leaves |= self._stand_ins(missing, fetch_again)
        if header.plain:
            return from_tree(header.structure, leaves)
        unpickler = _Unpickler(io.BytesIO(self.bundle.path(f"{batch.path}.pickle").read_bytes()))
        unpickler.leaves = leaves
        try:
            return unpickler.load()
        except Exception as error:  # today's code may have renamed the batch's class
            self.note(f"a batch's structure was taken from the loader, since the recorded one does not load: {error}")
            return rows.rebuild(fetch_again(), lambda path, _: leaves.get(path, rows.KEEP))

    def _stand_ins(self, missing: list[TensorEntry], fetch_again: Callable[[], Any]) -> dict[str, Any]:
        try:
            fetched = take_apart(fetch_again()).leaves
        except UnusableBatchError:
            fetched = {}
        found = {}
        for entry in missing:
            name = entry.name
            if name in fetched and (entry.shape is None or list(fetched[name].shape) == entry.shape):
                found[name] = fetched[name]
                self.note(f"{name} was fetched again, since {entry.left_out}")
            elif entry.shape is not None:
                found[name] = self._as_recorded(_tensor(None, entry), entry)
                self.note(f"{name} is all zeros in the replay, since {entry.left_out}")
            else:
                raise UnusableBatchError(f"the bundle lacks {name}: {entry.left_out}")
        return found

    def weights(self, snapshot: Snapshot) -> list[tuple[WeightEntry, torch.Tensor]]:
        entries = self.bundle.load(WeightsHeader, f"{snapshot.path}.json").tensors
        return list(read_tensors(self.bundle, snapshot.path, entries))
