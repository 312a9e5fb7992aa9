"""Copies a bundle to a folder, and goes on from where a broken copy stopped."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from lastgood.bundle.manifest import MANIFEST, Bundle, file_digest
from lastgood.errors import LastgoodError
from lastgood.system import documents
from lastgood_daemon.readers.lookup import Reader
from lastgood_daemon.terminal import ProgressLine

_BAR = 24


def _fetch(reader: Reader, bundle: Bundle, name: str, path: Path, advance: Callable[[int], None]) -> None:
    """Goes on from what an earlier pull left, and starts the file again if that turns out to be wrong."""
    size, digest = bundle.files[name]["size"], bundle.files[name]["sha256"]
    path.parent.mkdir(parents=True, exist_ok=True)
    for resumes in (path.exists() and path.stat().st_size <= size, False):
        with open(path, "ab" if resumes else "wb") as file:
            for data in reader.read(bundle.id, name, file.tell()) if file.tell() < size else ():
                file.write(data)
                advance(file.tell())
                if file.tell() > size:
                    break
        if file_digest(path) == digest:
            return
    raise LastgoodError(f"incident {bundle.id} is damaged: {name} does not match its checksum")


def _destination(output: Path, incident_id: str) -> Path:
    """A folder that holds other things gets the bundle as a subfolder."""
    for folder in (output, output / incident_id):
        incident = documents.read_if_there(folder / MANIFEST).get("incident")
        holds_it = isinstance(incident, dict) and incident.get("id") == incident_id
        if not folder.exists() or holds_it or not (any(folder.iterdir()) or folder.is_mount() or folder.samefile(".")):
            return folder
    raise LastgoodError(f"{output / incident_id} exists and is not this bundle")


def _download(reader: Reader, bundle: Bundle, partial: Path) -> None:
    total, done = bundle.size or 1, 0
    with ProgressLine() as progress:

        def advance(position: int) -> None:
            share = (done + position) / total
            progress(f"[{'#' * int(_BAR * share):{_BAR}}] {share:4.0%} of {total / 1e6:.1f} MB")

        for name in bundle.files:
            _fetch(reader, bundle, name, partial / name, advance)
            done += (partial / name).stat().st_size


def pull(reader: Reader, incident_id: str, output: Path) -> Bundle:
    bundle = reader.open(incident_id)
    target = _destination(output.resolve(), incident_id)
    partial = target.with_name(f".{target.name}.partial")
    partial.mkdir(parents=True, exist_ok=True, mode=0o700)
    while True:
        try:
            _download(reader, bundle, partial)
            break
        except LastgoodError:
            bundle, before = reader.open(incident_id), bundle
            if bundle.manifest == before.manifest:  # else a replay has finished meanwhile, and replaced the bundle
                raise
    for path in list(partial.rglob("*")):
        if path.is_file() and str(path.relative_to(partial)) not in bundle.files:
            path.unlink()
    documents.write(partial / MANIFEST, bundle.manifest, durable=True, indent=1)
    if (target / MANIFEST).exists():
        # Pulled before. The user's own files there stay; the manifest moves last.
        for name in (*bundle.files, MANIFEST):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(partial / name, target / name)
        shutil.rmtree(partial)
    else:
        os.rename(partial, target)
    return Bundle(target, bundle.manifest)
