"""Receives a bundle. Only the files that its manifest lists are written, at their listed sizes."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lastgood.bundle.manifest import Bundle
from lastgood.bundle.writer import BundleWriter
from lastgood.errors import LastgoodError
from lastgood.records.codec import from_json
from lastgood.records.recording import Recording
from lastgood.system.documents import Json


class UnstorableError(LastgoodError):
    """An upload that cannot be stored. Sending it again would not help."""


def receive(manifest: Json, chunks: Iterator[Any], parent: Path, limit: int) -> Bundle:
    """Receives a validated manifest's files. A bundle over `limit` loses its weights, if that is enough."""
    listed, recording = manifest["files"], manifest["recording"]
    try:
        from_json(Recording, recording, "their recording")
    except LastgoodError as error:
        raise UnstorableError(str(error)) from None
    wanted = dict(listed)
    if sum(entry["size"] for entry in listed.values()) > limit:
        wanted = {name: entry for name, entry in listed.items() if not name.startswith(("weights/", "shards/"))}
        recording = {**recording, "weights": {"snapshots": [], "absent": "they are over the store's size limit"}}
        if sum(entry["size"] for entry in wanted.values()) > limit:
            raise UnstorableError("they are over the store's size limit")

    def bounded(name: str, parts: Iterator[Any]) -> Iterator[bytes]:
        left = listed[name]["size"]
        for part in parts:
            left -= len(part.file.data)
            if left < 0:
                raise LastgoodError(f"{name} is longer than the manifest says")
            yield part.file.data

    with BundleWriter(parent) as writer:
        for name, parts in itertools.groupby(chunks, key=lambda chunk: chunk.file.path):
            if name not in listed or name in writer.files:
                raise LastgoodError(f"the manifest does not list {name[:100]!r}, or it was sent twice")
            if name in wanted:
                writer.add(name, bounded(name, parts))
        if writer.files != wanted:
            raise LastgoodError("the upload does not match its manifest")
        return writer.commit(parent / os.urandom(8).hex(), manifest["incident"], recording)
