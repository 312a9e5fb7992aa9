"""One batch as one file: where its header starts, the tensors' bytes, and that header.

Loader workers write theirs here, and a rank in a pool of its own. Large files are recycled, because giving their pages
back to the kernel would cost the training thread more than the whole step's budget.
"""

import contextlib
import itertools
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from lastgood.errors import LastgoodError
from lastgood.records.spool import SpooledBatch
from lastgood.spool import packing
from lastgood.spool.layout import BATCHES, FREE
from lastgood.system import documents

HEADER_AT = struct.Struct("<Q")  # at the file's start; 0 while it is being written
LARGE = 1 << 20
_USE_MARK = "@"  # a batch in a file that is written again and again is named FILE@USE, and its header holds USE
_SPARE_FILES = 4
_serial = itertools.count()


def _claim_free_file(spool: str, path: str) -> None:
    """Takes a recycled file. A rename is atomic, so of several workers only one gets each."""
    names = os.listdir(f"{spool}/{FREE}")
    for name in names[_SPARE_FILES:]:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{spool}/{FREE}/{name}")
    for name in names[:_SPARE_FILES]:
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{spool}/{FREE}/{name}", path)
            return


def write(spool: str, prefix: str, tensors: Iterable[tuple[int, memoryview]], end: int, header: bytes) -> str:
    """Writes each tensor at its offset, and the header at `end`. Returns the name. On OSError no file is left."""
    name = f"{prefix}-{os.getpid()}-{next(_serial)}"
    path = f"{spool}/{BATCHES}/{name}"
    _claim_free_file(spool, path)
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            for offset, data in (*tensors, (end, memoryview(header)), (0, memoryview(HEADER_AT.pack(end)))):
                file.seek(offset)
                file.write(data)
            file.truncate(end + len(header))
    except OSError:
        Path(path).unlink(missing_ok=True)
        raise
    return name


def release(spool: str, name: str, *, recycle: bool) -> None:
    name = file_of(name)
    try:
        if recycle:
            os.rename(f"{spool}/{BATCHES}/{name}", f"{spool}/{FREE}/{name}")
        else:
            os.unlink(f"{spool}/{BATCHES}/{name}")
    except FileNotFoundError:
        pass


def file_of(name: str) -> str:
    return os.path.basename(name.partition(_USE_MARK)[0])


def _read_header(file: BinaryIO) -> SpooledBatch:
    size, start = os.fstat(file.fileno()).st_size, os.pread(file.fileno(), HEADER_AT.size, 0)
    at = min(HEADER_AT.unpack(start)[0], size) if len(start) == HEADER_AT.size else size
    head = os.pread(file.fileno(), packing.HEAD.size, at)
    length = packing.HEAD.unpack(head)[0] if len(head) == packing.HEAD.size else 0
    rest = os.pread(file.fileno(), length, at + len(head)) if length <= documents.MAX_DOCUMENT_BYTES else b""
    if not (header := packing.unpack(SpooledBatch, head + rest)):
        raise LastgoodError("its header is not whole")
    return header


def name_in(header: SpooledBatch, file: str) -> str:
    return file if header.use is None else f"{file}{_USE_MARK}{header.use}"


def read_header(file: BinaryIO, name: str) -> SpooledBatch:
    """Reads a batch's header. Raises FileNotFoundError if the file holds another batch by now."""
    if name_in(header := _read_header(file), file_of(name)) != name:
        raise FileNotFoundError(name)
    return header


def names_in(spool: Path) -> set[str]:
    names = set()
    for path in (spool / BATCHES).iterdir():
        try:
            with open(path, "rb") as file:
                names.add(name_in(_read_header(file), path.name))
        except (OSError, LastgoodError):
            names.add(path.name)  # whoever reads it will say what is wrong
    return names
