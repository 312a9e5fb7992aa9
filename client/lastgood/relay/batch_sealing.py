"""Copies one batch from a spool into a bundle."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from lastgood.bundle import tensors
from lastgood.bundle.writer import BundleWriter
from lastgood.errors import LastgoodError
from lastgood.records.batches import BatchHeader, TensorEntry
from lastgood.records.codec import fields_of
from lastgood.records.recording import BatchOrigin, RecordedBatch
from lastgood.records.spool import FetchRecord, SpooledBatch, SpooledTensor
from lastgood.redaction.redactor import Redactor
from lastgood.spool import batch_files, layout, packing
from lastgood.system.text import plural

_LACKS_LISTED = 8
# What a file raises that is not as it was written.
DAMAGE = (LastgoodError, ValueError, ArithmeticError, RecursionError, struct.error)


def add_rng(writer: BundleWriter, name: str, states: dict[str, bytes] | None) -> str | None:
    if not states:
        return None
    path = f"rng/{name}.safetensors"
    writer.add(path, tensors.stream(tensors.from_bytes(key, data) for key, data in states.items() if data))
    return path


def _arena_chunks(spool: Path, start: int, size: int) -> Iterator[bytes] | None:
    """A tensor's bytes in the arena. None unless they have landed, and nothing newer has taken their place."""
    path = spool / layout.ARENA
    capacity = path.stat().st_size - layout.ARENA_HEADER
    with open(path, "rb") as file:
        landed, reserved = struct.unpack("<dd", file.read(16))
    if start + size > landed or reserved > start + capacity:
        return None

    def chunks() -> Iterator[bytes]:
        with open(path, "rb") as file:
            yield from tensors.file_range(file, layout.ARENA_HEADER + start % capacity, size)

    return chunks()


def _stored(
    spool: Path, file: BinaryIO, spooled: SpooledBatch, entries: list[SpooledTensor]
) -> Iterator[tensors.StoredTensor]:
    """The tensors that can be read. Each of the others gets a reason in its entry."""
    for entry in (entry for entry in entries if not entry.left_out):
        described, landing = (
            (entry.name, entry.dtype or "", entry.shape or []),
            (spooled.in_arena or {}).get(entry.name),
        )
        if entry.offset is not None:
            yield tensors.StoredTensor(*described, entry.size, tensors.file_range(file, entry.offset, entry.size))
        elif landing is None:
            entry.left_out = "it could not be copied from the device without waiting"
        elif landed := _arena_chunks(spool, landing, entry.size):
            yield tensors.StoredTensor(*described, entry.size, landed)
        else:
            entry.left_out = "the device failed before it was copied"


def _copy(
    writer: BundleWriter, spool: Path, name: str, path: str, redactor: Redactor
) -> tuple[BatchHeader, str | None]:
    """Returns the header, and the file of the RNG state that built the batch."""
    with open(spool / layout.BATCHES / batch_files.file_of(name), "rb", buffering=0) as file:
        spooled = batch_files.read_header(file, name)
        if (entries := packing.unpack(list[SpooledTensor], spooled.tensors)) is None:
            raise LastgoodError("its list of tensors is not whole")
        writer.add(f"{path}.safetensors", tensors.stream(list(_stored(spool, file, spooled, entries))))
        batch_files.read_header(file, name)  # a live rank may have reused the file meanwhile
    structure, pickled = redactor.structure(spooled.structure), spooled.pickle and redactor.data(spooled.pickle)
    if pickled:
        writer.add(f"{path}.pickle", [pickled])
    header = BatchHeader(
        tensors=[TensorEntry(**fields_of(entry, TensorEntry)) for entry in entries],
        indices=spooled.indices,
        structure=structure,
        plain=spooled.plain,
        lacks=spooled.lacks,
        masked=(structure, pickled) != (spooled.structure, spooled.pickle),
    )
    writer.add_document(f"{path}.json", header)
    return header, add_rng(writer, path.removeprefix("batches/").replace("/", "-") + "-built", spooled.rng)


def add_batch(writer: BundleWriter, spool: Path, record: FetchRecord, path: str, redactor: Redactor) -> RecordedBatch:
    """A batch that cannot be read whole is left out, and its entry says why."""
    batch = RecordedBatch(**fields_of(record, BatchOrigin), in_order=record.in_order, listing=record.listing)
    batch.unbuilt = record.unbuilt
    why = "the spool could not be written"
    try:
        if record.file:
            header, batch.built_rng = _copy(writer, spool, record.file, path, redactor)
            lacks = [f"{entry.name}: {entry.left_out}" for entry in header.tensors if entry.left_out]
            if len(lacks) > _LACKS_LISTED:
                lacks[_LACKS_LISTED:] = [plural(len(lacks) - _LACKS_LISTED, "more tensor")]
            batch.path, batch.lacks = path, [redactor.text(text) for text in (*lacks, header.lacks) if text]
            return batch
    except FileNotFoundError:
        why = "it had left the spool"
    except OSError as error:
        why = f"the state folder cannot hold it: {error.strerror}"
    except (*DAMAGE, TypeError) as error:  # the last for a structure that is no JSON
        why = f"its spool file is damaged ({str(error)[:200]})"
    for suffix in ("safetensors", "pickle", "json"):
        writer.remove(f"{path}.{suffix}")
    batch.lacks = [f"all of it: {why}"]
    return batch
