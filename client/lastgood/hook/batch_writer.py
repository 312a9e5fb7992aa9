"""Writes one batch to the spool with its statistics, in the rank or in a loader worker."""

import functools
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from lastgood.documents import Json
from lastgood.hook import memory, statistics
from lastgood.hook.structure import Parts, pickle_structure
from lastgood.hook.torch_private import local_part
from lastgood.spool import batch_files

MAX_FIELDS = 16  # with statistics; every field is recorded
_MAX_INDICES = 1 << 16
_serial = itertools.count()


@dataclass(frozen=True)
class Destination:
    spool: str
    prefix: str  # names this pass's files, so that those fetched ahead and never used can be found
    max_bytes: int
    contents: bool
    source: str


@dataclass
class Written:
    file: str | None = None
    size: int = 0
    fields: list[list[Any]] = field(default_factory=list)
    problem: str | None = None
    screened: tuple[int, list[Any]] | None = None  # by a worker: the limits' revision, and the breaches
    on_device: dict[str, torch.Tensor] = field(default_factory=dict)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def plain_indices(indices: Any) -> list[int] | int | None:
    """A sampler's output as JSON; None for keys that are not integers."""
    if type(indices) is list and len(indices) <= _MAX_INDICES and set(map(type, indices)) <= {int}:
        return indices
    if indices is None or (isinstance(indices, torch.Tensor) and not indices.is_cpu):
        return None
    try:
        array = numpy.asarray(indices)
    except (ValueError, TypeError):
        return None
    return array.tolist() if array.dtype.kind in "iu" and array.ndim <= 1 and array.size <= _MAX_INDICES else None


def as_tensor(leaf: Any) -> torch.Tensor | None:
    if isinstance(leaf, torch.Tensor):
        tensor = local_part(leaf)
        return tensor.detach() if tensor is not None and tensor.requires_grad else tensor
    try:
        usable = leaf.flags.c_contiguous and leaf.flags.writeable
        return torch.from_numpy(leaf if usable else numpy.array(leaf, order="C"))
    except (TypeError, ValueError):  # a type or byte order that torch lacks
        return None


class _Body:
    """The bytes after the header."""

    def __init__(self) -> None:
        self.blobs: list[Any] = []
        self.size = 0
        self._alive: list[torch.Tensor] = []

    def add(self, data: Any) -> list[int]:
        self.blobs.append(data)
        self.size += len(data)
        return [self.size - len(data), len(data)]

    def add_tensor(self, tensor: torch.Tensor) -> list[int]:
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg().contiguous()
        self._alive.append(tensor)
        return self.add(memory.view(tensor.data_ptr(), tensor.nbytes))


def _too_large(tensors: dict[str, torch.Tensor | None], max_bytes: int) -> set[str]:
    """Labels are small and explain most faults, so the largest tensors go first."""
    sizes = {path: tensor.nbytes for path, tensor in tensors.items() if tensor is not None}
    total, dropped = sum(sizes.values()), set()
    if total > max_bytes:
        for path in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if total > max_bytes:
                total -= sizes[path]
                dropped.add(path)
    return dropped


def _describe_structure(batch: Any, parts: Parts, body: _Body) -> Json:
    header: Json = {"structure": parts.tree, "plain": parts.plain}
    if not parts.complete:
        header["lacks"] = "its structure, which is too deep or too large"
    elif not parts.plain:
        try:
            header["pickle"] = body.add(pickle_structure(batch, parts))
        except Exception as error:  # the batch's own classes decide what is raised
            header["lacks"] = f"its structure, which cannot be pickled: {str(error)[:200]}"
    return header


def write_batch(
    batch: Any,
    parts: Parts,
    where: Destination,
    indices: Any,
    rng: bytes,
    on_device: Callable[[torch.Tensor], bool] = lambda _: False,
    copy: Callable[[torch.Tensor], int | None] = lambda _: None,
    write: Callable[..., int] = batch_files.write,
) -> Written:
    """`indices` are plain, and `rng` is the state that built the batch.

    `copy` queues a device tensor and says where it will land.
    """
    body, written = _Body(), Written()
    entries: list[Json] = []
    tensors = {path: as_tensor(leaf) for path, leaf in parts.leaves.items()}
    too_large = _too_large(tensors, where.max_bytes)
    for path, tensor in tensors.items():
        leaf = parts.leaves[path]
        if tensor is None:
            entries.append({"name": path, "left_out": "it is sparse, nested, quantized or of a special type"})
            continue
        entry: Json = {"name": path, "dtype": _dtype_name(tensor.dtype), "shape": list(tensor.shape)}
        entries.append(entry)
        lagging = on_device(tensor)
        on_host = tensor.is_cpu and not lagging
        if len(written.fields) < MAX_FIELDS:
            measured = statistics.host_range(tensor) if on_host and statistics.has_range(tensor) else ()
            written.fields.append([path[:48], entry["dtype"], entry["shape"], *measured])
            if lagging:
                written.on_device[path[:48]] = tensor
        if not isinstance(leaf, torch.Tensor):
            entry["numpy"] = True
        elif leaf.requires_grad:
            entry["requires_grad"] = True
        if not tensor.is_cpu:
            entry["device"] = tensor.device.type
        if not where.contents:
            entry["left_out"] = "batch contents are switched off"
        elif path in too_large:
            entry["left_out"] = written.problem = "it is over the spool's budget"
        elif lagging and (landing := copy(tensor)) is not None:
            entry["arena"] = [landing, tensor.nbytes]
        elif on_host:
            entry["bytes"] = body.add_tensor(tensor)
        else:
            entry["left_out"] = "it could not be copied from the device without waiting"
    header: Json = {"tensors": entries, "indices": indices, "rng": body.add(rng)}
    header |= _describe_structure(batch, parts, body) if where.contents else {"lacks": "its contents, by request"}
    name = f"{where.prefix}-{os.getpid()}-{next(_serial)}"
    try:
        written.size = write(where.spool, name, header, body.blobs, body.size)
        written.file = name
    except OSError as error:
        written.problem = f"the spool cannot be written: {error.strerror}"
    return written
