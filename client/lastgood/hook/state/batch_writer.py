"""Writes one batch to the spool with its statistics, in the rank or in a loader worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch

from lastgood.batches.structure import Parts, pickle_structure
from lastgood.guards.limits import Breach
from lastgood.records.batches import BatchHeader, Indices, TensorEntry
from lastgood.records.steps import MAX_FIELDS, MAX_NAME, FieldStatistics
from lastgood.spool import batch_files
from lastgood.spool.batch_files import Blob
from lastgood.tensors import statistics
from lastgood.tensors.contents import as_bytes, as_tensor, dtype_name
from lastgood.tensors.rng import States

_MAX_INDICES = 1 << 16


@dataclass(frozen=True)
class Destination:
    spool: str
    prefix: str  # names this pass's files, so that those fetched ahead and never used can be found
    max_bytes: int
    contents: bool
    source: str


@dataclass(slots=True)
class Written:
    file: str | None = None
    size: int = 0
    fields: list[FieldStatistics] = field(default_factory=list)
    problem: str | None = None
    screened: tuple[int, list[Breach]] | None = None  # by a worker, with the revision of the limits
    on_device: dict[str, Sequence[torch.Tensor]] = field(default_factory=dict)  # each such field's range, if any


class Lag(NamedTuple):
    """For a rank whose device runs behind the host."""

    holds: Callable[[torch.Tensor], bool]
    copy: Callable[[torch.Tensor], int | None]  # queues a copy, and says where it will land


def plain_indices(indices: Any) -> Indices:
    if isinstance(indices, list) and len(indices) <= _MAX_INDICES and set(map(type, indices)) <= {int}:
        return list(indices)  # also those too large for NumPy
    if indices is None or (isinstance(indices, torch.Tensor) and not indices.is_cpu):
        return None
    try:
        array = numpy.asarray(indices.tolist() if isinstance(indices, torch.Tensor) else indices)
    except (ValueError, TypeError):
        return None
    return array.tolist() if array.dtype.kind in "iu" and array.ndim <= 1 and array.size <= _MAX_INDICES else None


class _Body:
    """The bytes after the header."""

    def __init__(self) -> None:
        self.blobs: list[Blob] = []
        self._size = 0

    def add(self, data: Blob) -> tuple[int, int]:
        self.blobs.append(data)
        self._size += len(data)
        return self._size - len(data), len(data)


def _too_large(tensors: dict[str, torch.Tensor | None], max_bytes: int) -> set[str]:
    """Labels are small and explain most faults, so the largest tensors go first."""
    sizes = {path: tensor.nbytes for path, tensor in tensors.items() if tensor is not None}
    total, dropped = sum(sizes.values()), set()
    while total > max_bytes:
        dropped.add(largest := max(sizes, key=sizes.__getitem__))
        total -= sizes.pop(largest)
    return dropped


def _add_structure(batch: Any, parts: Parts, body: _Body, header: BatchHeader) -> None:
    header.structure, header.plain = parts.tree, parts.plain
    if not parts.complete:
        header.lacks = "its structure, which is too deep or too large"
    elif not parts.plain:
        try:
            header.pickle = body.add(pickle_structure(batch, parts))
        except Exception as error:  # the batch's own classes decide what is raised
            header.lacks = f"its structure, which cannot be pickled: {str(error)[:200]}"


def _add_tensors(parts: Parts, where: Destination, body: _Body, written: Written, lag: Lag | None) -> list[TensorEntry]:
    entries = []
    tensors = {path: as_tensor(leaf) for path, leaf in parts.leaves.items()}
    too_large = _too_large(tensors, where.max_bytes)
    for (path, tensor), leaf in zip(tensors.items(), parts.leaves.values(), strict=True):
        if tensor is None:
            entries.append(TensorEntry(name=path, left_out="it is sparse, nested, quantized or of a special type"))
            continue
        dtype, shape = dtype_name(tensor.dtype), list(tensor.shape)
        entries.append(entry := TensorEntry(name=path, dtype=dtype, shape=shape))
        entry.numpy = not isinstance(leaf, torch.Tensor)
        entry.requires_grad = not entry.numpy and leaf.requires_grad
        entry.device = None if tensor.is_cpu else tensor.device.type
        lagging = lag is not None and lag.holds(tensor)
        on_host = tensor.is_cpu and not lagging
        if len(written.fields) < MAX_FIELDS:
            written.fields.append(measured := FieldStatistics(name=path[:MAX_NAME], dtype=dtype, shape=shape))
            if on_host and statistics.has_range(tensor):
                measured.min, measured.max, measured.non_finite = statistics.host_range(tensor)
            elif lagging:
                written.on_device[measured.name] = torch.aminmax(tensor) if statistics.has_range(tensor) else ()
        if not where.contents:
            entry.left_out = "batch contents are switched off"
        elif path in too_large:
            entry.left_out = written.problem = "it is over the spool's budget"
        elif lag and lagging and (landing := lag.copy(tensor)) is not None:
            entry.arena = landing, tensor.nbytes
        elif on_host:
            entry.bytes = body.add(as_bytes(tensor))
        else:
            entry.left_out = "it could not be copied from the device without waiting"
    return entries


def write_batch(
    batch: Any,
    parts: Parts,
    where: Destination,
    indices: Indices,
    rng: States | None,
    lag: Lag | None = None,
    write: Callable[[str, str, BatchHeader, Sequence[Blob]], tuple[str, int]] = batch_files.write,
) -> Written:
    """`rng` is the state that built the batch."""
    body, written = _Body(), Written()
    header = BatchHeader(tensors=_add_tensors(parts, where, body, written, lag), indices=indices)
    header.rng = {name: body.add(state) for name, state in rng.items()} if rng else None
    if where.contents:
        _add_structure(batch, parts, body, header)
    else:
        header.lacks = "its contents, by request"
    try:
        written.file, written.size = write(where.spool, where.prefix, header, body.blobs)
    except OSError as error:
        written.problem = f"the spool cannot be written: {error.strerror}"
    return written
