"""JSON documents on disk: strict, bounded and written atomically."""

import contextlib
import json
import os
import stat
from pathlib import Path
from typing import Any

from lastgood.errors import LastgoodError
from lastgood.records.codec import Record, from_json, to_json

Json = dict[str, Any]

MAX_DOCUMENT_BYTES = 32 << 20


def encode(value: Any, indent: int | None = None) -> str:
    return json.dumps(to_json(value), indent=indent)


def decode(text: str | bytes, what: str) -> Json:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LastgoodError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise LastgoodError(f"{what} is not a JSON object")
    return value


def parse(kind: type[Record], text: str | bytes, what: str) -> Record:
    return from_json(kind, decode(text, what), what)


def is_deeper_than(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        parts = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for part in parts for item in part]
    return bool(level)


def read(path: Path) -> Json:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device would never end
            raise LastgoodError(f"{path} is not a plain file")
        if status.st_size > MAX_DOCUMENT_BYTES:
            raise LastgoodError(f"{path} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
        return decode(file.read(status.st_size), str(path))


def read_if_there(path: Path) -> Json:
    try:
        return read(path)
    except (OSError, LastgoodError):
        return {}


def load(kind: type[Record], path: Path) -> Record | None:
    """Reads a record from a file. None unless the file is there, and holds one."""
    try:
        return from_json(kind, read(path), str(path))
    except (OSError, LastgoodError):
        return None


def write(path: Path, value: Any, *, durable: bool = False, indent: int | None = None) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(partial, "w") as file:
            file.write(encode(value, indent))
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
