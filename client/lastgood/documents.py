"""JSON documents on disk: strict, bounded and written atomically."""

import json
import math
import os
from pathlib import Path
from typing import Any

from lastgood.errors import LastgoodError

Json = dict[str, Any]

MAX_DOCUMENT_BYTES = 32 << 20


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become "nan", "inf" and "-inf", which `float()` reads back."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def encode(value: Any, indent: int | None = None) -> str:
    return json.dumps(strict(value), indent=indent)


def decode(text: str | bytes, what: str) -> Json:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LastgoodError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise LastgoodError(f"{what} is not a JSON object")
    return value


def read(path: Path) -> Json:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_DOCUMENT_BYTES:
            raise LastgoodError(f"{path} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
        return decode(file.read(), str(path))


def read_if_there(path: Path) -> Json:
    try:
        return read(path)
    except (OSError, LastgoodError):
        return {}


def write(path: Path, value: Any, *, durable: bool = False, indent: int | None = None) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    with open(partial, "w") as file:
        file.write(encode(value, indent))
        if durable:
            file.flush()
            os.fsync(file.fileno())
    os.replace(partial, path)
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_non_finite(value: Any) -> bool:
    """True for NaN and infinities, as floats or in their strict form. None is "not measured"."""
    return value is not None and not math.isfinite(float(value))
