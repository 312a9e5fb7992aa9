"""Streams live tensors into a bundle, piece by piece, so that the host never holds a copy of them all."""

import math
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lastgood.bundle import tensors
from lastgood.bundle.writer import BundleWriter
from lastgood.errors import LastgoodError
from lastgood.records.batches import WeightEntry
from lastgood.settings import Settings
from lastgood.tensors.contents import as_bytes, dtype_name
from lastgood.tensors.torch_private import shortest_timeout

_MAX_SECONDS = 240
_SHARE_OF_TIMEOUT = 1 / 3  # the other ranks wait meanwhile, and the rest of the step must fit too
_PIECE_BYTES = 16 << 20
_COPIES = 3  # the daemon is sent one, and the disk must not be left full


TOO_SLOW = "writing took longer than the other ranks could be kept waiting"


def time_allowed() -> float:
    """The seconds allowed for all that a rank writes at one fault."""
    return min(_MAX_SECONDS, (shortest_timeout() or math.inf) * _SHARE_OF_TIMEOUT)


def _pieces(tensor: torch.Tensor, deadline: float) -> Iterator[Any]:
    if tensor.nbytes <= _PIECE_BYTES:
        if time.monotonic() > deadline:
            raise LastgoodError(TOO_SLOW)
        yield as_bytes(tensor.detach().cpu())
    else:
        rows = _PIECE_BYTES * len(tensor) // tensor.nbytes
        for start in range(0, len(tensor), rows or 1):
            yield from _pieces(tensor[start : start + rows] if rows else tensor[start], deadline)


def entry_of(name: str, tensor: torch.Tensor, alias: str | None = None, is_buffer: bool = False) -> WeightEntry:
    kind, shape = dtype_name(tensor.dtype), list(tensor.shape)
    return WeightEntry(name=name, alias=alias, buffer=is_buffer, dtype=kind, shape=shape, size=tensor.nbytes)


def room_in(folder: Path, settings: Settings) -> int:
    """The bytes that all of the node's ranks together may write there."""
    return min(settings.store_limit // 2, shutil.disk_usage(folder).free // _COPIES)


def add_tensors(
    writer: BundleWriter, path: str, entries: list[WeightEntry], held: dict[str, torch.Tensor], deadline: float
) -> None:
    stored = (tensors.StoredTensor(e.name, e.dtype, e.shape, e.size, _pieces(held[e.name], deadline)) for e in entries)
    writer.add(f"{path}.safetensors", tensors.stream(stored))
