"""Follows the device from behind: judges each step once its values have landed, and freezes the evidence of a fault."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from lastgood.guards import causes
from lastgood.guards.gate import Decision
from lastgood.hook.device.exchanges import Exchanged
from lastgood.hook.gate_status import GateStatus
from lastgood.hook.health.drops import BadStep, Drops
from lastgood.hook.health.episodes import Episodes
from lastgood.hook.health.provenance import Provenance
from lastgood.hook.health.spikes import SpikeWatch
from lastgood.hook.rank.spool_writer import SpoolWriter
from lastgood.hook.screening import Screening
from lastgood.hook.state.exact_state import ExactState
from lastgood.hook.state.measures import Measures
from lastgood.hook.state.weights import WeightCopier
from lastgood.hook.state.window import MAX_STEPS, Window
from lastgood.records.faults import StepValues, judge
from lastgood.records.kinds import NonFinite
from lastgood.records.spool import FrozenReason, Notice, SavedState
from lastgood.spool.layout import STEP_SLOTS
from lastgood.spool.reader import step_values
from lastgood.system.warnings import warn_once

_EXIT_WAIT_SECONDS = 2.0


def _read(measures: Measures, cells: Sequence[float]) -> tuple[dict[str, float], StepValues]:
    named = measures.on_host | dict(zip(measures.on_device, cells, strict=False))
    own_shards = measures.exchanged.own_shards if measures.exchanged and named.get("first_bad") else 0
    return named, step_values(named, own_shards)


class HealthMonitor:
    def __init__(
        self,
        spool: SpoolWriter,
        window: Window,
        weights: WeightCopier,
        screening: Screening,
        state: ExactState,
        gate: GateStatus,
    ) -> None:
        self.episodes, self._drops = Episodes(), Drops()
        self._provenance, self._updates_before_fault = Provenance(), 0
        self.spikes = SpikeWatch(spool, window, weights)
        self.last_good = 0
        self.waiting: deque[Measures] = deque()  # for the device
        self._fault = 0  # the newest one's cause, until somebody acts on it
        self._spool, self._window, self._weights, self._screening = spool, window, weights, screening
        self._state, self._gate = state, gate
        self._is_dropped = False  # the open step's update
        self._dropped_update = -1  # the newest

    def post(self, measures: Measures) -> None:
        """Takes a step that the host is through with."""
        self._spool.values.post(measures.number, bool(measures.on_device))
        self.waiting.append(measures)
        if self._is_dropped:  # its evidence is wanted before any later step can change the state
            self._is_dropped = False
            self._spool.values.read_cells()
        self.catch_up()

    def catch_up(self) -> None:
        while self.waiting:
            row = self._spool.values.read(self.waiting[0].number)
            if row is None and len(self.waiting) <= STEP_SLOTS - MAX_STEPS:
                return
            measures = self.waiting.popleft()
            if row is not None:
                self._judge(measures, *_read(measures, row))

    def wait_at_exit(self) -> None:
        deadline = time.monotonic() + _EXIT_WAIT_SECONDS
        while self.waiting and time.monotonic() < deadline:
            time.sleep(0.002)
            self.catch_up()
        self.spikes.close()

    def _judge(self, measures: Measures, named: dict[str, float], values: StepValues) -> None:
        fault = self.episodes.judge(values)
        what, guard = fault.non_finite if fault else None, int(named.get("guard", 0))
        if guard == causes.GRADIENT:
            what, guard = what or NonFinite.GRADIENT, 0
        if measures.exchanged:
            self._trace(measures.exchanged, int(named.get("first_bad", 0)), values, what)
        if measures.gating.has_passed:  # so the script has cleaned any gradient that was not finite
            what, self._window.pinned = None if what == NonFinite.GRADIENT else what, None
        self._window.confirm(measures, not (what or guard or "mended" in named))
        for name, (message, place) in measures.checks.items():
            if named.get(name) == 0:
                self._spool.add_notice(Notice(kind="check", step=measures.number, message=message))
                about = place and (place.file, place.line)
                warn_once("check", f"check failed in step {measures.number}: {message}", about)
        if what or guard:
            return self._note_bad_step(measures, what, guard, has_backward=values.gradient_norm is not None)
        self.last_good = measures.number
        if values.gradient_norm is not None:
            self._screening.trained_well(measures.batches)
            if math.isfinite(values.gradient_norm):
                self.episodes.streak = None  # an evaluation or a skipped overflow does not show that all is sound again
                if measures.task and values.loss is not None:
                    measures.loss = values.loss
                    self.spikes.note(measures, measures.task, values.gradient_norm)

    def _note_bad_step(self, measures: Measures, what: NonFinite | None, guard: int, has_backward: bool) -> None:
        gating, policy = measures.gating, self._gate.policy
        may_be_cleaned = what == NonFinite.GRADIENT and not (guard or gating.is_left_to_script)
        if policy != "record" and may_be_cleaned and gating.update > self._dropped_update:
            self._window.pinned = self._window.pinned or measures  # until the gate has seen its gradient
            return
        self._fault = guard or causes.of_non_finite(what)
        is_gated = policy == "stop" or (policy == "skip" and not gating.is_left_to_script)
        if guard or (is_gated and what != NonFinite.OVERFLOW):
            self._note_drop(measures, None if guard else what, has_backward)
        elif first := self.episodes.note(
            measures.number, time.monotonic(), trained=has_backward, is_skipped=measures.is_skipped
        ):
            warn_once("non-finite", f"step {measures.number} is not finite ({what}); keeping the evidence")
            self._freeze(first, what, self._state_before(measures.number) if has_backward else None)

    def _trace(self, exchanged: Exchanged, first_bad: int, values: StepValues, what: NonFinite | None) -> None:
        """Works out whose the fault is, if there is one."""
        provenance, norm = self._provenance, values.gradient_norm
        provenance.note(exchanged, first_bad)
        if what:
            if provenance.decide(exchanged, what):
                self._updates_before_fault = exchanged.earlier_updates
            if self._gate.policy != "record" and exchanged.ends_update:
                provenance.start_over(went_well=False)
        elif norm is not None and (exchanged.ends_update or not math.isfinite(norm)):
            provenance.start_over(went_well=math.isfinite(norm) and values.loss_scale is None)

    def _note_drop(self, measures: Measures, what: NonFinite | None, has_backward: bool) -> None:
        number, drop = measures.number, causes.describe(self._fault, self._gate.healed)
        if self._gate.policy == "stop":
            drop.outcome = "stopped"
        elif not measures.gating.feeds_update:
            drop.outcome, drop.healed = "evaluation", 0
            message = f"step {number} went on, but its metrics are off: {drop.cause}, and no update depends on that"
            warn_once("evaluation", message, about=number)
            self._spool.add_notice(Notice(kind="drop", step=number, message=message, field=drop.key))
        step = BadStep(number, measures.gating.update, drop, what, measures.gating.error)
        if self._drops.is_first_in_update(step):
            if has_backward:
                self._screening.failed(measures.batches)
            if self._drops.is_new(step):
                self._keep(step)

    def look_before_update(self, measures: Measures) -> None:
        """Writes the state of a step that is seen to be bad, before its update spoils it. It never waits."""
        if measures.on_device and not measures.device.is_idle():
            return
        cells: list[float] = []
        if measures.on_device:
            measures.flush()
            cells = self._spool.values.read_cells()
        if (fault := judge(_read(measures, cells)[1])) and fault.non_finite:
            self.catch_up()
            if self.episodes.would_freeze(measures.number, time.monotonic()):
                self._state_before(measures.number)

    def take_fault(self) -> int:
        fault, self._fault = self._fault, 0
        return fault

    def update_dropped(self, decision: Decision, update: int) -> None:
        self._is_dropped, self._dropped_update = True, update
        if not decision.is_own:
            self._drops.leave_to_peer(update, causes.describe(decision.code, self._gate.healed))
        if (first_bad := self._window.pinned) and first_bad in self._window.steps:
            self._fault = causes.GRADIENT
            self._note_drop(first_bad, NonFinite.GRADIENT, has_backward=True)
        self._window.pinned = None

    def stopping(self, decision: Decision, since_update: int) -> None:
        self._fault, self._is_dropped = 0, False
        if decision.is_own and (step := self._drops.step_to_keep_at_stop(since_update)):
            self._keep(step)

    def _state_before(self, step: int) -> SavedState | None:
        return self._state.before(step, self._spool.identity)

    def _keep(self, step: BadStep) -> None:
        self.episodes.count += 1
        self._freeze(step.number, step.what, self._state_before(step.number), drop=step.drop, error=step.error)

    def _freeze(self, step: int, what: NonFinite | None, state: SavedState | None, **of_drop: Any) -> None:
        reason = FrozenReason(
            step=step, what=what, episode=self.episodes.count, time=time.time(), state=state, **of_drop
        )
        reason.came_from, reason.updates = self._provenance.came_from if what else None, self._updates_before_fault
        self._weights.pause_until_gone(self._spool.freeze(reason, self._window.freeze()))
