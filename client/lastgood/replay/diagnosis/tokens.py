"""Says where an offending id stands: in its sequence, in words, and in the file of ids that it was cut from."""

import mmap
import os
import time
from collections.abc import Callable
from typing import Any

import numpy
import torch

from lastgood.batches import tokenizers
from lastgood.intercept.patch import Patch
from lastgood.records.conclusions import BadOperand, Token

_NEIGHBOURS = 4
_SHORTEST_SOUGHT = 8  # ids; fewer could turn up anywhere
_SEARCH_SECONDS, _WINDOW = 10, 64 << 20

_files: dict[str, tuple[numpy.dtype[Any], int]] = {}  # with the type of their ids, and the byte at which those start


def _noting_map(original: Callable[..., Any]) -> Any:
    def create(kind: type, *args: Any, **kwargs: Any) -> Any:
        array = original(kind, *args, **kwargs)
        if array.filename and array.dtype.kind in "iu":
            _files[os.fspath(array.filename)] = array.dtype, array.offset
        return array

    return staticmethod(create)


def _noting_read(original: Callable[..., Any]) -> Callable[..., Any]:
    def fromfile(file: Any, *args: Any, **kwargs: Any) -> Any:
        array = original(file, *args, **kwargs)
        if isinstance(file, str | os.PathLike) and array.dtype.kind in "iu":
            _files[os.path.abspath(file)] = array.dtype, kwargs.get("offset", 0)
        return array

    return fromfile


def note_files_of_ids() -> None:
    Patch("numpy:memmap.__new__", _noting_map, "finds files of token ids").apply()
    Patch("numpy:fromfile", _noting_read, "finds files of token ids").apply_everywhere()


def _offset_in(path: str, ids: numpy.ndarray[Any, Any], deadline: float) -> int | None:
    """Where the sequence first stands in the file."""
    dtype, first = _files[path]
    sought, start = ids.astype(dtype).tobytes(), first
    if (ids.astype(dtype) != ids).any() or not os.path.isfile(path) or not os.path.getsize(path):
        return None
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while start < len(data) and time.monotonic() < deadline:
            at = data.find(sought, start, start + _WINDOW + len(sought))
            if at >= 0 and (at - first) % dtype.itemsize == 0:
                return (at - first) // dtype.itemsize
            start = at + 1 if at >= 0 else start + _WINDOW
    return None


def describe(sequence: torch.Tensor, operand: BadOperand, is_text: bool) -> Token | None:
    """Describes the first bad id of a sequence. `is_text` if the ids are a tokenizer's."""
    if sequence.dim() != 1 or len(sequence) <= 2 or sequence.is_floating_point():
        return None
    ids = sequence.tolist()
    if (at := next((at for at, value in enumerate(ids) if value in operand.values), None)) is None:
        return None
    before, after = ids[max(0, at - _NEIGHBOURS) : at], ids[at + 1 : at + 1 + _NEIGHBOURS]
    token = Token(position=at, value=ids[at], before=before, after=after)
    if is_text:
        token.text, token.context = tokenizers.decode([ids[at]]), tokenizers.decode([*before, ids[at], *after])
    deadline = time.monotonic() + _SEARCH_SECONDS
    for path in _files if len(ids) >= _SHORTEST_SOUGHT else ():
        if (offset := _offset_in(path, sequence.numpy(), deadline)) is not None:
            token.file, token.offset = path, offset + at
            break
    return token
