"""What a rank does about a bad batch: record it, stop before the device sees it, or skip its bad samples."""

import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch

from lastgood.batches.copying import copy_of
from lastgood.batches.sources import Pass, keeps_order, while_dataset_lives
from lastgood.batches.structure import take_apart
from lastgood.errors import BadBatchError
from lastgood.guards import limits
from lastgood.guards.learning import FollowedBatch, Learning, LoaderLimits
from lastgood.guards.limits import Breach, Limit
from lastgood.guards.repair import Repair, Repaired, rows_of
from lastgood.hook.protection.skips import MAX_NAMED, Skip, Skips
from lastgood.hook.rank.spool_writer import SpoolWriter
from lastgood.hook.state.batch_writer import Written
from lastgood.hook.state.window import Entry, Stored
from lastgood.records.batches import Indices
from lastgood.records.limits import PublishedLimits
from lastgood.records.spool import Notice
from lastgood.records.steps import MAX_NAME
from lastgood.settings import Settings
from lastgood.spool import layout
from lastgood.system import documents
from lastgood.system.warnings import warn_once

_RECORDS_PER_SECOND = 20
_PUBLISHED_LOADERS = 8  # the newest; the rank screens the others' batches itself


@dataclass(slots=True)
class Arrival:
    """A batch as it leaves its loader."""

    pass_: Pass
    batch: Any
    leaves: Mapping[str, Any]
    indices: Indices
    step: int
    reported: bool = False
    doubted: Sequence[Limit] = ()  # learned limits that it is outside of
    spare_loader: Callable[[], Any] = lambda: None  # for a batch that outlives its loader, as in `list(loader)`

    @property
    def source(self) -> str:
        return self.pass_.source.key

    @property
    def loader(self) -> Any:
        return self.spare_loader() if (loader := self.pass_.loader()) is None else loader


class Screening:
    def __init__(self, settings: Settings, spool: SpoolWriter, declared: list[Limit], skips: Skips) -> None:
        self.learning = Learning(self._screen_late)
        self.declared = declared
        self.has_guards = False
        self.has_mended = False  # an operand, in the open step
        self._settings, self._spool, self._skips = settings, spool, skips
        self._published = PublishedLimits()
        self._told: dict[str, LoaderLimits] = {}
        self._arrivals: weakref.WeakKeyDictionary[FollowedBatch, Arrival] = weakref.WeakKeyDictionary()
        self._spares: dict[str, Any] = {}
        self._recorded = (0, 0)  # this second, and how many events it has had
        self.publish()

    def limits_of(self, known: LoaderLimits) -> list[Limit]:
        return [*self.declared, *known.limits] if self.declared else known.limits

    def publish(self) -> None:
        """For `lastgood status`, and for the workers that screen large batches."""
        by_loader = self._told = dict([*islice(reversed(self.learning.by_loader.items()), _PUBLISHED_LOADERS)][::-1])
        listed = [limit.published("any") for limit in self.declared]
        listed += [limit.published(source) for source, known in by_loader.items() for limit in known.limits]
        tolerated = {source: sorted(known.tolerated) for source, known in by_loader.items() if known.tolerated}
        before = self._published
        if (listed, tolerated) != (before.limits, before.tolerated) or not before.revision:
            self._published = PublishedLimits(limits=listed, tolerated=tolerated, revision=before.revision + 1)
            documents.write(self._spool.folder / layout.LIMITS, self._published)

    def admit(self, arrival: Arrival, written: Written, stored: Stored, generation: int) -> Repaired | None:
        """Returns the batch and indices to use instead, under `skip`. Raises BadBatchError to stop the run."""
        known = self.learning.of(arrival.source, generation)
        is_told = arrival.source in self._told and not known.is_learning
        if written.screened and written.screened[0] == self._published.revision and is_told:
            breaches = written.screened[1]
        else:
            on_host = {path: leaf for path, leaf in arrival.leaves.items() if path[:MAX_NAME] not in written.on_device}
            breaches = limits.screen(
                on_host, self.limits_of(known), known.tolerated, limits.size_of(arrival.indices), written.fields
            )
        if not breaches and self._settings.on_fault != "skip":
            return None
        if odd := [breach.field for breach in breaches if breach.limit is None]:
            stored.odd_fields = known, odd
        return self._act(arrival, known, breaches)

    def follow(self, arrival: Arrival) -> FollowedBatch | None:
        if followed := self.learning.follow(self.learning.by_loader[arrival.source], arrival.leaves, arrival.doubted):
            kept = self._arrivals[followed] = replace(arrival, batch=None, leaves={})  # the script may let go of them
            if self._settings.on_fault == "skip" and arrival.loader is not None:
                kept.spare_loader = while_dataset_lives(arrival.loader)
        return followed

    def conclude(self, followed: FollowedBatch, generation: int) -> None:
        self.learning.conclude(followed, generation)
        self.publish()

    def trained_well(self, entry: Entry) -> None:
        for stored in entry.batches:
            if stored.odd_fields:
                known, fields = stored.odd_fields
                known.tolerated.update(fields)
                self.publish()

    def failed(self, entry: Entry) -> None:
        """The step was dropped, so from now on a NaN in the same fields is worth replacing a sample for."""
        for stored in entry.batches:
            if stored.odd_fields:
                stored.odd_fields[0].proven.update(stored.odd_fields[1])

    def pass_opened(self, source: str) -> None:
        """It may serve another task."""
        if known := self.learning.by_loader.get(source):
            known.proven = {proven for proven in known.proven if isinstance(proven, str)}

    def _is_certain(self, arrival: Arrival, known: LoaderLimits, breach: Breach) -> bool:
        """A learned limit is a guess, and a NaN may be a marker. Neither changes a run until it has done harm."""
        if (breach.limit or breach.field) in known.proven or (breach.limit and breach.limit.why == limits.DECLARED):
            return True
        samples = _samples(arrival.indices, breach.rows)
        return bool(samples) and all(self._skips.has(arrival.source, sample) for sample in samples)

    def _act(self, arrival: Arrival, known: LoaderLimits, breaches: list[Breach]) -> Repaired | None:
        if known.steps == 0 and known.followed <= 1 and any(b.limit is None and b.everywhere for b in breaches):
            # In nearly every sample of a first batch, it is a mask or a marker for missing values.
            known.tolerated |= {b.field for b in breaches if b.limit is None and b.everywhere and b.rows != [0]}
            breaches = [breach for breach in breaches if breach.limit or breach.field not in known.tolerated]
        policy = self._settings.on_fault
        if not breaches:
            if policy == "skip" and arrival.indices is None and arrival.source not in self._spares:
                self._spares[arrival.source] = copy_of(arrival.batch)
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
            return self._skip(arrival, known, certain)
        message = self._record(arrival, certain[0])
        raise BadBatchError(f"lastgood stopped the run before the device saw this batch: {message}", certain[0].family)

    def _screen_late(self, followed: FollowedBatch, limit: Limit, operand: torch.Tensor) -> torch.Tensor | None:
        """The op is about to object. The model has already seen this batch, so no sample can be replaced."""
        arrival, policy = self._arrivals[followed], self._settings.on_fault
        leaves = dict(followed.leaves)
        breaches = limits.screen(leaves, [limit], leaves, limits.size_of(arrival.indices))
        if not breaches:
            return None
        if policy != "skip":
            message = self._record(arrival, breaches[0])
            if policy == "stop" and not (self.has_guards and self._spool.identity.world_size > 1):
                raise BadBatchError(f"lastgood stopped the run before the op ran: {message}", limit.family)
            return None
        followed.of_loader.proven.add(limit)
        if not arrival.reported:
            arrival.reported = True
            repair, bad_rows = self._repair(arrival, followed.of_loader, breaches), rows_of(breaches)
            self._count_skip(arrival, breaches[0], bad_rows, repair.bad_samples(bad_rows))
        if self.has_guards and (limit.ignore is None or breaches[0].count >= operand.numel()):
            return None  # no value would leave just this sample out, so the gate drops the step
        self.has_mended = True
        harmless = limit.low if limit.ignore is None else limit.ignore
        return operand.masked_fill(limit._replace(subscripts=()).offending(operand), harmless or 0)

    def _record(self, arrival: Arrival, breach: Breach) -> str:
        is_sure = limits.size_of(arrival.indices) == 1 or keeps_order(arrival.loader)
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

    def _skip(self, arrival: Arrival, known: LoaderLimits, breaches: list[Breach]) -> Repaired:
        repair, bad_rows = self._repair(arrival, known, breaches), rows_of(breaches)
        bad_samples, spare = repair.bad_samples(bad_rows), copy_of(self._spares.get(arrival.source))
        if (repaired := repair.replace(arrival.batch, bad_rows, bad_samples, spare)) is None:
            message = self._record(arrival, breaches[0])
            raise BadBatchError(f"lastgood found no good sample to use instead: {message}", breaches[0].family)
        self._skips.training.note_replacement(arrival.pass_, breaches[0].message)
        self._count_skip(arrival, breaches[0], bad_rows, bad_samples)
        return repaired

    def _count_skip(self, arrival: Arrival, breach: Breach, bad_rows: list[int], samples: list[int]) -> None:
        notice = _notice(arrival, breach, bad_rows, [arrival.indices] if isinstance(arrival.indices, int) else samples)
        notice.skipped = len(samples or bad_rows) or 1
        listed = [] if (loader := arrival.loader) is None else samples
        self._skips.add(Skip(arrival.pass_, loader, listed, breach.cause, breach.family), notice)


def _samples(indices: Indices, rows: list[int] | None) -> list[int]:
    listed = [indices] if isinstance(indices, int) else indices
    return [listed[row] for row in rows or ()] if listed else []


def _notice(arrival: Arrival, breach: Breach, rows: list[int], samples: list[int], is_sure: bool = True) -> Notice:
    rows, samples = rows[:MAX_NAMED], samples[:MAX_NAMED]
    where = f"samples {samples}" if samples else f"rows {rows}" if rows else "its batch"
    if samples and not is_sure:
        where = f"rows {rows} ({where}, if the loader keeps their order)"
    notice = Notice(kind="limit", step=arrival.step, message=f"step {arrival.step}, {where}: {breach.message}"[:1000])
    notice.field, notice.values, notice.samples = breach.field[:100], breach.values, samples
    return notice
