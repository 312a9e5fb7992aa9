"""Records each step in the spool before it runs."""

import time
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import torch

from lastgood.batches.sources import Fetch, Pass
from lastgood.batches.structure import tensors_in
from lastgood.guards import limits
from lastgood.hook.arrivals import Arrivals
from lastgood.hook.device import devices, pages
from lastgood.hook.device.gradient_norm import gradient_norm
from lastgood.hook.health.confirmer import Confirmer
from lastgood.hook.health.measures import Check, Measures
from lastgood.hook.peers import pending
from lastgood.hook.peers.dealings import Dealings
from lastgood.hook.protection.skips import Skips
from lastgood.hook.protection.training import Training
from lastgood.hook.rank.spool_writer import SpoolWriter
from lastgood.hook.rank.start import StartWriter
from lastgood.hook.screening import Screening
from lastgood.hook.state.exact_state import BufferOf, ExactState
from lastgood.hook.state.intake import Intake
from lastgood.hook.state.stage_inputs import note_stage_inputs
from lastgood.hook.state.weights import WeightCopier
from lastgood.hook.state.window import Entry, Stored
from lastgood.intercept import cells, collectives, events
from lastgood.intercept.boundary import boundary
from lastgood.intercept.events import Opened, Replacement
from lastgood.records.kinds import Family, SourceKind
from lastgood.records.spool import Notice, StepBegun, StepEnded
from lastgood.settings import Settings
from lastgood.spool.layout import MAX_RATES
from lastgood.spool.packing import pack
from lastgood.steps.errors import describe_error, is_plain, is_worth_a_replay
from lastgood.steps.tracker import Step, StepTracker
from lastgood.system import frames
from lastgood.system.warnings import warn_once
from lastgood.tensors import rng, torch_private

_CHORES_SECONDS = 1.0
_MAX_BATCHES_PER_STEP = 16


class Recorder:
    """Costs nothing until the process fetches a batch or calls a model: launchers and workers never do."""

    def __init__(
        self,
        settings: Settings,
        cwd: str,
        variables: dict[str, str],
        device_for: Callable[[torch.Tensor], devices.Device | None] = devices.device_for,
        by_watch: bool = False,
    ) -> None:
        self.settings, self._policy = settings, settings.on_fault
        self.is_open = False
        self.device: devices.Device = devices.CpuDevice()
        self.tracker: StepTracker[Stored] = StepTracker(self)
        self._models, self._binder = self.tracker.models, self.tracker.binder
        self._start = (cwd, variables)
        self.device_for, self._by_watch = device_for, by_watch
        self.declared = limits.declared_in(settings.limits)
        self.measures: Measures  # of the open step
        self._last_epoch: int | None = None  # a loop without a loader has none
        self._next_chores = self._hook_seconds = 0.0
        self._device_generation = -1
        self._stopped = False
        self._dealings: Dealings | None = None
        self.skips = Skips(settings, self.tracker.namers, Training(self.tracker))
        # A protector sets these.
        self.buffer_before_step: BufferOf | None = None
        self.has_guards = False

    def handle(self, event: events.Event) -> Opened | Replacement | None:
        if self._stopped and isinstance(event, events.GivingUp):
            return None
        answer = self.tracker.handle(event)
        if self._dealings:
            self._dealings.handle(event)
        match event:
            case events.FetchStarting(pass_):
                self._arrivals.before_fetch(pass_)
            case events.Fetched():
                return self._arrivals.after_fetch(event)
            case events.FetchFailed(pass_, _, indices, envelope):
                self._arrivals.failed_fetch = pass_, indices, envelope
            case events.OptimizerStepping(_, None) | events.ScalerStepping() if self.is_open:
                self.confirmer.state.sees_updates = True
                if self.settings.on_fault == "record" and self.tracker.step and not self.tracker.step.optimized:
                    self.confirmer.look_before_update(self.measures)
            case events.OptimizerStepped() if self.is_open and self.settings.on_fault == "record":
                self.confirmer.state.note_update(self.tracker.steps)
            case events.PassOpening(loader, held):
                return self._open_pass(loader, held)
            case events.PassStarted(pass_, iterator):
                pass_.outlive_loader(iterator)
            case events.PassEnded(pass_):
                ended = pass_.source.key, pass_.number
                self.spool.add_notice(Notice(kind="pass_ended", step=self.tracker.steps, ended_pass=ended))
            case events.Tracked(name, tensor) if self.tracker.step and isinstance(tensor, torch.Tensor):
                self.measures.put_range(str(name), tensor)
            case events.Checked(condition, message):
                self.tracker.begin_step_for_check()
                if self.tracker.step:
                    self.measures.put_check(condition, Check(str(message)[:300], frames.here()))
            case events.LimitDeclared():
                self._declare(limits.declared(*event))
            case events.OtherThreadTrains(watched):
                warn_once("threads", f"several threads train at once, and only {watched} is watched")
                if self.is_open:
                    self._screening.learning.leave_this_thread()
            case events.Failed(error) if self.is_open and not self.spool.ending.error:
                self._failed(error)
            case events.Exiting() if self.is_open:
                self._exiting()
            case events.CellEnded(error) if self.is_open:
                self._cell_ended(error)
        return answer

    def _open(self) -> None:
        if not self.is_open:
            self.spool = SpoolWriter(self.settings, *self._start)
            self.is_open = True
            self._start_writer = StartWriter(
                self.spool.folder, by_watch=self._by_watch, keeps_sources=self.settings.keep_sources
            )
            self._start_writer.update()
            self._intake = Intake(self.spool, self.settings.batch_contents, self._device_of)
            self._window = self._intake.window
            self._weights = WeightCopier(self.spool.folder, self._models)
            self._screening = Screening(self.settings, self.spool, self.declared, self.skips)
            self._screening.has_guards, self.skips.job = self.has_guards, self.spool.identity.job
            self._arrivals = Arrivals(self.settings, self.tracker, self._intake, self._screening)
            state = ExactState(self.settings, self._models, self.buffer_before_step)
            evidence = (self.spool, self._window, self._weights)
            self.confirmer = Confirmer(*evidence, self._screening, state, self._policy)
            self._next_chores = perf_counter() + _CHORES_SECONDS

    def only_record(self) -> None:
        """The gate has no more say: from now on a bad step is evidence, and is not dropped."""
        self._policy, self.has_guards = "record", False
        if self.is_open:
            self.confirmer.policy, self._screening.has_guards = self._policy, False
            self.confirmer.state.sees_updates = False

    def _restore_if_deleted(self) -> None:
        def the_rest() -> None:
            self._intake.restore()
            self._weights.restart()
            self._start_writer.restore()
            if self._dealings:
                pending.answer_questions(self.spool.folder)

        if not self._stopped and self.spool.is_deleted():
            warn_once("deleted", "the spool was deleted, as at a logout; it is made again and training goes on")
            self.spool.restore(the_rest)

    def _device_of(self, values: Iterable[Any]) -> devices.Device:
        if isinstance(self.device, devices.CpuDevice):
            for value in values:
                if isinstance(value, torch.Tensor) and (found := self.device_for(value)):
                    self.device, self._screening.learning.on_device = found, True
                    self._weights.restart()
                    self.spool.values.use(found)
                    self.spool.describe(found.describe(), self._weights.sharded)
                    break
        return self.device

    def _declare(self, limit: limits.Limit) -> None:
        self.declared[:] = [*(other for other in self.declared if other.field != limit.field), limit]
        if self.is_open:
            self._screening.publish()

    # Batches

    def _open_pass(self, loader: Any, held: bool) -> Opened:
        self._open()
        self._restore_if_deleted()
        self._start_writer.update()
        self._meet_peers()
        return self._arrivals.open_pass(loader, held)

    def loose_batch(self, pass_: Pass, batch: Any, indices: Any) -> tuple[Stored, None]:
        self._open()
        return self._arrivals.loose_batch(pass_, batch, indices)

    def delivered(self, fetch: Fetch[Stored]) -> None:
        record, pass_ = fetch.payload.record, fetch.pass_
        record.rng, record.in_order, record.epoch = (
            self._keep_rng(),
            pass_.in_order or pass_.held,
            self._epoch(pass_.epoch if pass_.source.kind == SourceKind.LOADER else self._last_epoch),
        )
        record.optimizer_step = self._next_update() if pass_.source.trains else None
        fetch.payload.number = self.spool.add_fetch(record)
        if self._window.bytes > self.spool.budget and len(self._binder.pending) > 1:
            self._binder.drop(self._binder.pending[:1])

    def _keep_rng(self) -> int | None:
        return self.spool.rng.number_of(rng.read(self.device.rng_state()))

    def _next_update(self) -> int | None:
        """None until an optimizer has stepped: it may count from a checkpoint, or be none that lastgood sees."""
        return self.tracker.updates + 1 if self.tracker.updates else None

    def _epoch(self, counted: int | None) -> int | None:
        return counted if self.tracker.epoch is None else self.tracker.epoch

    # Steps

    def step_began(self, step: Step[Stored], inputs: Any) -> None:
        self._restore_if_deleted()
        if self._device_generation != self._models.generation or step.pass_.bound == 1:
            self._device_generation = self._models.generation
            self._device_of([*(weight.tensor for weight in self._models.weights()), *tensors_in(inputs)])
        batches = [fetch.payload for fetch in step.fetches]
        measures = self.measures = Measures(Entry(step.number, batches), self.device, self.spool.values.cells)
        self._window.entries.append(measures.entry)
        self._write_beginning(step)
        if step.number == 1:
            note_stage_inputs(self.spool.folder, inputs)
        self.confirmer.catch_up()
        self._arrivals.release_dropped()
        self._window.trim(self.spool.budget - self._weights.bytes_held)
        self._keep_weights(step.number)
        for stored in batches:
            while stored.on_device:
                measures.put_bounds(*stored.on_device.popitem())
        if step.number <= 2 or measures.started > self._next_chores:
            self.spool.describe(self.spool.identity.device, self._weights.sharded)
            self._start_writer.update()
        if measures.started > self._next_chores:
            self._next_chores = measures.started + _CHORES_SECONDS
            self.spool.look_after_relay(running=True)
        self._meet_peers()
        if self._dealings:
            measures.earlier_updates = self.tracker.updates
            self._dealings.step_began(measures)

    def _meet_peers(self) -> None:
        if self._dealings is None and self.spool.identity.world_size > 1 and torch.distributed.is_available():
            self._dealings = Dealings(self.tracker, self.spool, taps=self.settings.tap)

    def _write_beginning(self, step: Step[Stored]) -> None:
        if step.pass_.source.kind == SourceKind.LOADER and (step.training or self._last_epoch is None):
            self._last_epoch = step.pass_.epoch
        if len(rates := self._models.rates()) > MAX_RATES:
            warn_once("rates", f"recording the learning rates of the first {MAX_RATES} parameter groups only")
        begun = StepBegun(
            fetches=[fetch.payload.number for fetch in step.fetches[:_MAX_BATCHES_PER_STEP]],
            rng=None if step.pass_.at_fetch else self._keep_rng(),
            rates=self.spool.rates.number_of(rates[:MAX_RATES]),
            first_rate=rates[0] if rates else None,
            time=time.time(),
            epoch=self._epoch(self._last_epoch),
            training=step.training,
            optimizer_step=self._next_update() if step.training else None,
            at_fetch=step.pass_.at_fetch,
            episode=self.confirmer.health.episode_at(step.number),
        )
        self.spool.steps.put(step.number, pack(begun))

    def _keep_weights(self, number: int, at_fault: bool = False) -> None:
        room = self.spool.budget - self._intake.reserved
        self._weights.keep(number, self.confirmer.last_good, self.device, room, at_fault=at_fault)

    def loss_known(self, step: Step[Stored]) -> None:
        measures = self.measures
        measures.forward_seconds = measures.forward_seconds or perf_counter() - measures.started
        if step.loss is not None:
            measures.put("loss", step.loss)
        step.loss = None

    def gradients_known(self, step: Step[Stored]) -> None:
        measures, trained = self.measures, [] if torch_private.are_gradients_in_flight() else self._models.trained()
        if (norm := gradient_norm(trained, measures.device)) is not None:
            measures.put("gradient_norm", norm)
        if step.scaler and (scale := torch_private.loss_scale(step.scaler())) is not None:
            measures.put("scale", scale)
        if self._dealings:
            self._dealings.note_sums(measures)
        measures.flush()
        if not measures.on_device and not step.optimized and self.confirmer.health.looks_faulty(measures.on_host):
            self._keep_weights(step.number, at_fault=True)  # before the optimizer spreads the NaN

    def step_ended(self, step: Step[Stored]) -> None:
        measures, spent = self.measures, boundary.seconds
        if step.loss is not None:
            measures.put("loss", step.loss)
        if self._screening.has_mended:
            measures.on_host["mended"], self._screening.has_mended = 1.0, False
        if self._dealings:
            measures.ends_update = step.optimized or not self.tracker.updates
            self._dealings.step_ended(step, measures)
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
        self.spool.ends.put(step.number, pack(ended))
        self.confirmer.post(measures)
        for stored in measures.entry.batches:
            if stored.followed:
                self._screening.conclude(stored.followed, self._models.generation)
                stored.followed = None

    # Endings

    def _failed(self, error: BaseException) -> None:
        described, step = describe_error(error), self.tracker.step
        is_open_to_replay = is_plain(described) and self.settings.replay and not self._stopped
        is_unbuilt = is_open_to_replay and described.in_loader and self._arrivals.keep_unbuilt()
        described.before_forward = is_unbuilt or (
            not self._stopped and self._arrivals.came_before_forward(error, described)
        )
        fetch = self._binder.pending[-1] if described.before_forward else step.fetches[0] if step else None
        is_on_record = is_open_to_replay and is_unbuilt == described.in_loader
        if is_on_record and fetch and is_worth_a_replay(described, fetch.pass_.source.ended_steps):
            described.family = Family.HOST_ERROR
        if described.family == Family.UNUSED_PARAMETERS and self._dealings:
            described.unused = self._dealings.unused_parameters(error)
        if not described.on_device:
            self._restore_if_deleted()
        self.spool.ending.note(described)
        if described.on_device:
            self._stopped = True
            boundary.stop()
        elif step and not self._stopped and not step.optimized and described.family:
            self._keep_weights(step.number, at_fault=True)

    def _exiting(self) -> None:
        self._restore_if_deleted()
        self.spool.ending.note(exited=True)
        if self._stopped:
            return
        self._screening.learning.stop()
        error, step = self.spool.ending.error, self.tracker.step
        gave_up = error and error.family == Family.HOST_ERROR and step and self.measures.has("loss")  # maybe at a NaN
        if not (error and error.family) or gave_up or (step and step.backwards):
            self.tracker.end_step()
        self.confirmer.wait_at_exit()
        self.spool.look_after_relay()

    def _cell_ended(self, error: BaseException | None) -> None:
        """To the relay the rank ends here. The next cell that trains gets a spool of its own."""
        if error and not self._stopped:
            self.tracker.giving_up(error)
        if error and not self.spool.ending.error:
            self._failed(error)
        self._exiting()
        noted = self.spool.ending.error
        cells.ran.has_fault = bool(self.confirmer.health.episodes or (noted and (noted.family or noted.on_device)))
        is_quiet = self.confirmer.has_caught_up and not (self.tracker.step or self._binder.pending)
        self.spool.leave()
        self.tracker.start_over()
        self.is_open, self.device, self._device_generation = False, devices.CpuDevice(), -1
        self._last_epoch = self._dealings = None
        collectives.observe(None)
        if not self._stopped:  # else the device has failed, and freeing its memory would touch it
            if is_quiet:
                pages.release_all()
            del self.spool, self._arrivals, self._intake, self._window, self._weights, self._screening, self.confirmer

    def broke(self, error: Exception) -> None:
        """Our own op may be the first to meet a failed device. That is the job's fault, not ours."""
        self._stopped = True
        collectives.observe(None)
        described = describe_error(error)
        if self.is_open and described.on_device:
            self.spool.ending.note(described)
            return
        warn_once("broke", f"stopped recording; training goes on: {type(error).__name__}: {error}")
        if self.is_open:
            self.spool.mark_stopped(described.traceback)
            self._screening.learning.stop()
