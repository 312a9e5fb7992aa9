"""Puts the seeds and source files that the process has met so far in the spool."""

import contextlib
import hashlib
import time
from pathlib import Path
from typing import NamedTuple

from lastgood.intercept import cells, seeds, sources
from lastgood.records.start import SourceFile, Start
from lastgood.spool import layout
from lastgood.system import documents


class ProcessStart(NamedTuple):
    """A process's folder and environment, as they were before the script could change them."""

    cwd: str
    variables: dict[str, str]
    by_watch: bool  # the script has attached lastgood itself


class StartWriter:
    def __init__(self, spool: Path, by_watch: bool, keeps_sources: bool) -> None:
        self._path, self._keeps_sources = spool / layout.START, keeps_sources
        self._start = Start(first_step=time.time(), by_watch=by_watch)
        self._start.cells = list(cells.ran.sources) if keeps_sources and cells.ran.are_the_program else None
        self._written: tuple[int, int] | None = None

    def restore(self) -> None:
        self._written = None
        self.update()

    def update(self) -> None:
        """Writes the seeds and sources, if there are new ones."""
        drawn, kept = dict(seeds.drawn), dict(sources.kept) if self._keeps_sources else {}
        if self._written == (counts := (sum(map(len, drawn.values())), len(kept))):
            return
        self._written, self._start.seeds = counts, drawn
        self._start.sources = {
            path: SourceFile(sha256=hashlib.sha256(data).hexdigest(), text=data.decode(errors="surrogateescape"))
            for path, data in kept.items()
        }
        with contextlib.suppress(OSError):  # the steps matter more, and a replay's controls notice what it lacks
            documents.write(self._path, self._start)
