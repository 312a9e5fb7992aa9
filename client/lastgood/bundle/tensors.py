"""Writes safetensors files as a stream. The library wants every tensor in memory, which a relay cannot afford."""

import json
import math
import os
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from lastgood.errors import LastgoodError
from lastgood.system import documents

CHUNK = 1 << 20

DTYPES = {  # torch's name: safetensors' name, bytes per element
    "float64": ("F64", 8),
    "int64": ("I64", 8),
    "uint64": ("U64", 8),
    "float32": ("F32", 4),
    "int32": ("I32", 4),
    "uint32": ("U32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "int16": ("I16", 2),
    "uint16": ("U16", 2),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    size: int
    chunks: Iterable[bytes]  # read as the file is written


def from_bytes(name: str, data: bytes) -> StoredTensor:
    return StoredTensor(name, "uint8", [len(data)], len(data), [data])


def file_range(file: BinaryIO, offset: int, size: int) -> Iterator[bytes]:
    if offset < 0 or size < 0 or offset + size > os.fstat(file.fileno()).st_size:
        raise LastgoodError("a recorded tensor is cut short")
    file.seek(offset)
    while size > 0:
        chunk = file.read(min(size, CHUNK))
        if not chunk:
            raise LastgoodError("a recorded tensor is cut short")
        size -= len(chunk)
        yield chunk


def stream(sources: Iterable[StoredTensor]) -> Iterator[bytes]:
    """Types that safetensors lacks, such as complex numbers, are stored as their bytes."""
    ordered = sorted(sources, key=lambda source: -DTYPES.get(source.dtype, ("U8", 1))[1])  # keeps each aligned
    header, offset = {}, 0
    for source in ordered:
        dtype, shape = (DTYPES[source.dtype][0], source.shape) if source.dtype in DTYPES else ("U8", [source.size])
        if source.dtype in DTYPES and math.prod(shape) * DTYPES[source.dtype][1] != source.size:
            raise LastgoodError("a recorded tensor's size does not match its shape")
        header[source.name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + source.size]}
        offset += source.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for source in ordered:
        yield from source.chunks


def index(file: BinaryIO) -> dict[str, tuple[int, int]]:
    """Reads each tensor's offset in the file, and its size."""
    prefix, size = file.read(8), os.fstat(file.fileno()).st_size
    start = 8 + int.from_bytes(prefix, "little")
    if start > min(size, documents.MAX_DOCUMENT_BYTES):
        raise LastgoodError("a tensor file is damaged: its header is cut short or too long")
    header, spans = documents.decode(file.read(start - 8), "a tensor file's header"), {}
    header.pop("__metadata__", None)
    for name, entry in header.items():
        match entry:
            case {"data_offsets": [int(first), int(end)]} if 0 <= first <= end <= size - start:
                spans[name] = start + first, end - first
            case _:
                raise LastgoodError(f"a tensor file is damaged: {name[:100]!r} lies outside it")
    return spans
