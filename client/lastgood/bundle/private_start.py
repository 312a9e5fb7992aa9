"""The whole record of a rank's start, with its source files. It stays in the state folder, and is in no bundle.

No pattern finds every key in a source file. So a bundle's start.json has the files' hashes, and its own hash names
the whole record.
"""

import contextlib
import re
import time
from dataclasses import replace
from pathlib import Path

from lastgood import state
from lastgood.bundle.manifest import START, Bundle
from lastgood.bundle.writer import BundleWriter
from lastgood.records.start import SourceFile, Start
from lastgood.system import documents

_MAX_BYTES = 256 << 20


def add(writer: BundleWriter, start: Start, state_dir: Path) -> None:
    hashes = {path: SourceFile(sha256=source.sha256) for path, source in start.sources.items()}
    writer.add_document(START, replace(start, sources=hashes, cells=None, command=None))
    with contextlib.suppress(OSError):  # the batches matter more, and a replay says what it lacks
        state.sources(state_dir).mkdir(mode=0o700, exist_ok=True)
        documents.write(state.sources(state_dir) / f"{writer.files[START]['sha256']}.json", start)


def load(bundle: Bundle, state_dir: Path) -> Start | None:
    """The job's seeds and sources. On another machine, only what the bundle holds; an earlier release's has texts."""
    digest = bundle.files.get(START, {}).get("sha256", "")
    path = state.sources(state_dir) / f"{digest}.json"
    return (documents.load(Start, path) if re.fullmatch("[0-9a-f]{64}", digest) else None) or bundle.start


def prune(state_dir: Path, days: float) -> None:
    """Removes those that are older than their incidents may be, and the oldest beyond a fixed size."""
    total = 0
    with contextlib.suppress(OSError):  # another relay is at it too
        found = ((path.stat(), path) for path in state.sources(state_dir).iterdir())
        for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime):
            total += status.st_size
            if total > _MAX_BYTES or 0 < days * 86400 < time.time() - status.st_mtime:
                path.unlink()
