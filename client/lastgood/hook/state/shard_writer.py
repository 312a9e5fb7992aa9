"""Writes this rank's FSDP shards to the state folder. It talks to no other rank, so it cannot hang the job."""

import os
import shutil
import time
from pathlib import Path

import torch

from lastgood.bundle import shards as shard_files
from lastgood.bundle.manifest import new_id
from lastgood.bundle.writer import BundleWriter
from lastgood.errors import LastgoodError
from lastgood.hook.state import streaming
from lastgood.records.batches import ShardsHeader
from lastgood.system import locks
from lastgood.tensors.sharding import Shard


def write_shards(
    node: Path, header: ShardsHeader, shards: list[Shard], whole: dict[str, torch.Tensor], room: int, deadline: float
) -> None:
    """Writes a rank's shards. `header` lists the unsharded tensors in `whole`. Raises OSError or LastgoodError."""
    values = {shard.name: held for shard in shards if (held := shard.values) is not None}
    if len(values) < len(shards):
        raise LastgoodError("they are of a type that gathers itself")
    header.shards = [streaming.entry_of(name, tensor) for name, tensor in values.items()]
    if sum(entry.size for entry in (*header.shards, *header.tensors)) > room:
        raise LastgoodError("the store's limit or the free disk leaves no room for them")
    if (lock := locks.acquire(shard_files.lock_of(node, header.rank))) is None:
        raise LastgoodError("another process is writing this rank's")
    try:
        target, path = shard_files.rank_folder(node, header.rank), shard_files.path_of(header.rank)
        shutil.rmtree(target, ignore_errors=True)
        with BundleWriter(node) as writer:
            streaming.add_tensors(writer, path, [*header.shards, *header.tensors], values | whole, deadline)
            writer.add_document(f"{path}.json", header)
            writer.commit(target, {"id": new_id(time.time())}, None)
    finally:
        os.close(lock)
