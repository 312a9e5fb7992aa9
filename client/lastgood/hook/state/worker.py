"""What the hook does in a loader worker: it notes each batch's RNG state, and writes large batches itself.

Writing there keeps a large copy off the training thread, and still puts the batch outside the rank first.
"""

from pathlib import Path
from typing import Any

import torch

from lastgood.batches.sources import Envelope, plain_indices
from lastgood.batches.structure import take_apart
from lastgood.guards import limits
from lastgood.hook.state import fetch_notes
from lastgood.hook.state.batch_plan import BatchPlan, Destination
from lastgood.hook.state.batch_writer import BatchWriter
from lastgood.records.limits import PublishedLimits
from lastgood.records.spool import SpooledBatch
from lastgood.spool import batch_files
from lastgood.spool.layout import LIMITS
from lastgood.spool.packing import pack
from lastgood.spool.ring import RingWriter
from lastgood.steps.observer import Observer
from lastgood.system import documents
from lastgood.tensors import rng
from lastgood.tensors.contents import as_bytes


class WorkerRecorder(Observer):
    """The observer in a loader worker. If it breaks, the rank records the batches instead."""

    def __init__(self, where: Destination, record: dict[str, Any]) -> None:
        self._where, self._writer, self._record = where, BatchWriter(where, self._write_file), record
        self._notes: RingWriter | None = None

    def first_call(self) -> None:
        self._notes = fetch_notes.open_for_worker(self._where.spool)

    def worker_fetching(self, envelope: Envelope) -> None:
        envelope.rng = rng.read()
        if self._notes and (worker := torch.utils.data.get_worker_info()):
            fetch_notes.write(self._notes, {"record": self._record, "worker": worker.id}, envelope.indices)

    def worker_fetched(self, envelope: Envelope) -> None:
        parts, where = take_apart(envelope.batch), self._where
        host = [leaf for leaf in parts.leaves.values() if not isinstance(leaf, torch.Tensor) or leaf.is_cpu]
        dense = [leaf for leaf in host if getattr(leaf, "layout", torch.strided) is torch.strided]
        if len(host) < len(parts.leaves) or sum(leaf.nbytes for leaf in dense) < batch_files.LARGE:
            return
        indices = plain_indices(envelope.indices)
        stored = envelope.payload = self._writer.write(envelope.batch, parts, indices, envelope.rng, None)
        if known := documents.load(PublishedLimits, Path(where.spool) / LIMITS):
            ours = [limits.Limit.of(entry) for entry in known.limits if entry.source in ("any", where.source)]
            tolerated, size = known.tolerated.get(where.source, ()), limits.size_of(indices)
            stored.screened = known.revision, limits.screen(parts.leaves, ours, tolerated, size, stored.ranges)

    def _write_file(self, plan: BatchPlan, tensors: list[torch.Tensor], header: SpooledBatch) -> tuple[str, int]:
        placed, packed = zip(plan.copied.values(), map(as_bytes, tensors), strict=True), pack(vars(header))
        name = batch_files.write(self._where.spool, self._where.prefix, placed, plan.size, packed)
        return name, plan.size + len(packed)
