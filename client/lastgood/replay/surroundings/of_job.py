"""Works out a replay's surroundings from what the bundle says of the job's start."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from lastgood.bundle.manifest import Bundle
from lastgood.errors import LastgoodError
from lastgood.records.start import Start, Surroundings


def _digest(path: str) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest() if Path(path).is_file() else None
    except OSError:
        return None


def edited_sources(start: Start | None, moved: Callable[[str], str] = str) -> dict[str, str]:
    """The job's text of each file that is no longer the same. `moved` says where a file of the job's is now.

    Raises LastgoodError if one of them is not at hand.
    """
    edited = {}
    for path, kept in ((moved(path), kept) for path, kept in (start.sources if start else {}).items()):
        if path.endswith(".py") and _digest(path) != kept.sha256:
            if kept.text is None:
                raise LastgoodError(f"{Path(path).name} has changed, and the job's copy of it is only on its own node")
            edited[path] = kept.text
    return edited


def as_job_started(start: Start | None, job_ended: float, sources: dict[str, str], bundle: Bundle) -> Surroundings:
    if start is None:
        return Surroundings()
    hidden, task = (start.first_step, job_ended), bundle.recording.task if bundle.recording else None
    return Surroundings(
        by_watch=start.by_watch, seeds=start.seeds, sources=sources, cells=start.cells, hidden=hidden, task=task
    )
