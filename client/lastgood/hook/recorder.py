"""The observer that records each batch and step in the spool, before the step runs."""

import functools
import time
from collections.abc import Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Fetch, Pass
from lastgood.batches.structure import take_apart, tensors_in
from lastgood.errors import BadBatchError
from lastgood.guards.gate import Decision
from lastgood.hook.device import devices, pages
from lastgood.hook.device.arena import Arena
from lastgood.hook.device.gradient_norm import gradient_norm
from lastgood.hook.endings import ErrorPlacer
from lastgood.hook.gate_status import GateStatus
from lastgood.hook.health.monitor import HealthMonitor
from lastgood.hook.memory import MemoryMeter, Reserve
from lastgood.hook.peers import pending
from lastgood.hook.peers.monitor import CollectiveMonitor
from lastgood.hook.protection.skips import Skips
from lastgood.hook.rank.spool_writer import SpoolWriter
from lastgood.hook.rank.start import ProcessStart, StartWriter
from lastgood.hook.screening import Screening
from lastgood.hook.state import fetch_notes
from lastgood.hook.state.batch_writer import Stored
from lastgood.hook.state.exact_state import ExactState
from lastgood.hook.state.intake import Intake, PassNotes
from lastgood.hook.state.measures import Measures, ScriptCheck
from lastgood.hook.state.stage_inputs import note_stage_inputs
from lastgood.hook.state.tasks import Tasks
from lastgood.hook.state.weights import WeightCopier
from lastgood.hook.state.window import Window
from lastgood.hook.state.worker import WorkerRecorder
from lastgood.intercept import cells, collectives
from lastgood.records.faults import judge
from lastgood.records.kinds import Family, Pool, SourceKind
from lastgood.records.memory import Growth
from lastgood.records.spool import BlamedSamples, Notice, StepBegun, StepEnded
from lastgood.records.steps import LaterModel
from lastgood.settings import Settings
from lastgood.spool import layout
from lastgood.spool.packing import pack
from lastgood.spool.reader import step_values
from lastgood.steps.errors import describe_error
from lastgood.steps.models import rate_of
from lastgood.steps.observer import Observer, Step
from lastgood.steps.tracker import StepTracker
from lastgood.system import documents, frames
from lastgood.system.warnings import warn_once
from lastgood.tensors import rng, torch_private

_PERIOD_SECONDS = 1.0
_MAX_BATCHES_PER_STEP = 16


def _is_non_finite(values: dict[str, float]) -> bool:
    return (fault := judge(step_values(values, 0))) is not None and fault.non_finite is not None


def _warn_stopped(error: Exception, out_of: Pool | None = None) -> None:
    why = f" for want of {out_of.noun}" if out_of else f"; training goes on: {type(error).__name__}: {error}"
    warn_once("broke", f"stopped recording{why}")


@dataclass(eq=False)
class Standby(Observer):
    """Stands in until the process fetches a batch or calls a model. Launchers never do, and so get no spool."""

    settings: Settings
    start: ProcessStart
    tracker: StepTracker
    skips: Skips
    gate: GateStatus

    def batches_coming(self) -> None:
        self.tracker.replace(self, Recorder(self, SpoolWriter(self.settings, self.start.cwd, self.start.variables)))

    def broke(self, error: Exception) -> None:
        _warn_stopped(error)


class Recorder(Observer):
    def __init__(self, standby: Standby, spool: SpoolWriter) -> None:
        settings, tracker = self._settings, self._tracker = standby.settings, standby.tracker
        self.spool, self._standby, self._gate, self._models = spool, standby, standby.gate, tracker.models
        self.device: devices.RankDevice = devices.CpuDevice()
        self._generators, self._window = rng.StateReader(), Window(spool.folder)
        self._start_writer = StartWriter(spool.folder, standby.start.by_watch, settings.keep_sources)
        self._intake = Intake(spool, self._window, settings.batch_contents)
        self._weights = WeightCopier(spool.folder, self._models)
        self._screening = Screening(settings, spool, tracker, standby.skips, self._gate)
        self._state = ExactState(settings, self._models, self._gate)
        self._health = HealthMonitor(spool, self._window, self._weights, self._screening, self._state, self._gate)
        self._memory, self._reserve = MemoryMeter(spool.memory), Reserve()
        self._peers: CollectiveMonitor | None = None  # once the job turns out to have other ranks
        self._measures = Measures(0, [], self.device, ())  # of the open step
        self._tasks = Tasks(self._models)
        self._graph: object = None  # the size and the root of the newest loss's
        self._errors = ErrorPlacer(tracker, self._intake, may_replay=settings.replay)
        self._last_epoch: int | None = None  # a loop without a loader has none
        self._next_period, self._hook_seconds = perf_counter() + _PERIOD_SECONDS, tracker.seconds
        self._device_generation = -1
        self._causes_with_shards: set[tuple[int, int]] = set()
        self._is_stopped = self._owes_norm = False

    def _restore_spool(self) -> None:
        def the_rest() -> None:
            self._window.files.restore()
            if self._intake.arena:
                self._intake.arena.restore()
            self._weights.restart()
            self._start_writer.restore()
            self._screening.write_limits()
            if self._peers:
                pending.answer_questions(self.spool.folder)

        warn_once("deleted", "the spool was deleted, as at a logout; it is made again and training goes on")
        self.spool.restore(the_rest)

    def _look_for_device(self, values: Iterable[Any]) -> None:
        for value in values if self._intake.arena is None else ():
            if isinstance(value, Tensor) and (found := devices.device_for(value)):
                self.device, self._screening.learning.on_device = found, True
                self._intake.arena = Arena(self.spool.folder, found, self.spool.reserve)
                self._weights.restart()
                self.spool.values.use(found)
                self.spool.describe(found.describe(), self._weights.sharded)
                return

    def _monitor_collectives(self) -> None:
        if self._peers is None and torch.distributed.is_available():
            self._peers = CollectiveMonitor(self._tracker, self.spool, self, taps=self._settings.tap)
            self._tracker.replace(self, self, self._peers)

    def add_notice(self, notice: Notice) -> None:
        self.spool.add_notice(notice)

    def limit_declared(self) -> None:
        self._screening.declare()

    def other_thread_trains(self) -> None:
        self._screening.learning.leave_this_thread()

    # Batches

    def pass_opened(self, pass_: Pass, loader: Loader) -> None:
        if self.spool.is_deleted():
            self._restore_spool()
        self._start_writer.update()
        self._generators.wake(is_new_loader=pass_.number == 1)
        if self.spool.identity.world_size > 1:
            self._monitor_collectives()
        for other in [other for other in self._intake.passes if other.is_over and not other.ended]:
            self._tracker.binder.drop(other.ahead)
            other.ahead = []
        notes = self._intake.open(pass_, loader)
        pass_.length = loader.length if pass_.number == 1 and loader.has_indices else None
        pass_.in_workers = WorkerRecorder(notes.where, notes.record)
        if loader.draws_in_rank:
            pass_.on_draw = functools.partial(fetch_notes.write, self.spool.fetching, notes.fetching)
        self._screening.pass_opened(pass_.source.key)
        self._tasks.pass_opened(pass_.source, loader.dataset)

    def fetch_starting(self, pass_: Pass) -> None:
        notes: PassNotes = pass_.payload
        notes.rng, notes.fetch_began = None if notes.has_workers else self._generators.read(), perf_counter()
        notes.fetching["position"] = pass_.fetched
        if not pass_.on_draw:
            fetch_notes.write(self.spool.fetching, notes.fetching, None)

    def fetched(self, fetch: Fetch) -> None:
        pass_, kind = fetch.pass_, fetch.pass_.source.kind
        wait = perf_counter() - pass_.payload.fetch_began if kind is SourceKind.LOADER else 0.0
        parts = take_apart(fetch.batch)
        if not pass_.fetched or kind is not SourceKind.LOADER:
            self._look_for_device(parts.leaves.values())
        stored = self._intake.store(fetch, parts, wait)
        try:
            repaired = None if kind is SourceKind.INPUTS else self._screening.admit(fetch, parts.leaves)
        except BadBatchError:
            if kind is SourceKind.LOADER:  # it is the evidence
                self._errors.refuse(fetch)
            raise
        if repaired:
            self._window.release(stored)
            fetch.batch, fetch.indices = repaired
            fetch.payload = fetch.built_with = pass_.payload.rng = None
            self._intake.store(fetch, take_apart(fetch.batch), wait)

    def fetch_failed(self, fetch: Fetch, error: Exception) -> None:
        self._errors.fetch_failed(fetch)

    def delivered(self, fetch: Fetch) -> None:
        stored, pass_, tracker = fetch.payload, fetch.pass_, self._tracker
        updates, trains = tracker.histories.current.updates, pass_.source.trains
        is_epoch = pass_.source.kind is SourceKind.LOADER and (
            self._last_epoch is None or (trains and is_grad_enabled())
        )
        epoch = pass_.epoch if is_epoch else None if is_grad_enabled() and pass_.number == 1 else self._last_epoch
        stored.record |= {
            "rng": self.spool.rng.number_of(self._generators.read(self.device.rng_state())),
            "in_order": pass_.in_order or pass_.held,
            "epoch": epoch if tracker.epoch is None else tracker.epoch,
            "optimizer_step": updates + 1 if updates and trains else None,
        }
        ring = self.spool.fetches
        while not ring.put(ring.last + 1, pack(stored.record)):
            stored.fields.pop()  # statistics give way; the rest of a record always fits
        stored.number = ring.last
        if self._window.bytes > self.spool.budget and len(tracker.binder.pending) > 1:
            tracker.binder.drop(tracker.binder.pending[:1])

    def fetch_dropped(self, fetch: Fetch) -> None:
        self._window.release(stored := fetch.payload)
        if stored.followed:
            self._screening.learning.forget(stored.followed)
            stored.followed = None

    def pass_ended(self, pass_: Pass) -> None:
        ended = pass_.source.key, pass_.number
        self.add_notice(Notice(kind="pass_ended", step=self._tracker.steps, ended_pass=ended))

    # Steps

    def step_began(self, step: Step, inputs: Any) -> None:
        if self.spool.is_deleted():
            self._restore_spool()
        if self._device_generation != self._models.generation or step.pass_.bound == 1:
            self._device_generation = self._models.generation
            weights = [weight.tensor for weight in self._models.weights()]
            self._look_for_device([*weights, *tensors_in(inputs)])
            if other := devices.unreadable_type(weights):
                return self._leave_unwatched(other)
        measures = self._measures = Measures(step.number, [], self.device, self.spool.values.cells)
        numbers = []
        for fetch in step.fetches:
            stored: Stored = fetch.payload
            measures.batches.append(stored)
            numbers.append(stored.number)
            while stored.on_device:
                measures.put_bounds(*stored.on_device.popitem())
        self._window.steps.append(measures)
        self._write_beginning(step, numbers[:_MAX_BATCHES_PER_STEP])
        if measures.started >= self._memory.due:
            self._memory.read(step, self._tracker.histories.current.updates, self.spool.identity.device.index)
        if self._health.waiting:
            self._health.catch_up()
        self._window.trim(self.spool.budget - self._weights.bytes_held)
        self._weights.keep(step.number, self._health.last_good, self.device, self.spool.budget - self._intake.reserved)
        if step.number <= 2 or measures.started > self._next_period:
            self._do_periodic_work(step, inputs)
        if self.spool.identity.world_size > 1:
            self._monitor_collectives()
        if self._peers:
            self._peers.begin(measures)

    def _leave_unwatched(self, device_type: str) -> None:
        warn_once("device", f"this job is not watched: its model is on {device_type}, and only CPU and CUDA are read")
        self._is_stopped = True
        self._stop_monitoring()
        self._screening.learning.stop()
        self.spool.mark_stopped(f"the model is on {device_type}")
        self._tracker.stop(self)

    def _write_beginning(self, step: Step, fetches: list[int]) -> None:
        episodes = self._health.episodes
        if len(rates := self._models.rates()) > layout.MAX_RATES:
            warn_once("rates", f"recording the learning rates of the first {layout.MAX_RATES} parameter groups only")
        self._measures.begun = StepBegun(
            fetches=fetches,
            rng=None
            if step.pass_.at_fetch
            else self.spool.rng.number_of(self._generators.read(self.device.rng_state())),
            rates=self.spool.rates.number_of(rates[: layout.MAX_RATES]),
            first_rate=rates[0] if rates and rates.count(rates[0]) == len(rates) else None,  # until an optimizer steps
            time=time.time(),
            epoch=None,
            training=step.training,
            at_fetch=step.pass_.at_fetch,
            episode=episodes.frozen_at(step.number) if episodes.count else None,
        )
        self.model_changed()

    def model_changed(self) -> None:
        """Writes the open step's record, with its place in its model's history."""
        tracker, begun = self._tracker, self._measures.begun
        assert tracker.step and begun
        step, history = tracker.step, tracker.histories.current
        pass_ = tracker.epoch_pass(step) if tracker.regrouped else step.pass_
        # An evaluation may run with gradients too. A loader's first step does not show which it is.
        may_train = step.training and (pass_.source.trains or history.newest is None)
        if pass_.source.kind is SourceKind.LOADER and (may_train or self._last_epoch is None):
            self._last_epoch = pass_.epoch
        is_unclear = step.training and not may_train and not pass_.source.ended_steps and not pass_.told_epoch
        begun.epoch = tracker.epoch if tracker.epoch is not None else None if is_unclear else self._last_epoch
        # None until an optimizer has stepped: it may count from a checkpoint, or be none that lastgood sees.
        begun.optimizer_step = history.updates + 1 if history.updates and step.training else None
        if (optimizer := history.optimizer and history.optimizer()) or history.number > 1:
            begun.first_rate = rate_of(optimizer.param_groups[0]) if optimizer else None
        record = vars(begun)
        if history.number > 1:
            since = history.since if history is tracker.histories.last_trained or not step.training else step.number
            record = record | {"model": vars(LaterModel(number=history.number, kind=history.kind, since=since))}
        self.spool.steps.put(step.number, pack(record))

    def _do_periodic_work(self, step: Step, inputs: Any) -> None:
        if step.number == 1:
            note_stage_inputs(self.spool.folder, inputs)
            self._screening.declare()
        self.spool.describe(self.spool.identity.device, self._weights.sharded)
        self._start_writer.update()
        if self._measures.started > self._next_period:
            self._next_period = self._measures.started + _PERIOD_SECONDS
            self.spool.ensure_relay(running=True)

    def _keep_weights_at_fault(self, step: Step) -> None:
        room = self.spool.budget - self._intake.reserved
        self._weights.keep(step.number, self._health.last_good, self.device, room, at_fault=True)

    def tracked(self, name: str, tensor: Tensor) -> None:
        if self._tracker.step and isinstance(tensor, Tensor):
            self._measures.put_range(str(name), tensor)

    def checked(self, condition: Tensor | bool, message: str) -> None:
        self._measures.put_check(condition, ScriptCheck(str(message)[:300], frames.here()))

    def backward_starting(self, gradients: Any) -> None:
        if step := self._tracker.step:
            root = getattr(step.loss, "grad_fn", None)
            self._graph = torch_private.next_node_number() - step.first_node, type(root)
            self.loss_found(step)

    def loss_found(self, step: Step) -> None:
        measures = self._measures
        measures.forward_seconds = measures.forward_seconds or perf_counter() - measures.started
        if step.loss is not None:
            measures.put("loss", step.loss)

    def backward_done(self) -> None:
        if step := self._tracker.step:
            self._owes_norm = self._gate.reads_gradients
            if not self._owes_norm:
                trained = [] if torch_private.are_gradients_in_flight() else self._models.trained()
                self._note_gradients(step, gradient_norm(trained, self._measures.device))
            else:
                self._measures.flush()

    def gate_read_gradients(self, norm: Tensor | float | None) -> None:
        if self._owes_norm and self._tracker.step:
            self._note_gradients(self._tracker.step, norm)

    def _note_gradients(self, step: Step, norm: Tensor | float | None) -> None:
        measures, self._owes_norm = self._measures, False
        if norm is not None:
            measures.put("gradient_norm", norm)
        if step.scale is not None:
            measures.put("scale", step.scale)
        if self._peers:
            self._peers.note_sums(measures)
        if measures.on_device:
            measures.flush()
        elif measures.may_be_bad and not step.optimized and _is_non_finite(measures.on_host):
            self._keep_weights_at_fault(step)  # before the optimizer spreads the NaN

    def optimizer_stepping(self, optimizer: torch.optim.Optimizer) -> None:
        self._state.sees_updates, step = True, self._tracker.step
        if self._settings.on_fault == "record" and step and not step.optimized and self._measures.may_be_bad:
            self._health.look_before_update(self._measures)

    def scaler_stepping(self, scaler: Any, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer_stepping(optimizer)

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if self._settings.on_fault == "record":
            self._state.note_update(self._tracker.steps)

    def step_ended(self, step: Step) -> None:
        measures, spent = self._measures, self._tracker.seconds
        if self._owes_norm:  # the update that the gate expected has not come
            self._note_gradients(step, gradient_norm(self._models.trained(), measures.device))
        rate = measures.begun.first_rate if measures.begun else None
        measures.task = self._tasks.of(step, self._tracker.histories.current, self._graph, rate)
        measures.is_skipped = step.training and not step.backwards
        if step.loss is not None:
            measures.put("loss", step.loss)
        if self._gate.of_step:
            measures.put("guard", self._gate.of_step.code)
            measures.gating = self._gate.of_step._replace(code=0.0)
        if self._screening.has_mended:
            measures.on_host["mended"], self._screening.has_mended = 1.0, False
        if self._peers:
            self._peers.end(step, measures)
        if measures.on_device:
            measures.flush()
        ended = StepEnded(
            seconds=perf_counter() - measures.started,
            forward=measures.forward_seconds,
            hook=spent - self._hook_seconds,
            values=measures.on_host,
            on_device=list(measures.on_device),
            own_shards=measures.exchanged.own_shards if measures.exchanged and self.spool.identity.sharded else 0,
        )
        self._hook_seconds = spent
        self.spool.ends.put(step.number, pack(vars(ended)))
        self._health.post(measures)
        for stored in measures.batches:
            if stored.followed:
                self._screening.conclude(stored.followed)
                stored.followed = None

    # What the protector tells and asks

    def gate_waited(self) -> None:
        """Judges the earlier steps, which the gate's wait has shown while their state is still there."""
        self._health.catch_up()

    def update_passed(self) -> None:
        self._state.note_update(self._tracker.steps)

    def update_dropped(self, decision: Decision, update: int) -> None:
        """Notes a dropped update. Once for each cause, it keeps this rank's shards for the culprit's replay."""
        self._health.update_dropped(decision, update)
        if (cause := (decision.code, self._gate.healed)) not in self._causes_with_shards:
            self._causes_with_shards.add(cause)
            if shards := self._state.shards_for_peer(self._tracker.steps, self.spool.identity):
                documents.write(self.spool.folder / layout.SHARDS, shards)

    def gate_stopping(self, decision: Decision, since_update: int) -> None:
        self._health.stopping(decision, since_update)

    def newly_blamed(self) -> BlamedSamples | None:
        return self.spool.newly_blamed()

    def memory_growth(self, pool: Pool) -> Growth | None:
        return self._memory.growth(pool)

    def take_fault(self) -> int:
        return self._health.take_fault()

    # Endings

    def failed(self, error: BaseException) -> None:
        if self.spool.ending.error:
            return
        self._reserve.release()
        described, step = describe_error(error), self._tracker.step
        if described.pool:
            described.model = self._models.size(on_gpu=described.pool == Pool.GPU)
        if not self._is_stopped:
            self._errors.place(described, error)
        if not (self._tracker.steps or described.on_device) and (in_use := devices.describe_current_gpu()):
            self.spool.describe(in_use, self._weights.sharded)  # no step has shown it, yet the script will ask for it
        if described.family == Family.UNUSED_PARAMETERS and self._peers:
            described.unused = self._peers.unused_parameters(error)
        if not (described.on_device or self._is_stopped) and self.spool.is_deleted():
            self._restore_spool()
        self.spool.ending.note(described)
        if described.on_device:
            self._is_stopped = True
            self._tracker.stop()
        elif step and not self._is_stopped and not step.optimized and described.family and not described.pool:
            self._keep_weights_at_fault(step)

    def exiting(self) -> None:
        if not self._is_stopped and self.spool.is_deleted():
            self._restore_spool()
        self.spool.ending.note(exited=True)
        if self._is_stopped:
            return
        self._screening.learning.stop()
        error, step = self.spool.ending.error, self._tracker.step
        gave_up = error and error.family == Family.HOST_ERROR and step and self._measures.has("loss")  # maybe at a NaN
        if not (error and error.family) or gave_up or (step and step.backwards):
            self._tracker.end_step("exit")
        self._health.wait_at_exit()
        self.spool.ensure_relay()

    def part_ended(self, error: BaseException | None) -> None:
        """Ends the rank as far as the relay can tell. The next cell that trains gets a spool of its own."""
        if error:
            self.failed(error)
        self.exiting()
        noted, tracker = self.spool.ending.error, self._tracker
        has_frozen = self._health.episodes.count or self._health.spikes.spikes
        cells.ran.has_fault = bool(has_frozen or (noted and (noted.family or noted.on_device)))
        is_quiet = not (self._is_stopped or self._health.waiting or tracker.step or tracker.binder.pending)
        self.spool.leave()
        tracker.start_over()
        self._stop_monitoring()
        tracker.replace(self, self._standby)
        tracker.stopped = tuple(each for each in tracker.stopped if each is not self)
        if is_quiet:
            pages.release_all()
        elif self._is_stopped:  # the device may have failed, and freeing its memory would touch it
            pages.keep_forever(self)

    def _stop_monitoring(self) -> None:
        collectives.set_tap(None)
        if self._peers:
            self._tracker.replace(self._peers)

    def broke(self, error: Exception) -> None:
        """Stops recording. If our op was only the first to meet a failed device, that is noted as the job's fault."""
        with self._reserve.lent():
            self._is_stopped, described = True, describe_error(error)
            self._stop_monitoring()
            if described.on_device:
                return self.spool.ending.note(described)
            _warn_stopped(error, described.pool)
            self.spool.mark_stopped(described.traceback)
            self._screening.learning.stop()
