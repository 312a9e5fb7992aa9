"""Takes a batch of any shape apart into named tensors and the structure around them."""

import dataclasses
import functools
import io
import json
import math
import pickle
from collections import OrderedDict, UserDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count, repeat
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import Dataset

MAX_DEPTH = 32
MAX_NODES = 50_000
MAX_TENSORS = 4096
MAX_TEXT_BYTES = 4 << 20
_NUMBERS_PER_NODE = 16  # in a list of nothing else

_SMALL_TENSOR = 256
_NUMPY_TYPES = (torch.float64, torch.float32, torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool)
ROOT = "batch"
_SCALARS = frozenset({int, float, bool, type(None)})
_quoted = functools.lru_cache(maxsize=MAX_TENSORS)(json.dumps)
_OPAQUE = (type, FunctionType, MethodType, ModuleType, torch.nn.Module, Dataset)


def is_encoding(kind: type) -> bool:
    """A tokenizer's output. It is kept as its dict: the offsets behind `word_ids` take milliseconds to pickle."""
    return kind.__name__ == "BatchEncoding" and kind.__module__.startswith("transformers.")


def _are_plain_numbers(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether a list holds only ints or only finite floats, as token ids do. No Python runs for each of them."""
    kinds = set(map(type, items))
    return kinds == {int} or (kinds == {float} and math.isfinite(sum(items)))


def key_path(path: str, key: object) -> str:
    return f"{path}[{_quoted(key) if isinstance(key, str) else repr(key)}]"


def stored_entries(value: Any) -> dict[Any, Any] | None:
    """What a mapping holds, without its own `__getitem__`, which may decode, draw random numbers or count its calls."""
    if not isinstance(value, Mapping):
        return None
    if isinstance(value, dict | MappingProxyType):
        return dict(value.items() if isinstance(value, OrderedDict | MappingProxyType) else dict.items(value))
    if isinstance(value, UserDict):
        return value.data
    inner = [item for item in getattr(value, "__dict__", {}).values() if isinstance(item, dict) and item]
    return dict(inner[0]) if len(inner) == 1 else None


def children(value: Any, path: str) -> Iterable[tuple[Any, str, Any]]:
    """The key, path and value of each part of a container or object."""
    if isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
        return zip(count(), map("{}[{}]".format, repeat(path), count()), value)
    if (entries := stored_entries(value)) is not None:
        return zip(entries, map(key_path, repeat(path), entries), entries.values(), strict=True)
    if isinstance(value, tuple):
        names: Iterable[str] = value._fields  # type: ignore[attr-defined]
    elif isinstance(value, _OPAQUE):
        return ()
    elif dataclasses.is_dataclass(value):
        names = [item.name for item in dataclasses.fields(value)]
    else:
        slots = getattr(type(value), "__slots__", ())
        names = [*getattr(value, "__dict__", ()), *([slots] if isinstance(slots, str) else slots)]
    return ((name, f"{path}.{name}", getattr(value, name, None)) for name in names if not name.startswith("__"))


def tensors_in(value: Any, depth: int = 4) -> list[Tensor]:
    """The tensors near the top of a structure. Of a list, only the first 64 items are looked into."""
    if isinstance(value, Tensor):
        return [value]
    if not depth or (kind := type(value)) in _SCALARS or isinstance(value, str):
        return []
    if kind is list or kind is tuple or kind is dict:
        items = value.values() if kind is dict else value[:64]
    else:
        items = [item for _, _, item in children(value, "")]
    if set(map(type, items)) == {Tensor}:
        return list(items)
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif type(item) not in _SCALARS:
            found += tensors_in(item, depth - 1)
    return found


@functools.lru_cache(maxsize=256)
def _flat_layout(path: str, keys: tuple[str, ...] | int) -> tuple[list[str], list[Any]]:
    """The paths and the tree of a dict of tensors with those keys, or of a sequence of that many."""
    paths = [key_path(path, key) for key in (range(keys) if isinstance(keys, int) else keys)]
    nodes = [{"tensor": each} for each in paths]
    return paths, nodes if isinstance(keys, int) else list(map(list, zip(keys, nodes, strict=True)))


@dataclass(slots=True)
class Parts:
    """A batch, taken apart. In the JSON `tree`, scalars stand for themselves and {kind: content} for the rest."""

    leaves: dict[str, Any] = field(default_factory=dict)  # tensors and arrays, by path
    tree: Any = None
    plain: bool = True  # the tree alone can rebuild the batch
    complete: bool = True
    _nodes: int = 0
    _text_bytes: int = 0
    _open: set[int] = field(default_factory=set)

    def _visit(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        self._nodes += 1
        if kind in _SCALARS:
            return {"float": str(value)} if kind is float and value - value != 0 else value
        if kind is str:
            self._text_bytes += len(value)
            return value if self._text_bytes <= MAX_TEXT_BYTES else self._give_up()
        if isinstance(value, Tensor) or (kind is numpy.ndarray and value.dtype.kind in "biufc"):
            if len(self.leaves) >= MAX_TENSORS:
                return self._give_up()
            self.leaves[path] = value
            self.plain &= kind is Tensor or kind is numpy.ndarray
            return {"tensor": path}
        if depth >= MAX_DEPTH:
            return self._give_up()
        is_sequence = kind is list or kind is tuple
        if is_sequence and value and type(value[0]) in _SCALARS and _are_plain_numbers(value):
            self._nodes += len(value) // _NUMBERS_PER_NODE
            return {kind.__name__: list(value)} if self._nodes <= MAX_NODES else self._give_up()
        if id(value) in self._open:
            self.plain = False
            return {"object": "cycle"}
        if (is_sequence or kind is dict) and (flat := self._of_tensors(value, path)):
            return flat
        self._open.add(id(value))
        keys, items = [], []
        for key, child_path, child in children(value, path):
            if self._nodes > MAX_NODES:
                return self._give_up()
            keys.append(key)
            items.append(self._visit(child, child_path, depth + 1))
        self._open.discard(id(value))
        if is_sequence:
            return {kind.__name__: items}
        if (kind is dict or is_encoding(kind)) and {str, int}.issuperset(map(type, keys)):
            pairs = list(map(list, zip(keys, items, strict=True)))
            return {"dict": pairs} if kind is dict else {"dict": pairs, "as": kind.__name__}
        self.plain = False
        return {"object": kind.__name__, "parts": [[str(key), item] for key, item in zip(keys, items, strict=True)]}

    def _of_tensors(self, value: Any, path: str) -> Any:
        """Takes a list, tuple or dict that holds tensors and nothing else, as most batches do, in one go."""
        items, keys = (value.values(), tuple(value)) if type(value) is dict else (value, len(value))
        if set(map(type, items)) != {Tensor} or len(self.leaves) + len(value) > MAX_TENSORS:
            return None
        if type(value) is dict and set(map(type, value)) != {str}:
            return None
        paths, content = _flat_layout(path, keys)
        self.leaves.update(zip(paths, items, strict=True))
        self._nodes += len(value)
        return {type(value).__name__: content}

    def _give_up(self) -> Any:
        self.plain = self.complete = False
        return {"object": "left out"}


def take_apart(batch: Any, root: str = ROOT) -> Parts:
    parts = Parts()
    parts.tree = parts._visit(batch, root, 0)
    return parts


class _BoundedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_TEXT_BYTES:
            raise pickle.PicklingError(f"it is over {MAX_TEXT_BYTES >> 20} MiB without its tensors")
        return super().write(data)


def _is_small_on_host(value: Any) -> bool:
    """Whether it is a tensor that can go with the objects around it, as the affine matrix of a medical scan does."""
    is_plain = type(value) is Tensor and value.is_cpu and value.layout is torch.strided and not value.requires_grad
    return is_plain and value.numel() <= _SMALL_TENSOR and value.dtype in _NUMPY_TYPES


class _Pickler(pickle.Pickler):
    paths: dict[int, str]

    def reducer_override(self, value: Any) -> Any:
        """Pickles NumPy's text as Python's. At four bytes a letter, no secret would be found in it."""
        if type(value) is numpy.str_:
            return numpy.str_, (str(value),)
        if type(value) is numpy.ndarray and value.dtype.kind == "U" and value.size:
            return numpy.array, (value.tolist(), value.dtype.str)
        if _is_small_on_host(value):
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented

    def persistent_id(self, value: Any) -> Any:
        path = self.paths.get(id(value))
        if path is None:
            if isinstance(value, Tensor | torch.nn.Module | Dataset) and not _is_small_on_host(value):
                raise pickle.PicklingError(
                    f"it holds a {type(value).__name__} that lastgood cannot reach"
                )  # which might wait for the device
            return None
        subclass = isinstance(value, Tensor) and type(value) is not Tensor
        return (path, type(value), vars(value)) if subclass else (path, None, None)


def pickle_structure(batch: Any, parts: Parts) -> bytes:
    """The batch with paths in place of its tensors. Raises whatever the batch's own classes raise."""
    buffer = _BoundedBuffer()
    pickler = _Pickler(buffer, protocol=4)
    pickler.paths = {id(leaf): path for path, leaf in parts.leaves.items()}
    pickler.dump(batch)
    return buffer.getvalue()
