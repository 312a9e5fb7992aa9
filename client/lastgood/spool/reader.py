"""Joins a spool's records into whole steps. Works on a live spool, a dead rank's, and a frozen copy."""

import struct
from pathlib import Path

from lastgood.records.faults import StepValues
from lastgood.records.positions import Counts
from lastgood.records.spool import FetchNote, FetchRecord, Notice, StepBegun, StepEnded
from lastgood.records.steps import FieldStatistics, StepStatistics, is_non_finite
from lastgood.spool import layout
from lastgood.spool.ring import RingReader, open_mapped

_ROW = struct.Struct(f"<{layout.ROW_WIDTH}d")
RANGE_PARTS = ("min", "max", "non_finite")


def read_row(values: object, number: int) -> tuple[float, ...] | None:
    """What the device measured in a step, or None until its commit word has landed."""
    start = number % layout.STEP_SLOTS * _ROW.size
    if struct.unpack_from("<d", values, start)[0] != number:  # type: ignore[arg-type]
        return None
    return _ROW.unpack_from(values, start)[1:]  # type: ignore[arg-type]


def step_values(named: dict[str, float], own_shards: int) -> StepValues:
    """A step's values to judge. `own_shards` has a bit for each tap sum of the rank's own, unsharded gradient."""
    norm, scale, first_bad = named.get("gradient_norm"), named.get("scale"), named.get("first_bad", 0)
    is_own = 0 < first_bad < own_shards.bit_length() and bool(own_shards >> int(first_bad) & 1)
    return StepValues(
        loss=named.get("loss"),
        gradient_norm=norm / scale if norm is not None and scale else norm,
        loss_scale=scale,
        guarded=bool(named.get("guard") or named.get("mended")),
        sent_bad_shards=is_own and scale is None,  # under loss scaling that is routine
    )


class SpoolReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.fetches = RingReader(folder, "fetches", FetchRecord)
        self.steps = RingReader(folder, "steps", StepBegun)
        self.ends = RingReader(folder, "ends", StepEnded)
        self.rng = RingReader(folder, "rng", dict[str, bytes])
        self.rates = RingReader(folder, "rates", list[float | None])
        self.events = RingReader(folder, "events", Notice)
        self.fetching = RingReader(folder, "fetching", FetchNote)
        self.counts = RingReader(folder, "counts", Counts)
        self._values = open_mapped(folder / layout.VALUES, layout.STEP_SLOTS * _ROW.size)

    def close(self) -> None:
        """Gives back the descriptors of its mappings. From then on it reads as an empty spool."""
        for ring in (
            self.fetches,
            self.steps,
            self.ends,
            self.rng,
            self.rates,
            self.events,
            self.fetching,
            self.counts,
        ):
            ring.close()
        self._values = bytes(len(self._values))

    def is_confirmed(self, number: int) -> bool:
        return read_row(self._values, number) is not None

    def statistics(self, number: int) -> StepStatistics | None:
        if (begun := self.steps.record(number)) is None:
            return None
        ended, row = self.ends.record(number) or StepEnded(), read_row(self._values, number)
        values = ended.values | dict(zip(ended.on_device, row or (), strict=False))
        fetches = list(filter(None, map(self.fetches.record, begun.fetches)))
        fields = {field.name: field for fetch in fetches for field in fetch.fields}
        for key, value in values.items():
            part, _, name = key.partition(":")
            if part in RANGE_PARTS:
                setattr(fields.setdefault(name, FieldStatistics(name=name)), part, value)
        for field in (field for field in fields.values() if field.non_finite is None and field.max is not None):
            field.non_finite = float(is_non_finite(field.min) or is_non_finite(field.max))
        return StepStatistics(
            step=number,
            time=begun.time,
            epoch=begun.epoch,
            training=begun.training,
            confirmed=row is not None,
            learning_rate=begun.first_rate,
            step_seconds=ended.seconds,
            forward_seconds=ended.forward,
            data_wait_seconds=sum(fetch.wait for fetch in fetches),
            hook_seconds=ended.hook,
            fields=list(fields.values()),
            **vars(step_values(values, ended.own_shards)),
            shared_update=int(values["shared_update"]) if "shared_update" in values else None,
        )

    def recent_statistics(self, count: int) -> list[StepStatistics]:
        newest = self.steps.newest()
        return [step for step in map(self.statistics, range(max(1, newest - count + 1), newest + 1)) if step]
