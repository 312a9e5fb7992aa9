"""Writes safetensors files as a stream. The library wants every tensor in memory, which a relay cannot afford."""

import json
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple

from lastgood.errors import LastgoodError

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


class Source(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    size: int
    chunks: Callable[[], Iterable[bytes]]


def from_bytes(name: str, data: bytes) -> Source:
    return Source(name, "uint8", [len(data)], len(data), lambda: [data])


def file_range(file: BinaryIO, offset: int, size: int) -> Iterator[bytes]:
    file.seek(offset)
    while size > 0:
        chunk = file.read(min(size, CHUNK))
        if not chunk:
            raise LastgoodError("a recorded tensor is cut short")
        size -= len(chunk)
        yield chunk


def stream(sources: Iterable[Source]) -> Iterator[bytes]:
    """Types that safetensors lacks, such as complex numbers, are stored as their bytes."""
    ordered = sorted(sources, key=lambda source: -DTYPES.get(source.dtype, ("U8", 1))[1])  # keeps each aligned
    header, offset = {}, 0
    for source in ordered:
        dtype, shape = (DTYPES[source.dtype][0], source.shape) if source.dtype in DTYPES else ("U8", [source.size])
        header[source.name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + source.size]}
        offset += source.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for source in ordered:
        yield from source.chunks()


def index(file: BinaryIO) -> dict[str, tuple[int, int]]:
    """Each tensor's offset in the file, and its size."""
    (length,) = struct.unpack("<Q", file.read(8))
    spans = {name: entry["data_offsets"] for name, entry in json.loads(file.read(length)).items() if "dtype" in entry}
    return {name: (8 + length + start, end - start) for name, (start, end) in spans.items()}
