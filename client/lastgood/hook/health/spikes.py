"""Pins the evidence of an outlier, freezes it if the loss stays up, and follows the loss until it comes back."""

import time
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

from lastgood.faults.spikes import Rise
from lastgood.hook.rank.spool_writer import SpoolWriter
from lastgood.hook.state.measures import Measures
from lastgood.hook.state.tasks import Task
from lastgood.hook.state.weights import WeightCopier
from lastgood.hook.state.window import MIN_STEPS, Window
from lastgood.records.spikes import Spike, Spikes
from lastgood.records.spool import FrozenSpike, PinnedStep
from lastgood.spool import layout
from lastgood.system import documents
from lastgood.system.warnings import warn_once

_LEAST_UPDATES = 4  # the micro-batches of one update show nothing of the next
_MAX_SPIKES = 8
_FIRST_PAUSE_SECONDS = 600.0  # between reports. It doubles with each, unless a spike is twice as high as all before
_HURRY_PAUSE_SECONDS = 60.0
_PAGE_STEPS, _PAGE_SECONDS = 200, 600.0
_RATE_STEPS = 1000  # before the onset, in which a change of the learning rate is worth telling


@dataclass(eq=False)
class _Pin:
    task: Task
    rise: Rise
    steps: list[Measures]  # the last is the onset
    weights: list[int]  # the steps of the copies: from before those, and of the onset

    def is_wanted(self, current: Task) -> bool:
        return self.rise in (self.task.curve.rise, self.task.curve.creep) and self.task.runs_beside(current)


@dataclass(eq=False)
class _Open:
    spike: Spike
    task: Task
    rise: Rise
    since: float
    steps: int = 0


class SpikeWatch:
    def __init__(self, spool: SpoolWriter, window: Window, weights: WeightCopier) -> None:
        self.spikes: list[Spike] = []
        self._spool, self._window, self._weights = spool, window, weights
        self._pins: dict[bool, _Pin] = {}  # a slow rise's, and a sudden one's
        self._open: _Open | None = None
        self._frozen: tuple[Path, list[int]] | None = None  # with the copies that the relay has yet to read
        self._next_report = self._next_hurry = -inf

    def note(self, step: Measures, task: Task, norm: float) -> None:
        """Takes a training step whose loss and gradient are finite."""
        task.curve.add(step.number, step.loss, norm)
        if self._open:
            self._follow(self._open, step, task)
        if self._frozen and not self._frozen[0].exists():
            self._frozen = None
            self._hold()
        if task.curve.rise or self._pins:
            self._weigh(step, task, task.curve.rise)

    def _weigh(self, step: Measures, task: Task, rise: Rise | None) -> None:
        pins = {slow: pin for slow, pin in self._pins.items() if pin.is_wanted(task)}
        if rise and rise.onset == step.number and not (rise.is_slow in pins and pins[rise.is_slow].rise.may_last):
            pins[rise.is_slow] = self._pin(step, task, rise)
        if pins != self._pins:
            self._pins = pins
            self._hold()
        pin, now = self._pins.get(rise.is_slow) if rise else None, time.monotonic()
        if not (pin and pin.rise is rise and rise.may_last):
            return
        if self._open and self._open.spike.outcome == "open":  # it is a part of that one
            return task.curve.start_over() if task is self._open.task else None
        is_graver = rise.level > 2 * max((spike.peak for spike in self.spikes), default=0)
        if len(self.spikes) >= _MAX_SPIKES or not (is_graver or now >= self._next_report):
            return
        if now >= self._next_hurry:
            self._next_hurry = now + _HURRY_PAUSE_SECONDS
            self._weights.hurry()
        first, newest = (each.begun and each.begun.optimizer_step for each in (pin.steps[-1], step))
        if rise.lasts and not (first and newest and newest - first < _LEAST_UPDATES):
            self._report(pin, step.number, now)

    def _pin(self, onset: Measures, task: Task, rise: Rise) -> _Pin:
        before = [each for each in self._window.steps if each.task is task and each.number < onset.number]
        steps, copies = [*before[1 - MIN_STEPS :], onset], self._weights.copies
        earlier = [copy for copy in copies if copy <= steps[0].number][-1:]
        earlier = earlier or [copy for copy in copies if copy <= onset.number][:1]
        return _Pin(task, rise, steps, earlier + [onset.number] * (onset.number in copies))

    def _hold(self) -> None:
        pins = [pin for _, pin in sorted(self._pins.items())]
        batches = {stored for pin in pins for step in pin.steps for stored in step.batches}
        fits = 2 * sum(stored.size for stored in batches) <= self._spool.budget - self._weights.bytes_held
        self._window.hold(batches if fits else set())
        copies = [copy for part in (slice(1), slice(1, 2)) for pin in pins for copy in pin.weights[part]]
        self._weights.hold(self._frozen[1] if self._frozen else copies, all_slots=self._frozen is not None)

    def _report(self, pin: _Pin, step: int, now: float) -> None:
        rise, change = pin.rise, pin.task.rate_change
        spike = Spike(
            onset=rise.onset,
            usual=rise.usual,
            limit=rise.limit,
            first=pin.steps[-1].loss,
            level=rise.level,
            peak=rise.peak,
            until=step,
            is_slow=rise.is_slow,
            is_sudden=rise.is_extreme,
            rate=change if change and (change.after < 0 or change.step > rise.onset - _RATE_STEPS) else None,
        )
        copies = [copy for copy in self._weights.copies if copy > rise.onset]
        later = [copy for copy in copies if copy <= step][-1:] or copies[:1]
        frozen = FrozenSpike(spike=spike, steps=list(map(_as_pinned, pin.steps)), weights=pin.weights + later)
        self._frozen = self._spool.freeze(frozen, self._window.freeze()), frozen.weights
        self._next_report = now + _FIRST_PAUSE_SECONDS * 2 ** len(self.spikes)
        self.spikes.append(spike)
        self._open = _Open(spike, pin.task, replace(rise), now)
        pin.task.curve.start_over()
        self._hold()
        risen = f"the loss has risen from {rise.usual:.3g} to {rise.level:.3g} since step {rise.onset}"
        warn_once("spike", f"{risen}; keeping the evidence", about=rise.onset)

    def _follow(self, known: _Open, step: Measures, task: Task) -> None:
        spike, before = known.spike, known.spike.outcome
        if task is known.task:
            known.rise.add(step.loss)
            known.steps, spike.peak, spike.until = known.steps + 1, known.rise.peak, step.number
        if known.rise.is_over or not known.task.runs_beside(task):
            spike.outcome, self._open = "left" if known.rise.is_high else "recovered", None
        elif known.steps >= _PAGE_STEPS and known.rise.is_high and time.monotonic() - known.since >= _PAGE_SECONDS:
            spike.outcome = "lasting"
        if spike.outcome != before:
            self._publish()

    def close(self) -> None:
        if self._open and not self._open.rise.is_high:
            self._open.spike.outcome = "recovered"
        self._publish()

    def _publish(self) -> None:
        if self.spikes:
            documents.write(self._spool.folder / layout.SPIKES, Spikes(spikes=self.spikes))


def _as_pinned(step: Measures) -> PinnedStep:
    assert step.begun
    return PinnedStep(
        step=step.number,
        epoch=step.begun.epoch,
        optimizer_step=step.begun.optimizer_step,
        loss=step.loss,
        fetches=[stored.record for stored in step.batches],
    )
