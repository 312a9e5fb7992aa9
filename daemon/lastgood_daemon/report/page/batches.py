"""Finds one sample's parts in a recorded batch, from the JSON that describes the batch."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from lastgood.bundle import tensors
from lastgood.bundle.manifest import Bundle
from lastgood.records.batches import BatchHeader, TensorEntry
from lastgood_daemon.report.page.elements import Tensor

Node = Any  # of `BatchHeader.structure`
Part = tuple[str, Tensor | str]  # a field's name, and its tensor or a text to show in its place


def paths(bundle: Bundle, folder: str) -> list[str]:
    names = (name for name in bundle.files if name.startswith(f"{folder}/") and name.endswith(".json"))
    return sorted(name.removesuffix(".json") for name in names)


def _children(node: Node, path: str) -> list[tuple[str, Node]]:
    if not isinstance(node, dict):
        return []
    items = [(f"{path}[{at}]", item) for at, item in enumerate(node.get("list") or node.get("tuple") or [])]
    items += [(f"{path}[{json.dumps(key)}]", item) for key, item in node.get("dict", [])]
    return items + [(f"{path}.{key}", item) for key, item in node.get("parts", [])]


def _leaves(node: Node, path: str) -> Iterator[tuple[str, Node]]:
    if not isinstance(node, dict) or "tensor" in node:
        yield path, node
    for child_path, child in _children(node, path):
        yield from _leaves(child, child_path)


class Batch:
    """A recorded batch, whose tensors can be read until `files` closes."""

    def __init__(self, bundle: Bundle, path: str, files: contextlib.ExitStack) -> None:
        header = bundle.load(BatchHeader, f"{path}.json")
        self.fields = {entry.name: entry for entry in header.tensors}
        self.indices = header.indices if isinstance(header.indices, list) else []
        self._structure = header.structure
        self._file = files.enter_context(bundle.path(f"{path}.safetensors").open("rb"))
        self._spans = tensors.index(self._file)

    @property
    def size(self) -> int:
        lengths = (entry.shape[0] for entry in self.fields.values() if entry.shape)
        return len(self.indices) or next(lengths, 1)

    def sample(self, row: int, size: int) -> list[Part]:
        tree = self._structure or {"list": [{"tensor": name} for name in self.fields]}
        return list(self._walk(tree, "batch", row, size))

    def tensor(self, name: str, row: int | None = None) -> Tensor | str:
        entry = self.fields.get(name) or TensorEntry(name=name)
        if name not in self._spans:
            return f"left out: {entry.left_out or 'it was not recorded'}"
        if entry.dtype not in tensors.DTYPES:
            return f"{entry.dtype} cannot be drawn"
        whole = Tensor(self._file, self._spans[name][0], entry.dtype, tuple(entry.shape or ()))
        return whole if row is None else whole.row(row)

    def _is_stacked(self, leaf: Node, size: int) -> bool:
        entry = self.fields.get(leaf["tensor"]) if isinstance(leaf, dict) else None
        return bool(entry and entry.shape and entry.shape[0] == size)

    def _lists_samples(self, node: Node, size: int) -> bool:
        """Whether a list has an item for each sample, as in detection batches. (images, labels) has not."""
        items = node.get("list") or node.get("tuple") or []
        if len(items) != size or any(isinstance(item, dict) != isinstance(items[0], dict) for item in items):
            return False
        kinds = {next(iter(item)) for item in items if isinstance(item, dict)}
        return len(kinds) <= 1 and not all(self._is_stacked(leaf, size) for _, leaf in _leaves(node, ""))

    def _walk(self, node: Node, path: str, row: int, size: int) -> Iterator[Part]:
        if not isinstance(node, dict):
            return
        if "tensor" in node:
            if self._is_stacked(node, size):
                yield node["tensor"], self.tensor(node["tensor"], row)
        elif self._lists_samples(node, size):
            own_path, own = _children(node, path)[row]
            is_value = not isinstance(own, dict)
            for name, leaf in _leaves(own, path if is_value else own_path):
                yield (leaf["tensor"], self.tensor(leaf["tensor"])) if isinstance(leaf, dict) else (name, str(leaf))
        else:
            for child_path, child in _children(node, path):
                yield from self._walk(child, child_path, row, size)
