"""Links the shards of all the node's ranks into one rank's capture, so that whichever is sent holds them all."""

import contextlib
import time
from pathlib import Path

from lastgood.bundle import shards
from lastgood.bundle.manifest import Bundle
from lastgood.bundle.writer import BundleWriter
from lastgood.errors import LastgoodError
from lastgood.records.batches import ShardsHeader
from lastgood.records.recording import RecordedShards
from lastgood.records.spool import Identity, SavedShards
from lastgood.system import locks

_SKEW_SECONDS = 3.0  # between the ranks' arrivals at the gate
_MAX_UPDATE_SECONDS = 60.0
_MAX_WRITING_SECONDS = 250.0


def _written(saved: SavedShards, rank: int) -> tuple[Bundle, ShardsHeader] | None:
    """A rank's shards, if they are this job's. An earlier one may have had the same port, and so the same folder."""
    with contextlib.suppress(OSError, LastgoodError):
        bundle = Bundle.open(shards.rank_folder(Path(saved.folder), rank))
        if (header := bundle.load(ShardsHeader, f"{shards.path_of(rank)}.json")).time >= saved.since:
            return bundle, header
    return None


def _wait_for_siblings(saved: SavedShards, needed: list[int], local_ranks: int) -> None:
    """Waits for the other ranks' shards.

    While gradients accumulate, they learn of a NaN only at the update. One whose shard is finite never does.
    """
    arrived = saved.time + _SKEW_SECONDS + min(1.5 * saved.update_seconds, _MAX_UPDATE_SECONDS)
    node, deadline = Path(saved.folder), time.monotonic() + _MAX_WRITING_SECONDS
    while time.monotonic() < deadline:
        begun = [int(lock.stem.removeprefix("rank-")) for lock in node.glob("rank-*.lock")]
        writing = [rank for rank in begun if locks.is_held(shards.lock_of(node, rank))]
        done = {rank for rank in begun if _written(saved, rank)}
        if done >= set(needed) or (not writing and (len(done) >= local_ranks or time.time() > arrived)):
            return
        time.sleep(0.05)


def add_shards(writer: BundleWriter, saved: SavedShards, identity: Identity) -> RecordedShards | None:
    if (own := _written(saved, identity.rank)) is None:
        return None
    header = own[1]
    _wait_for_siblings(saved, header.ranks, saved.local_ranks)
    held = []
    for folder in Path(saved.folder).glob("rank-*[0-9]"):
        if written := _written(saved, rank := int(folder.name.removeprefix("rank-"))):
            for name in shards.files_of(rank):
                writer.take(written[0], name)
            held.append(rank)
    return RecordedShards(
        first_step=header.first_step,
        step=saved.step,
        needed=header.ranks,
        held=sorted(held),
        job=identity.job,
        restart=identity.restart,
        time=saved.time,
    )
