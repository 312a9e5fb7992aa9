"""Finds the shards that a replay needs: in its bundle, or in the archive. It needs no torch."""

import os
import shutil
from pathlib import Path

from lastgood.bundle import shards
from lastgood.bundle.manifest import Bundle
from lastgood.records.recording import Recording
from lastgood.settings import Settings

_WAIT_SECONDS = 60.0  # for the other nodes to archive theirs


def locate(bundle: Bundle, folder: Path, rank: int) -> list[Path] | None:
    """A rank's tensors and header. `folder` is the exchange folder."""
    names = shards.files_of(rank)
    if all(name in bundle.files for name in names):
        return [bundle.path(name) for name in names]
    return [folder / name for name in names] if all(os.path.isfile(folder / name) for name in names) else None


def fetch_missing(bundle: Bundle, settings: Settings, folder: Path, wait_seconds: float) -> str | None:
    """Returns a note for the report, if the bundle lacks any."""
    recording = bundle.recording or Recording()
    if (wanted := recording.weights.shards) is None or (own := locate(bundle, folder, recording.rank)) is None:
        return None
    if not (missing := {rank for rank in wanted.missing if not locate(bundle, folder, rank)}):
        return None
    whose = f"the shards of {len(missing)} of {len(wanted.needed)} ranks"
    if not settings.archive:
        return f"{whose} are not in this bundle, and no --archive was given"
    if 2 * len(missing) * own[0].stat().st_size > shutil.disk_usage(folder).free:
        return f"{whose} were not fetched from the archive, since {folder.parent} has no room for them"
    from lastgood.archive.shards import fetch_shards  # only now: it loads the storage's libraries

    place, wait = folder / shards.FOLDER, min(wait_seconds, _WAIT_SECONDS)
    found = fetch_shards(settings.archive, wanted.job, wanted.restart, missing, place, wait, wanted.time)
    if found == missing:
        return f"{whose} came from the archive"
    return (
        f"the shards of {len(missing - found)} of {len(wanted.needed)} ranks are in neither the bundle nor the archive"
    )
