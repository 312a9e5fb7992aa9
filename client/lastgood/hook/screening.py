"""What a rank does about a bad batch: record it, stop before the device sees it, or skip its bad samples."""

import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from lastgood.batches.copying import copy_of
from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Fetch, Pass
from lastgood.batches.structure import take_apart
from lastgood.errors import BadBatchError
from lastgood.guards import limits
from lastgood.guards.learning import FollowedBatch, Learning, LoaderLimits
from lastgood.guards.limits import Breach, Limit
from lastgood.guards.repair import Repair, Repaired, rows_of
from lastgood.hook.gate_status import GateStatus
from lastgood.hook.protection.skips import MAX_NAMED, Skip, Skips
from lastgood.hook.rank.spool_writer import SpoolWriter
from lastgood.hook.state.batch_writer import Stored
from lastgood.records.batches import Indices, as_list
from lastgood.records.kinds import SourceKind
from lastgood.records.limits import PublishedLimits
from lastgood.records.spool import Notice
from lastgood.settings import Settings
from lastgood.spool import layout
from lastgood.steps.tracker import StepTracker
from lastgood.system import documents
from lastgood.system.warnings import warn_once

_RECORDS_PER_SECOND = 20
_PUBLISHED_LOADERS = 8  # the newest; the rank screens the others' batches itself


@dataclass(slots=True)
class Arrival:
    """A batch that is outside a limit, or that limits are learned from."""

    pass_: Pass
    indices: Indices
    step: int
    reported: bool = False
    doubted: Sequence[Limit] = ()  # learned limits that it is outside of
    spare_loader: Callable[[], Loader | None] = lambda: (
        None
    )  # for a batch that outlives its loader, as in `list(loader)`

    @property
    def source(self) -> str:
        return self.pass_.source.key

    @property
    def loader(self) -> Any:
        return self.pass_.loader() or self.spare_loader()


class Screening:
    def __init__(
        self, settings: Settings, spool: SpoolWriter, tracker: StepTracker, skips: Skips, gate: GateStatus
    ) -> None:
        self.learning = Learning(self._screen_late)
        self.has_mended = False  # an operand, in the open step
        self._settings, self._spool, self._tracker, self._skips, self._gate = settings, spool, tracker, skips, gate
        self._declared: list[Limit] | None = None  # None until they are first needed
        self._published = PublishedLimits()
        self._told: dict[str, LoaderLimits] = {}
        self._arrivals: weakref.WeakKeyDictionary[FollowedBatch, Arrival] = weakref.WeakKeyDictionary()
        self._spares: dict[str, Any] = {}
        self._recorded = (0, 0)  # this second, and how many events it has had

    def declare(self) -> list[Limit]:
        """Takes in the limits of the settings and the script, and returns them."""
        self._declared = limits.declared_by_script(self._tracker.limits, limits.declared_in(self._settings.limits))
        self.publish()
        return self._declared

    def publish(self) -> None:
        """Writes the limits if they have changed, for `lastgood status` and the workers that screen large batches."""
        by_loader = self._told = dict([*islice(reversed(self.learning.by_loader.items()), _PUBLISHED_LOADERS)][::-1])
        listed = [limit.published("any") for limit in self._declared or ()]
        listed += [limit.published(source) for source, known in by_loader.items() for limit in known.limits]
        tolerated = {source: sorted(known.tolerated) for source, known in by_loader.items() if known.tolerated}
        before = self._published
        if (listed, tolerated) != (before.limits, before.tolerated) or not before.revision:
            self._published = PublishedLimits(limits=listed, tolerated=tolerated, revision=before.revision + 1)
            self.write_limits()

    def write_limits(self) -> None:
        documents.write(self._spool.folder / layout.LIMITS, self._published)

    def admit(self, fetch: Fetch, leaves: Mapping[str, Any]) -> Repaired | None:
        """Returns the batch and indices to use instead, under `skip`. Raises BadBatchError to stop the run."""
        stored: Stored = fetch.payload
        source, declared = fetch.pass_.source, self.declare() if self._declared is None else self._declared
        known = self.learning.of(source.key, self._tracker.models.generation)
        is_current = stored.screened and stored.screened[0] == self._published.revision
        if stored.screened and is_current and source.key in self._told and not known.is_learning:
            breaches = stored.screened[1]
        else:
            size = limits.size_of(fetch.indices)
            breaches = limits.screen(leaves, declared + known.limits, known.tolerated, size, stored.ranges)
        if not (breaches or known.is_learning or self.learning.is_busy or self._settings.on_fault == "skip"):
            return None
        if odd := [breach.field for breach in breaches if breach.limit is None]:
            stored.odd_fields = known, odd
        arrival = Arrival(fetch.pass_, fetch.indices, self._step_of(fetch.pass_))
        if repaired := self._act(arrival, fetch.batch, known, breaches):
            return repaired
        is_followed = self._settings.learn_limits and source.kind is SourceKind.LOADER and not self._tracker.is_graphed
        if is_followed and (followed := self.learning.follow(known, leaves, arrival.doubted)):
            stored.followed, self._arrivals[followed] = followed, arrival
            if self._settings.on_fault == "skip" and (loader := arrival.loader):
                arrival.spare_loader = loader.while_dataset_lives()
        return None

    def _step_of(self, pass_: Pass) -> int:
        """The step that the batch which is being fetched will be in."""
        if self._settings.on_fault == "stop" or not (pass_.held or pass_.in_order):
            return self._tracker.steps + 1
        return self._tracker.steps + 1 + len(pass_.ahead) + len(self._tracker.binder.of_pass(pass_))

    def conclude(self, followed: FollowedBatch) -> None:
        self.learning.conclude(followed, self._tracker.models.generation)
        self.publish()

    def trained_well(self, batches: list[Stored]) -> None:
        for stored in batches:
            if stored.odd_fields:
                known, fields = stored.odd_fields
                known.tolerated.update(fields)
                self.publish()

    def failed(self, batches: list[Stored]) -> None:
        """Notes batches whose step was dropped. A NaN in the same fields is now worth replacing a sample for."""
        for stored in batches:
            if stored.odd_fields:
                stored.odd_fields[0].proven.update(stored.odd_fields[1])

    def pass_opened(self, source: str) -> None:
        """Doubts the learned limits again, since the loader may now serve another task."""
        if self._declared is None:
            self.declare()
        if known := self.learning.by_loader.get(source):
            known.proven = {proven for proven in known.proven if isinstance(proven, str)}

    def _is_certain(self, arrival: Arrival, known: LoaderLimits, breach: Breach) -> bool:
        """Whether a breach may change the run. A learned limit or a NaN may do so only once it has done harm."""
        if (breach.limit or breach.field) in known.proven or (breach.limit and breach.limit.why == limits.DECLARED):
            return True
        samples = _samples(arrival.indices, breach.rows)
        return bool(samples) and all(self._skips.has(arrival.source, sample) for sample in samples)

    def _act(self, arrival: Arrival, batch: Any, known: LoaderLimits, breaches: list[Breach]) -> Repaired | None:
        if known.steps == 0 and known.followed <= 1 and any(b.limit is None and b.everywhere for b in breaches):
            # In nearly every sample of a first batch, it is a mask or a marker for missing values.
            known.tolerated |= {b.field for b in breaches if b.limit is None and b.everywhere and b.rows != [0]}
            breaches = [breach for breach in breaches if breach.limit or breach.field not in known.tolerated]
        policy = self._settings.on_fault
        if not breaches:
            if policy == "skip" and not isinstance(arrival.indices, list) and arrival.source not in self._spares:
                self._spares[arrival.source] = copy_of(batch)
            return None
        if policy == "record":
            warn_once("limit", self._record(arrival, breaches[0]), about=breaches[0].cause)
            return None
        certain = [breach for breach in breaches if self._is_certain(arrival, known, breach)]
        may_act = policy != "skip" or arrival.loader is None or self._skips.training.is_expected(arrival.pass_)
        if not (certain and may_act):
            arrival.doubted = [breach.limit for breach in breaches if breach.limit]
            return None
        if policy == "skip" and arrival.loader is not None:
            return self._skip(arrival, batch, known, certain)
        message = self._record(arrival, certain[0])
        raise BadBatchError(f"lastgood stopped the run before the device saw this batch: {message}", certain[0].family)

    def _screen_late(self, followed: FollowedBatch, limit: Limit, operand: torch.Tensor) -> torch.Tensor | None:
        """Acts on a breach just before its op runs. The model has seen this batch, so no sample can be replaced."""
        arrival, policy = self._arrivals[followed], self._settings.on_fault
        leaves = dict(followed.leaves)
        breaches = limits.screen(leaves, [limit], leaves, limits.size_of(arrival.indices))
        if not breaches:
            return None
        if policy != "skip":
            message = self._record(arrival, breaches[0])
            if policy == "stop" and not (self._gate.has_guards and self._spool.identity.world_size > 1):
                raise BadBatchError(f"lastgood stopped the run before the op ran: {message}", limit.family)
            return None
        followed.of_loader.proven.add(limit)
        if not arrival.reported:
            arrival.reported = True
            repair, bad_rows = self._repair(arrival, followed.of_loader, breaches), rows_of(breaches)
            self._count_skip(arrival, breaches[0], bad_rows, repair.bad_samples(bad_rows))
        if self._gate.has_guards and (limit.ignore is None or breaches[0].count >= operand.numel()):
            return None  # no value would leave just this sample out, so the gate drops the step
        self.has_mended = True
        harmless = limit.low if limit.ignore is None else limit.ignore
        return operand.masked_fill(limit._replace(subscripts=()).offending(operand), harmless or 0)

    def _record(self, arrival: Arrival, breach: Breach) -> str:
        is_sure = limits.size_of(arrival.indices) == 1 or arrival.loader is None or arrival.loader.keeps_order
        notice = _notice(arrival, breach, breach.rows or [], _samples(arrival.indices, breach.rows), is_sure)
        second = int(time.monotonic())
        self._recorded = second, self._recorded[1] + 1 if self._recorded[0] == second else 1
        if self._recorded[1] <= _RECORDS_PER_SECOND:
            self._spool.add_notice(notice)
        return notice.message

    def _repair(self, arrival: Arrival, known: LoaderLimits, breaches: list[Breach]) -> Repair:
        causes = {breach.cause for breach in breaches}

        def check(batch: Any, size: int) -> list[Breach]:
            leaves, bounds = take_apart(batch).leaves, [breach.limit for breach in breaches if breach.limit]
            return [found for found in limits.screen(leaves, bounds, known.tolerated, size) if found.cause in causes]

        return Repair(arrival.loader, arrival.indices if isinstance(arrival.indices, list) else None, check)

    def _skip(self, arrival: Arrival, batch: Any, known: LoaderLimits, breaches: list[Breach]) -> Repaired:
        repair, bad_rows = self._repair(arrival, known, breaches), rows_of(breaches)
        bad_samples, spare = repair.bad_samples(bad_rows), copy_of(self._spares.get(arrival.source))
        if (repaired := repair.replace(batch, bad_rows, bad_samples, spare)) is None:
            message = self._record(arrival, breaches[0])
            raise BadBatchError(f"lastgood found no good sample to use instead: {message}", breaches[0].family)
        self._skips.training.note_replacement(arrival.pass_, breaches[0].message)
        self._count_skip(arrival, breaches[0], bad_rows, bad_samples)
        return repaired

    def _count_skip(self, arrival: Arrival, breach: Breach, bad_rows: list[int], samples: list[int]) -> None:
        samples = [arrival.indices] if isinstance(arrival.indices, int) else samples
        notice = _notice(arrival, breach, bad_rows, samples)
        notice.skipped = len(samples or bad_rows) or 1
        listed = [] if (loader := arrival.loader) is None else samples
        self._skips.add(Skip(arrival.pass_, loader, listed, breach.cause, breach.family), notice)


def _samples(indices: Indices, rows: list[int] | None) -> list[int]:
    listed = as_list(indices)
    return [listed[row] for row in rows or ()] if listed else []


def _notice(arrival: Arrival, breach: Breach, rows: list[int], samples: list[int], is_sure: bool = True) -> Notice:
    rows, samples = rows[:MAX_NAMED], samples[:MAX_NAMED]
    where = f"samples {samples}" if samples else f"rows {rows}" if rows else "its batch"
    if samples and not is_sure:
        where = f"rows {rows} ({where}, if the loader keeps their order)"
    notice = Notice(kind="limit", step=arrival.step, message=f"step {arrival.step}, {where}: {breach.message}"[:1000])
    notice.field, notice.values, notice.samples = breach.field[:100], breach.values, samples
    return notice
