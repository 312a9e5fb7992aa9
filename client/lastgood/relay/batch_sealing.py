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
from lastgood.records.spool import FetchRecord
from lastgood.redaction.redactor import Redactor
from lastgood.spool import batch_files, layout

# What a file raises that is not as it was written.
DAMAGE = (LastgoodError, ValueError, ArithmeticError, RecursionError, struct.error)


def add_rng(writer: BundleWriter, name: str, states: dict[str, bytes] | None) -> str | None:
    if not states:
        return None
    path = f"rng/{name}.safetensors"
    writer.add(path, tensors.stream(tensors.from_bytes(key, data) for key, data in states.items() if data))
    return path


def _arena_chunks(spool: Path, start: int, size: int) -> Iterator[bytes] | None:
    """None unless the copy from the device has landed, and nothing newer has been given its place."""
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


def _stored(spool: Path, file: BinaryIO, base: int, entries: list[TensorEntry]) -> Iterator[tensors.StoredTensor]:
    """It takes the spool's offsets out of the entries."""
    for entry in entries:
        in_file, in_arena, entry.bytes, entry.arena = entry.bytes, entry.arena, None, None
        described = entry.name, entry.dtype or "", entry.shape or []
        if in_file:
            yield tensors.StoredTensor(*described, in_file[1], tensors.file_range(file, base + in_file[0], in_file[1]))
        elif in_arena and (landed := _arena_chunks(spool, *in_arena)):
            yield tensors.StoredTensor(*described, in_arena[1], landed)
        elif in_arena:
            entry.left_out = "the device failed before it was copied"


def _copy(
    writer: BundleWriter, spool: Path, name: str, path: str, redactor: Redactor
) -> tuple[BatchHeader, str | None]:
    """Returns the header, and the file of the RNG state that built the batch."""
    with open(spool / layout.BATCHES / batch_files.file_of(name), "rb", buffering=0) as file:
        header, base = batch_files.read_header(file, name)

        def section(span: tuple[int, int]) -> bytes:
            return b"".join(tensors.file_range(file, base + span[0], span[1]))

        writer.add(f"{path}.safetensors", tensors.stream(list(_stored(spool, file, base, header.tensors))))
        if header.pickle:
            shown = redactor.data(pickled := section(header.pickle))
            header.masked = shown != pickled
            writer.add(f"{path}.pickle", [shown])
        states = {generator: section(span) for generator, span in (header.rng or {}).items()}
        built_rng = add_rng(writer, path.removeprefix("batches/").replace("/", "-") + "-built", states)
        batch_files.read_header(file, name)  # a live rank may have reused the file meanwhile
    header.pickle = header.rng = header.use = None
    structure = redactor.structure(header.structure)
    header.structure, header.masked = structure, header.masked or structure != header.structure
    writer.add_document(f"{path}.json", header)
    return header, built_rng


def add_batch(writer: BundleWriter, spool: Path, record: FetchRecord, path: str, redactor: Redactor) -> RecordedBatch:
    """A batch that cannot be read whole is left out, and its entry says why."""
    batch = RecordedBatch(**fields_of(record, BatchOrigin), in_order=record.in_order, listing=record.listing)
    batch.unbuilt = record.unbuilt
    why = "the spool could not be written"
    try:
        if record.file:
            header, batch.built_rng = _copy(writer, spool, record.file, path, redactor)
            lacks = [f"{entry.name}: {entry.left_out}" for entry in header.tensors if entry.left_out]
            batch.path, batch.lacks = path, [redactor.text(text) for text in (*lacks[:8], header.lacks) if text]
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
