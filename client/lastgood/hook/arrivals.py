"""Takes each batch from its loader into the spool, has it screened, and hands it to the step tracker."""

from time import perf_counter
from typing import Any

from lastgood.batches.sources import Envelope, Pass
from lastgood.batches.structure import take_apart
from lastgood.errors import BadBatchError
from lastgood.hook.screening import Arrival, Screening
from lastgood.hook.state.batch_writer import Written, plain_indices
from lastgood.hook.state.intake import Intake
from lastgood.hook.state.window import Stored
from lastgood.hook.state.worker import WorkerRecorder
from lastgood.intercept import events
from lastgood.intercept.events import Opened, Replacement
from lastgood.records.captures import ErrorReport
from lastgood.records.kinds import SourceKind
from lastgood.settings import Settings
from lastgood.steps.tracker import StepTracker
from lastgood.tensors import rng


class Arrivals:
    def __init__(self, settings: Settings, tracker: StepTracker[Stored], intake: Intake, screening: Screening) -> None:
        self.failed_fetch: tuple[Pass, Any, Envelope | None] | None = None  # the newest
        self._settings, self._tracker, self._binder = settings, tracker, tracker.binder
        self._intake, self._screening = intake, screening
        self._refused: Stored | None = None

    def open_pass(self, loader: Any, held: bool) -> Opened:
        pass_ = self._tracker.new_pass(loader, held)
        for other in self._intake.abandoned_passes():
            self._binder.dropped += other.ahead
            other.ahead = []
        self.release_dropped()
        notes = self._intake.open(pass_, loader)
        self._screening.pass_opened(pass_.source.key)
        return Opened(pass_, WorkerRecorder(notes.destination))

    def before_fetch(self, pass_: Pass) -> None:
        notes = self._intake.notes[pass_]
        notes.rng = None if notes.ahead else rng.read()
        notes.fetch_began = perf_counter()

    def after_fetch(self, fetched: events.Fetched) -> Replacement | None:
        """Under `skip`, the answer is a batch to use instead."""
        (pass_, batch, indices, envelope), notes = fetched, self._intake.notes[fetched.pass_]
        wait, built_with, written = perf_counter() - notes.fetch_began, notes.rng, None
        if envelope is not None:
            indices, built_with, written = envelope.indices, envelope.rng, envelope.written
        parts, indices = take_apart(batch), plain_indices(indices) if notes.has_indices else None
        if not isinstance(written, Written):
            written = self._intake.write(pass_, batch, parts, indices, built_with)
        stored = self._intake.store(pass_, written, wait)
        arrival = Arrival(pass_, batch, parts.leaves, indices, self._step_of_arrival(pass_))
        try:
            repaired = self._screening.admit(arrival, written, stored, self._tracker.models.generation)
        except BadBatchError:
            self._keep_refused(pass_, batch, stored)
            raise
        if repaired:
            self._intake.window.release(stored)
            batch, indices = repaired
            stored = self._intake.store(pass_, self._intake.write(pass_, batch, take_apart(batch), indices), wait)
        elif self._settings.learn_limits and not self._tracker.is_graphed:
            stored.followed = self._screening.follow(arrival)
        self._tracker.add_fetch(pass_, batch, stored)
        self.release_dropped()
        return Replacement(batch) if repaired else None

    def _keep_refused(self, pass_: Pass, batch: Any, stored: Stored) -> None:
        """It is the evidence, so it goes on record as the next up, before any that the loop has fetched ahead."""
        in_order, self._refused = pass_.in_order, stored
        pass_.held = pass_.at_fetch = pass_.in_order = False
        self._tracker.add_fetch(pass_, batch, stored)
        pass_.in_order = in_order

    def _step_of_arrival(self, pass_: Pass) -> int:
        if self._settings.on_fault == "stop" or not (pass_.held or pass_.in_order):
            return self._tracker.steps + 1
        return self._tracker.steps + 1 + len(pass_.ahead) + len(self._binder.of_pass(pass_))

    def loose_batch(self, pass_: Pass, batch: Any, indices: Any) -> tuple[Stored, None]:
        if pass_ not in self._intake.notes:
            self._intake.open(pass_)
        parts, indices = take_apart(batch), plain_indices(indices)
        written = self._intake.write(pass_, batch, parts, indices)
        stored = self._intake.store(pass_, written, 0.0)
        if pass_.source.kind == SourceKind.MARKED:
            arrival = Arrival(pass_, batch, parts.leaves, indices, self._tracker.steps + 1)
            self._screening.admit(arrival, written, stored, self._tracker.models.generation)
        return stored, None

    def release_dropped(self) -> None:
        while self._binder.dropped:
            stored = self._binder.dropped.pop().payload
            self._intake.window.release(stored)
            if stored.followed:
                self._screening.learning.forget(stored.followed)
                stored.followed = None

    def keep_unbuilt(self) -> bool:
        """Records what was to go into the batch whose loader raised. False if it could not be fetched again."""
        if self.failed_fetch is None:
            return False
        (pass_, indices, envelope), notes = self.failed_fetch, self._intake.notes[self.failed_fetch[0]]
        indices, built_with = (envelope.indices, envelope.rng) if envelope else (indices, notes.rng)
        indices = plain_indices(indices) if notes.has_indices else None
        if notes.has_indices and indices is None:
            return False
        self._keep_refused(pass_, None, self._intake.store_unbuilt(pass_, indices, built_with))
        return True

    def came_before_forward(self, error: BaseException, described: ErrorReport) -> bool:
        """True if it struck after a fetch, and before that batch's step began."""
        if described.on_device or not self._binder.pending:
            return False
        newest, step = self._binder.pending[-1], self._tracker.step
        if step is None or (described.by_policy and newest.payload is self._refused):
            return True
        is_between_steps = step.optimized and newest.fresh and not newest.pass_.in_order  # as an evaluation is
        return is_between_steps or self._tracker.being_prepared(error) is not None
