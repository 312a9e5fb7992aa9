"""Follows the device from behind: judges each step once its values have landed, and freezes the evidence of a fault."""

import math
import time
from collections import deque
from typing import Any, Protocol

from lastgood.guards import causes
from lastgood.guards.gate import Verdict
from lastgood.hook.health.drops import BadStep, Drops
from lastgood.hook.health.episodes import Health
from lastgood.hook.health.exchanges import Exchanged
from lastgood.hook.health.measures import Measures
from lastgood.hook.health.provenance import Provenance
from lastgood.hook.rank.spool_writer import SpoolWriter
from lastgood.hook.state.exact_state import ExactState
from lastgood.hook.state.weights import WeightCopier
from lastgood.hook.state.window import MAX_STEPS, Entry, Window
from lastgood.records.kinds import NonFinite
from lastgood.records.spool import FrozenReason, Notice, SavedState
from lastgood.spool.layout import STEP_SLOTS
from lastgood.spool.reader import sent_bad_shards
from lastgood.system.warnings import warn_once

_EXIT_WAIT_SECONDS = 2.0


class Learns(Protocol):
    def trained_well(self, entry: Entry) -> None: ...

    def failed(self, entry: Entry) -> None: ...


def _sent_bad_shards(measures: Measures, values: dict[str, float]) -> bool:
    exchanged = measures.exchanged if values.get("first_bad") else None
    return exchanged is not None and sent_bad_shards(values, exchanged.own_shards)


class Confirmer:
    def __init__(
        self,
        spool: SpoolWriter,
        window: Window,
        weights: WeightCopier,
        screening: Learns,
        state: ExactState,
        policy: str,
    ) -> None:
        self.health, self._drops = Health(), Drops()
        self._provenance, self._updates_before_fault = Provenance(), 0
        self.last_good = 0
        self._fault = 0  # the newest one's cause, until somebody acts on it
        self._spool, self._window, self._weights, self._screening = spool, window, weights, screening
        self.state, self.policy = state, policy
        self._is_dropped = False  # the open step's update
        self._waiting: deque[Measures] = deque()
        self._dropped_update = -1  # the newest
        self._undecided: Measures | None = None  # its gradient is not finite, and the gate has yet to see it

    def post(self, measures: Measures) -> None:
        self._spool.values.post(measures.entry.number, bool(measures.on_device))
        self._waiting.append(measures)
        if self._is_dropped:  # its evidence is wanted before any later step can change the state
            self._is_dropped = False
            self._spool.values.read_cells()
        self.catch_up()

    def catch_up(self) -> None:
        while self._waiting:
            measures = self._waiting[0]
            row = self._spool.values.read(measures.entry.number)
            if row is None and len(self._waiting) <= STEP_SLOTS - MAX_STEPS:
                return
            self._waiting.popleft()
            if row is not None:
                self._judge(measures, measures.on_host | dict(zip(measures.on_device, row, strict=False)))

    @property
    def has_caught_up(self) -> bool:
        return not self._waiting

    def wait_at_exit(self) -> None:
        deadline = time.monotonic() + _EXIT_WAIT_SECONDS
        while self._waiting and time.monotonic() < deadline:
            time.sleep(0.002)
            self.catch_up()

    def _judge(self, measures: Measures, values: dict[str, float]) -> None:
        number, fault = measures.entry.number, self.health.fault_in(values)
        if (guard := int(values.get("guard", 0))) == causes.GRADIENT:
            fault, guard = fault or NonFinite.GRADIENT, 0
        if measures.exchanged:
            fault = self._trace(measures, measures.exchanged, values, fault)
        if measures.has_passed_gate:  # so the script has cleaned any gradient that was not finite
            fault = None if fault == NonFinite.GRADIENT else fault
            self._hold(None)
        self._window.confirm(measures.entry, not (fault or guard or "mended" in values))
        for name, (message, place) in measures.checks.items():
            if values.get(name) == 0:
                self._spool.add_notice(Notice(kind="check", step=number, message=message))
                warn_once(
                    "check", f"check failed in step {number}: {message}", about=place and (place.file, place.line)
                )
        if not (fault or guard):
            self.last_good = number
            if "gradient_norm" in values:
                self.health.note_good_step()
                self._screening.trained_well(measures.entry)
            return
        may_be_cleaned = fault == NonFinite.GRADIENT and not (guard or measures.is_left_to_script)
        if self.policy != "record" and may_be_cleaned and measures.update > self._dropped_update:
            return self._hold(self._undecided or measures)
        self._fault = guard or causes.of_non_finite(fault)
        is_gated = self.policy == "stop" or (self.policy == "skip" and not measures.is_left_to_script)
        if guard or (is_gated and fault != NonFinite.OVERFLOW):
            self._note_drop(measures, None if guard else fault, has_backward="gradient_norm" in values)
        elif first := self.health.note(number, time.monotonic(), trained="gradient_norm" in values):
            warn_once("non-finite", f"step {number} is not finite ({fault}); keeping the evidence")
            self._freeze(first, fault, self._state_before(number) if "gradient_norm" in values else None)

    def _hold(self, measures: Measures | None) -> None:
        self._undecided, self._window.pinned = measures, measures.entry if measures else None

    def _trace(
        self, measures: Measures, exchanged: Exchanged, values: dict[str, float], fault: NonFinite | None
    ) -> NonFinite | None:
        """Works out whose the fault is. Returns it, or one that only the tap has seen."""
        provenance, norm = self._provenance, values.get("gradient_norm")
        provenance.note(exchanged, int(values.get("first_bad", 0)))
        if fault := fault or (NonFinite.GRADIENT if _sent_bad_shards(measures, values) else None):
            if provenance.decide(exchanged, fault):
                self._updates_before_fault = measures.earlier_updates
            if self.policy != "record" and measures.ends_update:
                provenance.start_over(went_well=False)
        elif norm is not None and (measures.ends_update or not math.isfinite(norm)):
            provenance.start_over(went_well=math.isfinite(norm) and "scale" not in values)
        return fault

    def _note_drop(self, measures: Measures, what: NonFinite | None, has_backward: bool) -> None:
        number, drop = measures.entry.number, causes.describe(self._fault)
        if self.policy == "stop":
            drop.outcome = "stopped"
        elif not measures.feeds_update:
            drop.outcome = "evaluation"
            message = f"step {number} went on, but its metrics are off: {drop.cause}, and no update depends on that"
            warn_once("evaluation", message, about=number)
            self._spool.add_notice(Notice(kind="drop", step=number, message=message, field=drop.key))
        step = BadStep(number, measures.update, drop, what, measures.error)
        if self._drops.is_first_in_update(step):
            if has_backward:
                self._screening.failed(measures.entry)
            if self._drops.is_new(step):
                self._keep(step)

    def look_before_update(self, measures: Measures) -> None:
        """By default, without waiting. The state is written now, since this update is about to spoil it."""
        if measures.on_device and not measures.device.is_idle():
            return
        measures.flush()
        cells = self._spool.values.read_cells() if measures.on_device else []
        values = measures.on_host | dict(zip(measures.on_device, cells, strict=False))
        if self.health.looks_faulty(values) or _sent_bad_shards(measures, values):
            self.catch_up()
            if self.health.would_freeze(measures.entry.number, time.monotonic()):
                self._state_before(measures.entry.number)

    def take_fault(self) -> int:
        fault, self._fault = self._fault, 0
        return fault

    def update_dropped(self, verdict: Verdict, update: int) -> None:
        self._is_dropped, self._dropped_update = True, update
        if not verdict.is_own:
            self._drops.excuse(update, verdict.code)
        if (first_bad := self._undecided) and first_bad.entry in self._window.entries:
            self._fault = causes.GRADIENT
            self._note_drop(first_bad, NonFinite.GRADIENT, has_backward=True)
        self._hold(None)

    def stopping(self, verdict: Verdict, since_update: int) -> None:
        self._fault, self._is_dropped = 0, False
        if verdict.is_own and (step := self._drops.last_straw(since_update)):
            self._keep(step)

    def _state_before(self, step: int) -> SavedState | None:
        return self.state.before(step, self._spool.identity)

    def _keep(self, step: BadStep) -> None:
        self.health.episodes += 1
        self._freeze(step.number, step.what, self._state_before(step.number), drop=step.drop, error=step.error)

    def _freeze(self, step: int, what: NonFinite | None, state: SavedState | None, **of_drop: Any) -> None:
        reason = FrozenReason(
            step=step, what=what, episode=self.health.episodes, time=time.time(), state=state, **of_drop
        )
        if what:
            reason.came_from = self._provenance.came_from
        reason.updates = self._updates_before_fault
        self._weights.pause_until_gone(self._spool.freeze(reason, self._window.freeze()))
