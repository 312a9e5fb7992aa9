"""Writes one batch to the spool with its statistics, in the rank or in a loader worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lastgood.batches.structure import Parts, pickle_structure
from lastgood.guards.learning import FollowedBatch, LoaderLimits
from lastgood.guards.limits import Breach
from lastgood.hook.device.arena import Arena
from lastgood.hook.state.batch_plan import BatchPlan, Destination, form_of
from lastgood.records.batches import Indices
from lastgood.records.spool import SpooledBatch
from lastgood.tensors import statistics
from lastgood.tensors.contents import as_tensors
from lastgood.tensors.rng import States

# Writes a file of a plan's copied tensors and a header, and returns its name and size. It may raise OSError.
WriteFile = Callable[[BatchPlan, list[torch.Tensor], SpooledBatch], tuple[str, int]]


@dataclass(eq=False, slots=True)
class Stored:
    """A batch in the spool."""

    source: str
    fields: list[dict[str, Any]]  # the JSON of its first FieldStatistics
    ranges: dict[str, statistics.Range]  # of fields on the host; among them, each that is not finite
    on_device: dict[str, Sequence[torch.Tensor]]  # ranges to note once its step begins
    problem: str | None
    file: str | None = None
    size: int = 0
    screened: tuple[int, list[Breach]] | None = None  # by a worker, with the revision of the limits
    record: Any = None  # the JSON of its FetchRecord
    number: int = 0  # of that, in the ring of fetches
    followed: FollowedBatch | None = None  # while limits are learned from it
    odd_fields: tuple[LoaderLimits, list[str]] | None = None  # with NaN or inf, and where to note that this did no harm
    frozen: bool = False  # linked from frozen evidence, so its file must not be written again


def _add_structure(batch: Any, parts: Parts, header: SpooledBatch) -> None:
    """Adds a pickle to the header of a batch that its tree alone cannot rebuild."""
    if not parts.complete:
        header.lacks = "the Python objects around the batch's tensors, which are too many or too deeply nested"
        return
    try:
        header.pickle = pickle_structure(batch, parts)
    except Exception as error:  # the batch's own classes decide what is raised
        header.lacks = f"the Python objects around the batch's tensors, which could not be saved ({str(error)[:200]})"


class BatchWriter:
    """Writes the batches of one pass, or of several passes over one loader."""

    def __init__(self, where: Destination, write_file: WriteFile) -> None:
        self.where, self._write_file = where, write_file
        self._plan: BatchPlan | None = None
        self._arena: Arena | None = None

    def write(self, batch: Any, parts: Parts, indices: Indices, rng: States | None, arena: Arena | None) -> Stored:
        """Writes a batch. `rng` is the state that built it, and `arena` takes the tensors on the rank's device."""
        tensors, plan = as_tensors(parts.leaves.values()), self._plan
        if plan is None or arena is not self._arena or form_of(parts.leaves, tensors) != plan.form:
            plan = self._plan = BatchPlan(parts.leaves, tensors, self.where, arena.holds if arena else lambda _: False)
            self._arena = arena
        at, measured = tensors.__getitem__, plan.measured
        for group in plan.joined.values():
            measured = measured if statistics.are_finite(list(map(at, group.values()))) else measured | group
        ranges = dict(zip(measured, statistics.host_ranges(map(at, measured.values())), strict=True))
        stored = Stored(self.where.source, [], ranges, {}, plan.problem)
        for path, field in plan.fields.items():
            low, high, non_finite = ranges.get(path) or (None, None, None)
            stored.fields.append({**field, "min": low, "max": high, "non_finite": non_finite})
        for path, position in plan.measured_on_device.items():
            stored.on_device[path] = torch.aminmax(tensors[position])
        header = SpooledBatch(tensors=plan.entries, indices=indices, rng=rng)
        if not self.where.contents:
            header.lacks = "its contents, by request"
        else:
            header.structure, header.plain = parts.tree, parts.plain
            if not parts.plain:
                _add_structure(batch, parts, header)
        if arena and plan.queued:
            header.in_arena = arena.copy({path: tensors[position] for path, position in plan.queued.items()})
        try:
            stored.file, stored.size = self._write_file(plan, list(map(at, plan.copied)), header)
        except OSError as error:
            stored.problem = f"the spool cannot be written: {error.strerror}"
        return stored
