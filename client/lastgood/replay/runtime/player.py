"""Plays each step that the feeder brings with its own weights, learning rate and RNG state, and sees how it goes."""

import functools
import math
import os
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import torch

from lastgood.batches.loaders import Loader
from lastgood.batches.refetch import loading
from lastgood.batches.sources import Fetch, Pass, Start
from lastgood.intercept.boundary import boundary
from lastgood.intercept.threads import watched
from lastgood.isolation.network_log import NetworkLog
from lastgood.records.captures import ErrorReport
from lastgood.records.faults import StepValues, judge
from lastgood.records.kinds import Method, NonFinite
from lastgood.records.recording import RecordedStep, Snapshot
from lastgood.records.replays import Plan, ProcessResult, Progress
from lastgood.replay import exchange
from lastgood.replay.runtime import state
from lastgood.replay.runtime.coasting import Coasting
from lastgood.replay.runtime.feeder import Delivery, Feeder, Supply
from lastgood.replay.runtime.recorded import Recorded
from lastgood.replay.runtime.room import Room
from lastgood.replay.runtime.schedule import DueBatch
from lastgood.replay.runtime.shards import ShardLoader
from lastgood.replay.standins import own_gpu, rank_zero
from lastgood.replay.standins.traffic import traffic
from lastgood.replay.surroundings import collector, later_files
from lastgood.steps.errors import describe_error
from lastgood.steps.observer import Observer, Step
from lastgood.system import documents
from lastgood.tensors import rng, statistics, torch_private
from lastgood.tensors.pieces import any_is

_exit = os._exit
_RERUN_MARGIN = 8  # steps beyond the recorded ones


class Player(Observer):
    """A replay's one observer. A subclass says what follows from a step that passes or fails."""

    def __init__(self, plan: Plan, result: ProcessResult, recorded: Recorded, folder: Path) -> None:
        self.tracker, self.models = boundary.tracker, boundary.tracker.models
        self.plan, self.result, self.folder = plan, result, folder
        self.recorded, self.recording, recorded.notes = recorded, recorded.recording, result.notes
        self.feeder = Feeder(plan, recorded, self.give_up, self.take_over)
        self.wanted, self.batches, self.loaders = self.feeder.wanted, self.feeder.batches, self.feeder.loaders
        self.reruns = plan.method == Method.RERUN
        self.network = NetworkLog(folder)  # since the newest fetch began
        self.weights = state.WeightLoader(self.models, recorded.note)
        self.shards, traffic.watcher = ShardLoader(recorded, self.models, folder), self
        self.current = Delivery()  # of the step that began last
        self._model_number = max((step.model.number for step in self.wanted if step.model), default=1)
        self._loaded_snapshot: Snapshot | None = None
        self._odd_weights: dict[int, tuple[int, int]] = {}  # as that step began
        shortage = self.recording.memory if plan.limits_room else None
        self.room = Room(shortage, self.models) if shortage else None
        if plan.coasts:
            Coasting(self.models, lambda: self.current.step is None and not (self.result.ran or loading.is_active))

    # Batches

    def pass_opened(self, pass_: Pass, loader: Loader) -> None:
        pass_.supply = functools.partial(self._open, loader, pass_)

    def _open(self, loader: Loader, pass_: Pass, start: Start) -> Supply:
        """Opens a pass. In a rerun the real iterator starts at once, and so draws its seeds as in the job."""
        started = start() if self.reruns else None
        loader.start = start if started is None else lambda: started
        return self.supply(loader, pass_)

    def supply(self, loader: Loader, pass_: Pass) -> Supply:
        return self.feeder.supply(loader, pass_)

    def take_over(self, due: DueBatch, loader: Loader) -> Supply | None:
        """A subclass's own batches for the rest of the pass, if their time has come."""
        return None

    def fetch_starting(self, pass_: Pass) -> None:
        self.network.clear()
        self.lift_room()

    def fetched(self, fetch: Fetch) -> None:
        self.feeder.feed_loose(fetch)

    def fetch_dropped(self, fetch: Fetch) -> None:
        delivery, is_look = fetch.payload, fetch.pass_.is_over and not fetch.pass_.bound
        if is_look and delivery.step and delivery.batch and delivery.test is None and not delivery.batch.unbuilt:
            self.feeder.schedule.give_back(DueBatch(delivery.step, delivery.batch))

    def delivered(self, fetch: Fetch) -> None:
        if (batch := fetch.payload.batch) and (step := fetch.payload.step):
            fetch.pass_.at_fetch |= step.at_fetch and not batch.in_order
            rng.restore(self.recorded.rng(batch.rng))
            if self.room and not step.begun:
                self.room.impose(step)

    def active_delivery(self, error: BaseException | None = None) -> Delivery:
        """Whose work is running, or raised `error`. Code that leads up to a batch's forward pass is that batch's."""
        tracker = self.tracker
        if error and self.feeder.unbuilt and describe_error(error).in_loader:
            return self.feeder.unbuilt
        if not watched.busy and (fetch := tracker.being_prepared(error)):
            return fetch.payload
        waiting = [fetch for fetch in tracker.binder.pending if fetch.fresh]
        if waiting and tracker.step is None:
            return tracker.binder.next_up(waiting[-1].pass_).payload
        if waiting and tracker.step and not watched.busy and not (pass_ := waiting[-1].pass_).in_order:
            return waiting[-1].payload if tracker.step.pass_ is pass_ else self.current
        return self.current

    # Steps

    def model_seen(self) -> None:
        self.keep_weights()
        self.shards.model_seen()
        self.weights.place()

    def keep_weights(self) -> None:
        """Lets a subclass copy the weights of a model that may be new, before recorded ones replace them."""

    def step_began(self, step: Step, inputs: object) -> None:
        deliveries = [fetch.payload for fetch in step.fetches]
        self.current = next((delivery for delivery in deliveries if delivery.step), deliveries[0])
        if not self.result.started:
            rank_zero.end_start_up()
            if traffic.lacks_startup_weights:
                self.recorded.note("rank 0 sends the start-up weights, so random ones stood in for them")
            if problem := own_gpu.mismatch(self.plan.visible_gpu):
                self.give_up(problem)
        self.shards.step_began()
        self.keep_weights()
        self.shards.model_seen()
        self.result.started = self.result.started or time.time()
        collector.resume()
        if self.reruns and not self.feeder.is_preamble:
            self.current.step = RecordedStep(step=step.number)
            if step.number > self.wanted[-1].step + _RERUN_MARGIN:
                self.all_passed()
        elif self.current.step:
            self.restore(self.current.step, self.current.test)
        elif self.plan.method == Method.BY_STEPS and not self.result.ran:
            state.hold_weights(self.models)  # so many steps on one batch could make it diverge
        if self.current.step:
            self._odd_weights = state.count_non_finite(self.models.trained())
            if self.room:
                self.room.impose(self.current.step)

    def lift_room(self) -> None:
        if self.room:
            self.room.lift()

    def optimizer_stepping(self, optimizer: torch.optim.Optimizer) -> None:
        if self.room and not self.room.covers_update:
            self.room.lift()

    def restore(self, step: RecordedStep, test: Any) -> None:
        earlier = [snapshot for snapshot in self.recording.weights.snapshots if snapshot.step <= step.step]
        snapshot = earlier[-1] if earlier else None
        if snapshot and (snapshot.step == step.step or snapshot is not self._loaded_snapshot):
            self._loaded_snapshot = snapshot  # later steps go on from a stale copy, as the job did
            self.weights.load(self.recorded.weights(snapshot))
        self.shards.restore(step.step, self.weights.load)
        if not self.result.ran:
            state.clear_gradients(self.models)
        self.restore_conditions(step)

    def restore_conditions(self, step: RecordedStep) -> None:
        state.set_rates(self.models, step.rates)
        rng.restore(self.recorded.rng(step.rng))

    def loss_scaled(self, scaler: Any) -> None:
        if self.current.step and self.current.step.loss_scale:
            torch_private.set_loss_scale(scaler, float(self.current.step.loss_scale))

    def backward_starting(self, gradients: Any) -> None:
        if self.tracker.step:
            self.loss_found(self.tracker.step)

    def loss_found(self, step: Step) -> None:
        loss = torch_private.local_part(step.loss) if self.current.step and step.loss is not None else None
        if loss is not None:
            self.current.loss = loss.item()
            if judge(StepValues(loss=self.current.loss)):
                self.went_non_finite(NonFinite.LOSS, [loss.detach()])
        step.loss = None

    def _counts_bad_gradients(self) -> bool:
        """Whether one that is not finite is a fault in the open step."""
        if self.room or not (self.tracker.step and self.current.step):  # looking would take memory
            return False
        values = StepValues(gradient_norm=math.nan, loss_scale=None if self.tracker.step.scale is None else 1)
        return judge(values, counts_overflow=self.plan.counts_overflow) is not None

    def backward_done(self) -> None:
        if self._counts_bad_gradients() and (bad := state.non_finite(statistics.gradients(self.models.trained()))):
            self.went_non_finite(NonFinite.GRADIENT, bad)
        if self.tracker.histories.current.number >= self._model_number:  # the recorded one has begun
            later_files.show()

    def sent(self, tensor: torch.Tensor, what: NonFinite) -> None:
        """Checks a tensor that leaves the rank. A later pipeline stage may be sent a mask, so there -inf is fine."""
        with torch_private.DisableTorchDispatch():
            for bad in state.non_finite([tensor.detach()]) if self._counts_bad_gradients() else ():
                if what != NonFinite.OUTPUT or any_is(lambda values: ~(values < math.inf), bad):
                    self.went_non_finite(what, [bad])

    def step_ended(self, step: Step) -> None:
        self.lift_room()
        if recorded := self.current.step:
            self.loss_found(step)
            if step.optimized and (bad := state.newly_non_finite(self.models.trained(), self._odd_weights)):
                self.went_non_finite(NonFinite.WEIGHTS, bad)
            if self.plan.device == "cuda" and torch.cuda.is_initialized():
                torch.cuda.synchronize()  # shows an assert that the script caught
            self.step_passed(self.current, recorded)
        traffic.has_received = False

    def went_non_finite(self, what: NonFinite, tensors: list[torch.Tensor]) -> None:
        self.current.non_finite = self.current.non_finite or what

    # Endings

    def step_passed(self, delivery: Delivery, step: RecordedStep) -> None:
        """Hears that a recorded step has ended without an exception."""
        raise NotImplementedError

    def script_failed(self, delivery: Delivery, error: ErrorReport) -> NoReturn:
        raise NotImplementedError

    def all_passed(self) -> NoReturn:
        self.finish()

    def failed(self, error: BaseException) -> NoReturn:
        self.lift_room()
        delivery, described = self.active_delivery(error), describe_error(error)
        if self.tracker.step and delivery is self.current and not described.on_device:
            self.loss_found(self.tracker.step)  # the script may have raised because of it
        self.script_failed(delivery, described)

    def part_ended(self, error: BaseException | None) -> None:
        if self.feeder.is_preamble:
            self.tracker.start_over()
        elif error and self.recording.cell:
            self.failed(error)

    def exiting(self) -> None:
        self.tracker.end_step("exit")
        self.result.script_ended = True
        self.finish()

    def broke(self, error: Exception) -> None:
        self.lift_room()
        if (described := describe_error(error)).on_device:
            self.script_failed(self.current, described)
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
