"""Feeds recorded steps to the script, each with its own weights, learning rate and RNG state."""

import functools
import itertools
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

import torch

from lastgood.batches.copying import copy_of
from lastgood.batches.refetch import loading
from lastgood.batches.sources import Fetch, Pass, length_of
from lastgood.intercept import cells, events
from lastgood.intercept.events import Start
from lastgood.intercept.threads import watched
from lastgood.isolation.network_log import NetworkLog
from lastgood.records.captures import ErrorReport
from lastgood.records.conclusions import Failure
from lastgood.records.kinds import Method, NonFinite, SourceKind
from lastgood.records.recording import RecordedBatch, RecordedStep, Snapshot
from lastgood.records.replays import Plan, ProcessResult, Progress
from lastgood.replay import exchange
from lastgood.replay.runtime import state
from lastgood.replay.runtime.batches import Batches
from lastgood.replay.runtime.coasting import Coasting
from lastgood.replay.runtime.recorded import Recorded
from lastgood.replay.runtime.schedule import DueBatch, Schedule
from lastgood.replay.runtime.shards import ShardLoader
from lastgood.replay.standins import own_gpu, rank_zero
from lastgood.replay.standins.traffic import traffic
from lastgood.replay.surroundings import collector, later_files
from lastgood.steps.errors import describe_error
from lastgood.steps.tracker import Step, StepTracker
from lastgood.system import documents
from lastgood.tensors import rng, statistics, torch_private
from lastgood.tensors.pieces import any_is

Test = TypeVar("Test")  # what a player tries out with a batch
_exit = os._exit
_RERUN_MARGIN = 8  # steps beyond the recorded ones


@dataclass(eq=False)
class Delivery(Generic[Test]):
    """One delivery of a batch, and what came of it."""

    step: RecordedStep | None = None  # None for a batch that only moves the script along
    batch: RecordedBatch | None = None
    test: Test | None = None
    loss: float | None = None
    non_finite: NonFinite | None = None
    failure: Failure | None = None  # the first that a guard has averted


Supply = Iterator[tuple[Any, Delivery[Test]]]


class Player(Generic[Test]):
    """A listener, and its tracker's observer. A subclass says what follows from a step that passes or fails."""

    def __init__(self, plan: Plan, result: ProcessResult, recorded: Recorded, folder: Path) -> None:
        self.tracker: StepTracker[Delivery[Test]] = StepTracker(self)
        self.models, self.binder = self.tracker.models, self.tracker.binder
        self.plan, self.result, self.folder = plan, result, folder
        self.recorded, self.recording, recorded.notes = recorded, recorded.recording, result.notes
        self.wanted = [step for step in self.recording.steps if step.step in plan.steps]
        self.reruns = plan.method == Method.RERUN
        self.schedule = Schedule(self.wanted, self.recording.sources, plan.method)
        self.batches = Batches(recorded, self.give_up)
        self.loaders: dict[str, Any] = {}
        self.network = NetworkLog(folder)  # since the newest fetch began
        self._weights = state.WeightLoader(self.models, recorded.note)
        self._loaded_snapshot: Snapshot | None = None
        self.shards, traffic.watcher = ShardLoader(recorded, self.models, folder), self
        self.current: Delivery[Test] = Delivery()  # of the step that began last
        self._unbuilt: Delivery[Test] | None = None  # whose loader is to raise as it did in the job
        self._odd_weights: dict[int, tuple[int, int]] = {}  # as that step began
        if plan.coasts:
            Coasting(self.models, lambda: self.current.step is None and not (self.result.ran or loading.is_active))

    # Supplying batches

    @property
    def is_earlier_cell(self) -> bool:
        """A notebook's cells before the recorded one only set the scene."""
        return cells.ran.shell is not None and len(cells.ran.sources) < (self.recording.cell or 0)

    def key_of(self, pass_: Pass) -> str | None:
        if self.is_earlier_cell:
            return None
        source = pass_.source
        return self.schedule.recorded_key(source.key[:200], source.kind, source.ordinal)

    def supply(self, loader: Any, pass_: Pass, start: Start) -> Supply[Test]:
        key = self.key_of(pass_)
        self.loaders[key or pass_.source.key] = loader
        if self.reruns or self.is_earlier_cell:
            length = None if self.reruns or pass_.endless_epoch else 1
            yield from ((batch, Delivery()) for batch in itertools.islice(start(), length))
            return
        self.schedule.open_pass(key, pass_.number)
        recorded_pass, fillers = None, self._fillers(key, loader, start)
        while (due := self.schedule.peek(key, pass_.number)) and recorded_pass in (None, due.batch.pass_):
            while self.schedule.is_early(due, pass_.fetched) and (filler := next(fillers, None)):
                yield filler
            if (instead := self.take_over(due, loader, start)) is not None:
                yield from instead
                return
            self.schedule.take(due)
            recorded_pass = due.batch.pass_ if self.plan.method in (Method.BY_PASSES, Method.BY_STEPS) else None
            delivery = Delivery[Test](due.step, due.batch)
            if due.batch.unbuilt:
                self._unbuilt = delivery
                yield self.batches.build(due.batch, loader, start), delivery
            else:
                yield self.batches.load(due.batch, loader, start, self.plan.refetch), delivery
        if recorded_pass is None:
            yield from self._fill_pass(key, loader, pass_, start)

    def take_over(self, due: DueBatch, loader: Any, start: Start) -> Supply[Test] | None:
        """A subclass's own batches for the rest of the pass, if their time has come."""
        return None

    def _fillers(self, key: str | None, loader: Any, start: Start) -> Supply[Test]:
        """Batches that only move the script along: a good one again and again, or else the loader's own."""
        if good := self.batches.good(key):
            yield self.batches.load(good, loader, start), Delivery()
            batch = self.batches.load(good, loader, start)
            yield from ((copy_of(batch), Delivery()) for _ in itertools.count())  # the script may change it in place
        else:
            yield from ((batch, Delivery()) for batch in start())

    def _fill_pass(self, key: str | None, loader: Any, pass_: Pass, start: Start) -> Supply[Test]:
        length = length_of(loader) or self.schedule.stream_length(key, pass_.number)
        for count, filler in enumerate(self._fillers(key, loader, start), 1):
            yield filler
            if not pass_.endless_epoch and (count == length or not self.schedule.runs_full_passes):
                return
            if self.schedule.peek(key, pass_.number):
                yield from self.supply(loader, pass_, start)
                return

    def loose_batch(self, pass_: Pass, batch: Any, indices: Any) -> tuple[Delivery[Test], Any]:
        due = None if self.reruns else self.schedule.peek(self.key_of(pass_), 1)
        if due is None or self.schedule.is_early(due, pass_.fetched):
            return Delivery(), None
        self.schedule.take(due)
        return Delivery(due.step, due.batch), self.load_loose(due.batch, batch, pass_)

    def load_loose(self, recorded: RecordedBatch, live: Any, pass_: Pass) -> Any:
        if self.plan.refetch:
            self.give_up("the batch came from no DataLoader, so it cannot be fetched again")
        tensors = self.recorded.header(recorded).tensors
        if pass_.source.kind != SourceKind.MARKED and any(entry.requires_grad for entry in tensors):
            return None  # the input is another model's output, whose graph a recording cannot replace
        return self.batches.load(recorded, None, lambda: iter([live]))

    # Events and steps

    def handle(self, event: events.Event) -> events.Opened | events.Replacement | None:
        generation = self.models.generation
        answer = self.tracker.handle(event)
        match event:
            case events.PassOpening(loader, held):
                pass_ = self.tracker.new_pass(loader, held)
                return events.Opened(pass_, supply=functools.partial(self._open, loader, pass_))
            case events.FetchStarting():
                self.network.clear()
            case events.ForwardStarting() if generation != self.models.generation:
                self.model_seen()
                self.shards.model_seen()
                self._weights.place()
            case events.BackwardDone():
                later_files.show()
            case events.LossScaled(scaler):
                self._restore_scale(scaler)
            case events.Failed(error):
                self._failed(self.active_delivery(error), describe_error(error))
            case events.CellEnded() if self.is_earlier_cell:
                self.tracker.start_over()
            case events.CellEnded(error) if error and self.recording.cell:
                self.tracker.giving_up(error)
                self._failed(self.active_delivery(error), describe_error(error))
            case events.Exiting():
                self.exiting()
        return answer

    def _open(self, loader: Any, pass_: Pass, start: Start) -> Supply[Test]:
        """In a rerun the real iterator starts when the script asks for it, and so draws its seeds as in the job."""
        started = start() if self.reruns else None
        return self.supply(loader, pass_, start if started is None else lambda: started)

    def delivered(self, fetch: Fetch[Delivery[Test]]) -> None:
        self.binder.dropped.clear()
        if (batch := fetch.payload.batch) and (step := fetch.payload.step):
            fetch.pass_.at_fetch |= step.at_fetch and not batch.in_order
            rng.restore(self.recorded.rng(batch.rng))

    def model_seen(self) -> None:
        pass

    def step_began(self, step: Step[Delivery[Test]], inputs: object) -> None:
        deliveries = [fetch.payload for fetch in step.fetches]
        self.current = next((delivery for delivery in deliveries if delivery.step), deliveries[0])
        if not self.result.started:
            rank_zero.end_start_up()
            if traffic.lacks_startup_weights:
                self.recorded.note("rank 0 sends the start-up weights, so random ones stood in for them")
            if problem := own_gpu.mismatch(self.plan.visible_gpu):
                self.give_up(problem)
        self.shards.step_began()
        self.model_seen()
        self.shards.model_seen()
        self.result.started = True
        collector.resume()
        if self.reruns and not self.is_earlier_cell:
            self.current.step = RecordedStep(step=step.number)
            if step.number > self.wanted[-1].step + _RERUN_MARGIN:
                self.all_passed()
        elif self.current.step:
            self.restore(self.current.step, self.current.test)
        elif self.plan.method == Method.BY_STEPS and not self.result.ran:
            state.hold_weights(self.models)  # so many steps on one batch could make it diverge
        if self.current.step:
            self._odd_weights = state.count_non_finite(self.models.trained())

    def restore(self, step: RecordedStep, test: Test | None) -> None:
        snapshots = self.recording.weights.snapshots
        earlier = [snapshot for snapshot in snapshots if snapshot.step <= step.step]
        snapshot = earlier[-1] if earlier else None
        if snapshot and (snapshot.step == step.step or snapshot is not self._loaded_snapshot):
            self._loaded_snapshot = snapshot  # later steps go on from a stale copy, as the job did
            self._weights.load(self.recorded.weights(snapshot))
        self.shards.restore(step.step, self._weights.load)
        if not self.result.ran:
            state.clear_gradients(self.models)
        self.restore_conditions(step)

    def restore_conditions(self, step: RecordedStep) -> None:
        state.set_rates(self.models, step.rates)
        rng.restore(self.recorded.rng(step.rng))

    def _restore_scale(self, scaler: Any) -> None:
        if self.tracker.step and self.current.step and self.current.step.loss_scale and scaler.is_enabled():
            torch_private.set_loss_scale(scaler, float(self.current.step.loss_scale))

    def loss_known(self, step: Step[Delivery[Test]]) -> None:
        if self.current.step and step.loss is not None and (loss := torch_private.local_part(step.loss)) is not None:
            self.current.loss = value = loss.item()
            if not math.isfinite(value):
                self.went_non_finite(NonFinite.LOSS, [loss.detach()])
        step.loss = None

    def gradients_known(self, step: Step[Delivery[Test]]) -> None:
        routine = step.scaler and not self.plan.counts_overflow
        if self.current.step and not routine and (bad := state.non_finite(statistics.gradients(self.models.trained()))):
            self.went_non_finite(NonFinite.GRADIENT, bad)

    def sent(self, tensor: torch.Tensor, what: NonFinite) -> None:
        """A later pipeline stage may be sent a mask, so there -inf does not count."""
        step = self.tracker.step
        if not (step and self.current.step) or (step.scaler and not self.plan.counts_overflow):
            return
        with torch_private.DisableTorchDispatch():
            for bad in state.non_finite([tensor.detach()]):
                if what != NonFinite.OUTPUT or any_is(lambda values: ~(values < math.inf), bad):
                    self.went_non_finite(what, [bad])

    def step_ended(self, step: Step[Delivery[Test]]) -> None:
        if self.current.step:
            self._end_recorded_step(step, self.current.step)
        traffic.has_received = False

    def _end_recorded_step(self, step: Step[Delivery[Test]], recorded: RecordedStep) -> None:
        self.loss_known(step)
        if step.optimized and (bad := state.newly_non_finite(self.models.trained(), self._odd_weights)):
            self.went_non_finite(NonFinite.WEIGHTS, bad)
        if self.plan.device == "cuda" and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # shows an assert that the script caught
        self.step_passed(self.current, recorded)

    def went_non_finite(self, what: NonFinite, tensors: list[torch.Tensor]) -> None:
        self.current.non_finite = self.current.non_finite or what

    def active_delivery(self, error: BaseException | None = None) -> Delivery[Test]:
        """Whose work is running, or raised `error`. Code that leads up to a batch's forward pass is that batch's."""
        if error and self._unbuilt and describe_error(error).in_loader:
            return self._unbuilt
        if not watched.busy and (fetch := self.tracker.being_prepared(error)):
            return fetch.payload
        waiting = [fetch for fetch in self.binder.pending if fetch.fresh]
        if waiting and self.tracker.step is None:
            return self.binder.next_up(waiting[-1].pass_).payload
        if waiting and self.tracker.step and not watched.busy and not (pass_ := waiting[-1].pass_).in_order:
            return waiting[-1].payload if self.tracker.step.pass_ is pass_ else self.current
        return self.current

    # Endings

    def step_passed(self, delivery: Delivery[Test], step: RecordedStep) -> None:
        """A recorded step has ended without an exception."""
        raise NotImplementedError

    def script_failed(self, delivery: Delivery[Test], error: ErrorReport) -> NoReturn:
        raise NotImplementedError

    def all_passed(self) -> NoReturn:
        self.finish()

    def _failed(self, delivery: Delivery[Test], error: ErrorReport) -> NoReturn:
        if self.tracker.step and delivery is self.current and not error.on_device:
            self.loss_known(self.tracker.step)  # the script may have raised because of it
        self.script_failed(delivery, error)

    def exiting(self) -> None:
        self.tracker.end_step()
        self.result.script_ended = True
        self.finish()

    def broke(self, error: Exception) -> None:
        described = describe_error(error)
        if described.on_device:
            self._failed(self.current, described)
        self.give_up(f"lastgood's own error: {error!r:.300}\n{described.traceback}")

    def progress(self, message: str) -> None:
        documents.write(self.folder / exchange.PROGRESS, Progress(message=message))

    def save(self) -> None:
        documents.write(self.folder / exchange.RESULT, self.result)

    def give_up(self, problem: str) -> NoReturn:
        self.result.problem = problem
        self.finish()

    def finish(self, *, done: bool = False, error: ErrorReport | None = None) -> NoReturn:
        self.result.done, self.result.error = done, error
        self.save()
        for stream in (sys.stdout, sys.stderr):
            if stream and not stream.closed:
                stream.flush()
        _exit(0)
