"""One batch as one file: a length, a JSON header, then raw bytes. Ranks and loader workers both write them.

Plain writes cannot raise SIGBUS on a full tmpfs. Large files are recycled, because giving their pages back
to the kernel would cost the training thread more than the whole step's budget.
"""

import contextlib
import json
import os
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO

from lastgood import documents
from lastgood.documents import Json
from lastgood.errors import LastgoodError
from lastgood.spool.layout import BATCHES, FREE

LARGE = 1 << 20
_LENGTH = struct.Struct("<I")
_MAX_BUFFERS_PER_CALL = 512
_SPARE_FILES = 4

# JSONEncoder builds this anew for every call, which costs more than encoding a small record.
_encode = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, json.JSONEncoder().default, json.encoder.encode_basestring_ascii, None, ":", ",", False, False, True
)


def to_json(value: Any) -> str:
    return "".join(_encode(value, 0))


def _claim_free_file(spool: str, path: str) -> None:
    """A rename is atomic, so of several workers only one gets each file."""
    names = os.listdir(f"{spool}/{FREE}")
    for name in names[_SPARE_FILES:]:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{spool}/{FREE}/{name}")
    for name in names[:_SPARE_FILES]:
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{spool}/{FREE}/{name}", path)
            return


def encode_header(header: Json) -> bytes:
    text = to_json(header).encode()
    return _LENGTH.pack(len(text)) + text


def write(spool: str, name: str, header: Json, blobs: Sequence[Any], blob_bytes: int) -> int:
    """Return the file's size. On OSError no file is left."""
    buffers = [encode_header(header), *blobs]
    size = len(buffers[0]) + blob_bytes
    path = f"{spool}/{BATCHES}/{name}"
    if size >= LARGE:
        _claim_free_file(spool, path)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        if len(buffers) > _MAX_BUFFERS_PER_CALL or os.writev(descriptor, buffers) != size:
            with open(descriptor, "wb", closefd=False) as file:
                file.seek(0)
                file.writelines(buffers)
        if size >= LARGE:
            os.ftruncate(descriptor, size)
    except OSError:
        os.unlink(path)
        raise
    finally:
        os.close(descriptor)
    return size


def release(spool: str, name: str, *, recycle: bool) -> None:
    try:
        if recycle:
            os.rename(f"{spool}/{BATCHES}/{name}", f"{spool}/{FREE}/{name}")
        else:
            os.unlink(f"{spool}/{BATCHES}/{name}")
    except FileNotFoundError:
        pass


def read_header(file: BinaryIO) -> tuple[Json, int]:
    """Return the header and the offset that its own offsets count from."""
    prefix = file.read(_LENGTH.size)
    length = _LENGTH.unpack(prefix)[0] if len(prefix) == _LENGTH.size else 0
    if not 0 < length <= documents.MAX_DOCUMENT_BYTES:
        raise LastgoodError("a batch file is damaged")
    return documents.decode(file.read(length), "a batch file's header"), _LENGTH.size + length
