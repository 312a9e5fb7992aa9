"""Builds a bundle in a hidden folder and renames it into place, so that no reader sees a part of one."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lastgood.bundle.manifest import FORMAT, MANIFEST, Bundle, check_path, checksum
from lastgood.bundle.tensors import CHUNK
from lastgood.records.codec import to_json
from lastgood.system import documents
from lastgood.system.documents import Json

PARTIAL_PREFIX = ".partial-"


class BundleWriter:
    """A context manager: leaving it without `commit` removes what was written."""

    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.folder = Path(tempfile.mkdtemp(prefix=PARTIAL_PREFIX, dir=parent))
        self.files: dict[str, Json] = {}

    def __enter__(self) -> "BundleWriter":
        return self

    def __exit__(self, *_error: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _place(self, name: str) -> Path:
        self.remove(name)  # it may be a link into another bundle
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def remove(self, name: str) -> None:
        (self.folder / check_path(name)).unlink(missing_ok=True)
        self.files.pop(name, None)

    def add(self, name: str, chunks: Iterable[bytes]) -> None:
        path, digest = self._place(name), hashlib.sha256()
        try:
            with open(path, "wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        self.files[name] = {"size": path.stat().st_size, "sha256": digest.hexdigest()}

    def add_file(self, name: str, source: Path) -> None:
        with open(source, "rb") as file:
            self.add(name, iter(lambda: file.read(CHUNK), b""))

    def add_document(self, name: str, value: Any) -> None:
        self.add(name, [documents.encode(value).encode()])

    def take(self, source: Bundle, name: str, new_name: str | None = None) -> None:
        """Shares a file of another bundle. Files never change once written."""
        path = self._place(new_name or name)
        try:
            os.link(source.path(name), path)
        except OSError:
            shutil.copyfile(source.path(name), path)
        self.files[new_name or name] = source.files[name]

    def commit(self, target: Path, incident: object, recording: object) -> Bundle:
        """Writes the manifest and moves the bundle into place. Takes records or their JSON; `recording` may be None."""
        for name in {*self.files, *(os.path.dirname(name) for name in self.files)}:
            documents.sync(self.folder / name)
        manifest = to_json({"format": FORMAT, "incident": incident, "recording": recording or {}, "files": self.files})
        manifest["checksum"] = checksum(manifest)
        documents.write(self.folder / MANIFEST, manifest, durable=True, indent=1)
        os.rename(self.folder, target)
        documents.sync(target.parent)
        return Bundle(target, manifest)
