"""Records each step in the spool before it runs, and freezes the evidence when one turns out non-finite."""

import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from lastgood import documents, places
from lastgood.hook import devices, torch_private
from lastgood.hook.arena import Arena
from lastgood.hook.batch_writer import Destination, Written, write_batch
from lastgood.hook.boundary import boundary, warn_once
from lastgood.hook.ending import describe_error
from lastgood.hook.health import Health
from lastgood.hook.measures import Measures
from lastgood.hook.rng import RngReader
from lastgood.hook.sources import LOADER, Fetch, Pass
from lastgood.hook.spool_writer import SpoolWriter
from lastgood.hook.structure import Parts, take_apart, tensors_in
from lastgood.hook.taps.workers import Envelope
from lastgood.hook.tracker import Step, StepTracker
from lastgood.hook.weights import WeightKeeper
from lastgood.hook.window import MAX_STEPS, MIN_STEPS, Entry, Stored, Window
from lastgood.settings import Settings
from lastgood.spool import layout
from lastgood.spool.batch_files import to_json

_CHORES_SECONDS = 1.0
_ARENA_BYTES = 256 << 20
_EXIT_WAIT_SECONDS = 2.0
_MAX_RATES = 12


@dataclass
class PassNotes:
    destination: Destination
    in_workers: bool
    ahead: int  # batches that workers hold ready
    has_indices: bool
    loader: Any  # a weak reference
    quarantined: Any = None


class Recorder(StepTracker):
    """Costs nothing until the process fetches a batch or calls a model: launchers and workers never do."""

    def __init__(
        self,
        settings: Settings,
        cwd: str,
        variables: dict[str, str],
        device_for: Callable[[torch.Tensor], devices.Device | None] = devices.device_for,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.spool: SpoolWriter | None = None
        self.device: devices.Device = devices.CpuDevice()
        self._start = (cwd, variables)
        self._device_for = device_for
        self._rng = RngReader()
        self._health = Health()
        self._unconfirmed: deque[Measures] = deque()
        self._confirmed = 0
        self._arena: Arena | None = None
        self._frozen: Path | None = None
        self._open_passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._prefixes = 0
        self._reserved = 0  # bytes that the batches need, before the weights get any
        self._last_epoch = 0
        self._next_chores = self._hook_seconds = 0.0
        self._device_generation = -1
        self._stopped = False

    def _opened(self) -> SpoolWriter:
        if self.spool is None:
            self.spool = SpoolWriter(self.settings, *self._start)
            self._window = Window(self.spool.folder)
            self._weights = WeightKeeper(self.spool.folder, self.models)
            self._next_chores = perf_counter() + _CHORES_SECONDS
        return self.spool

    # Batches

    def _notes(self, loader: Any) -> PassNotes:
        spool, workers = self._opened(), getattr(loader, "num_workers", 0)
        ahead = workers * (loader.prefetch_factor or 0) if workers else 0
        self._prefixes += 1
        share = spool.budget // (MIN_STEPS + ahead + 3)
        destination = Destination(str(spool.folder), str(self._prefixes), share, self.settings.batch_contents)
        has_indices = loader is None or not isinstance(loader.dataset, torch.utils.data.IterableDataset)
        return PassNotes(destination, workers > 0, ahead, has_indices, None if loader is None else weakref.ref(loader))

    def open_pass(self, loader: Any, held: bool) -> tuple[Pass, Destination]:
        notes = self._notes(loader)
        pass_ = self.new_pass(loader, held)
        pass_.extra = notes
        for other in list(self._open_passes):
            if other.is_over and not other.ended:
                self.binder.dropped += other.ahead
                other.ahead = []
            if other.extra.loader() is loader and loader.persistent_workers:
                notes.destination = other.extra.destination  # those workers keep what they were started with
                other.ended = True
        self._release_dropped()
        if notes.in_workers:
            self._window.sweep({other.extra.destination.prefix for other in self._open_passes if not other.is_over})
        self._open_passes.add(pass_)
        return pass_, notes.destination

    def before_fetch(self, pass_: Pass, caller: FrameType) -> tuple[float, bytes]:
        super().before_fetch(pass_, caller)
        rng = b"" if pass_.extra.in_workers else self._rng.read()
        return perf_counter(), rng

    def after_fetch(
        self, pass_: Pass, batch: Any, before: tuple[float, bytes], indices: Any, envelope: Envelope | None
    ) -> tuple[Any] | None:
        wait, rng, written = perf_counter() - before[0], before[1], None
        if envelope is not None:
            indices, rng, written = envelope.indices, envelope.rng, envelope.written
        indices = indices if pass_.extra.has_indices else None
        written = written or self._write(pass_, batch, take_apart(batch), indices, rng)
        self.add_fetch(pass_, batch, self._store(pass_, written, wait))
        self._release_dropped()
        return None

    def pass_ended(self, pass_: Pass) -> None:
        super().pass_ended(pass_)
        self._opened().add_event("pass_ended", step=self.steps)

    def loose_batch(self, pass_: Pass, batch: Any, indices: Any) -> tuple[Stored, None]:
        pass_.extra = pass_.extra or self._notes(None)
        return self._store(pass_, self._write(pass_, batch, take_apart(batch), indices, b""), 0.0), None

    def _write(self, pass_: Pass, batch: Any, parts: Parts, indices: Any, rng: bytes) -> Written:
        self._find_device(leaf for leaf in parts.leaves.values() if isinstance(leaf, torch.Tensor))
        written = write_batch(batch, parts, pass_.extra.destination, indices, rng, self.device.holds, self._copy_out)
        if self._arena:
            self._arena.end_batch()
        return written

    def _copy_out(self, tensor: torch.Tensor) -> int | None:
        if self._arena is None:
            spool = self._opened()
            capacity = min(spool.budget // 4, _ARENA_BYTES, max(16 << 20, 64 * tensor.nbytes))
            self._arena = Arena(spool.folder, self.device, max(capacity, 4096))
            spool.budget -= capacity
        return self._arena.copy(tensor)

    def _store(self, pass_: Pass, written: Written, wait: float) -> Stored:
        if written.problem:
            warn_once("budget", f"recording less than a whole batch: {written.problem}")
        source = pass_.source
        record = {
            **{"source": source.key[:200], "kind": source.kind, "ordinal": source.ordinal, "pass": pass_.number},
            **{"position": pass_.fetched, "file": written.file, "wait": wait, "fields": written.fields},
        }
        self._reserved = max(self._reserved, written.size * (MIN_STEPS + pass_.extra.ahead + 3))
        stored = self._window.store(record, written.size)
        stored.on_device = written.on_device
        return stored

    def delivered(self, fetch: Fetch) -> None:
        spool, stored = self._opened(), fetch.payload
        stored.record["rng"] = spool.add_rng(self._rng.read(self.device.rng_state()))
        stored.record["in_order"] = fetch.pass_.in_order or fetch.pass_.held
        stored.record["epoch"] = fetch.pass_.epoch if self.epoch is None else self.epoch
        stored.number = spool.add_fetch(stored.record)
        if self._window.bytes > spool.budget and len(self.binder.pending) > 1:
            self.binder.drop(self.binder.pending[:1])

    def _release_dropped(self) -> None:
        while self.binder.dropped:
            self._window.release(self.binder.dropped.pop().payload)

    # Steps

    def _find_device(self, tensors: Any) -> None:
        if isinstance(self.device, devices.CpuDevice) and (
            found := next(filter(None, map(self._device_for, tensors)), None)
        ):
            self._confirm()
            self.device = found
            self._weights.restart()
            self._opened().values.use(found)
            self._opened().describe(device=found.describe())

    def step_began(self, step: Step, inputs: Any) -> None:
        spool, fetch = self._opened(), step.fetches[0]
        if self._device_generation != self.models.generation or fetch.pass_.bound == 1:
            self._device_generation = self.models.generation
            self._find_device([*(weight.tensor for weight in self.models.weights()), *tensors_in(inputs)])
        entry = Entry(step.number, [fetch.payload for fetch in step.fetches])
        step.extra = Measures(entry, self.device)
        self._window.entries.append(entry)
        if step.training and fetch.pass_.source.kind == LOADER:
            self._last_epoch = fetch.pass_.epoch
        rates = (group.get("lr") for group in self.models.groups()[:_MAX_RATES])
        record = {
            "fetches": [stored.number for stored in entry.batches][:16],
            "rng": None if fetch.pass_.at_fetch else spool.add_rng(self._rng.read(self.device.rng_state())),
            "time": time.time(),
            "epoch": self._last_epoch if self.epoch is None else self.epoch,
            "training": step.training,
            "rates": [float(rate) if isinstance(rate, int | float) else None for rate in rates],
            "at_fetch": fetch.pass_.at_fetch,
            "episode": self._health.episode_at(step.number),
        }
        spool.steps.put(step.number, to_json(record).encode())
        self._confirm()
        self._release_dropped()
        self._window.trim(spool.budget - self._weights.bytes_held)
        self._keep_weights(step.number)
        for stored in entry.batches:
            while stored.on_device:
                step.extra.put_range(*stored.on_device.popitem())
        if step.number <= 2:
            spool.describe(sharded=self._weights.sharded)
        if step.extra.started > self._next_chores:
            self._next_chores = step.extra.started + _CHORES_SECONDS
            spool.look_after_relay()

    def _keep_weights(self, number: int, at_fault: bool = False) -> None:
        if self._frozen and not self._frozen.exists():
            self._frozen, self._weights.paused = None, False
        self._weights.keep(
            number, self._confirmed, self.device, self._opened().budget - self._reserved, at_fault=at_fault
        )

    def loss_known(self, step: Step) -> None:
        measures: Measures = step.extra
        measures.forward_seconds = measures.forward_seconds or perf_counter() - measures.started
        if step.loss is not None:
            measures.put("loss", step.loss)
        step.loss = None

    def gradients_known(self, step: Step) -> None:
        measures: Measures = step.extra
        measures.put_gradients(self.models.trained())
        if step.scaler and (scale := torch_private.loss_scale(step.scaler())) is not None:
            measures.put("scale", scale)
        if not measures.on_device and not step.optimized and self._health.looks_faulty(measures.on_host):
            self._keep_weights(step.number, at_fault=True)  # before the optimizer spreads the NaN

    def step_ended(self, step: Step) -> None:
        spool, measures = self._opened(), step.extra
        if step.loss is not None:
            measures.put("loss", step.loss)
        self._write_end(step)
        measures.posted = list(measures.on_device)
        spool.values.post(step.number, list(measures.on_device.values()))
        measures.on_device = {}
        self._unconfirmed.append(measures)
        self._confirm()

    def _write_end(self, step: Step) -> None:
        measures, spent = step.extra, boundary.seconds
        record = {
            **{"seconds": perf_counter() - measures.started, "forward": measures.forward_seconds},
            **{"hook": spent - self._hook_seconds, "values": measures.on_host, "on_device": list(measures.on_device)},
        }
        self._hook_seconds = spent
        self._opened().ends.put(step.number, to_json(record).encode())

    def _confirm(self) -> None:
        while self._unconfirmed:
            measures = self._unconfirmed[0]
            row = self._opened().values.read(measures.entry.number)
            if row is None and len(self._unconfirmed) <= layout.STEP_SLOTS - MAX_STEPS:
                return
            self._unconfirmed.popleft()
            if row is not None:
                self._judge(measures, {**measures.on_host, **dict(zip(measures.posted, row, strict=False))})

    def _judge(self, measures: Measures, values: dict[str, float]) -> None:
        spool, number = self._opened(), measures.entry.number
        fault = self._health.fault_in(values)
        self._window.confirm(measures.entry, fault is None)
        if fault is None:
            self._confirmed = number
        for name, details in measures.checks.items():
            if values.get(name) == 0:
                spool.add_event("check", step=number, **details)
                warn_once(f"check {details['place']}", f"check failed in step {number}: {details['message']}")
        if fault is not None and self._health.note(number, time.monotonic()):
            warn_once("non-finite", f"step {number} is not finite ({fault}); keeping the evidence")
            self._frozen = spool.freeze(self._health.episodes, {"step": number, "what": fault}, self._window.live)
            self._weights.paused = True

    # The script's own calls

    def track(self, name: str, tensor: torch.Tensor) -> None:
        if self.step and isinstance(tensor, torch.Tensor):
            self.step.extra.put_range(str(name), tensor)

    def check(self, condition: Any, message: str) -> None:
        self._begin_unseen_step()
        place = places.here()
        details = {"message": str(message)[:300], "place": place and f"{place.file}:{place.line}"}
        if self.step:
            self.step.extra.put_check(condition, details)

    # Endings

    def failed(self, error: BaseException) -> None:
        if self.spool is None or self.spool.ending.error:
            return
        described = describe_error(error)
        self.spool.ending.note(error=described)
        if described["on_device"]:
            boundary.listener, self._stopped = None, True
        elif self.step and not self._stopped and not self.step.optimized and described["family"]:
            self._keep_weights(self.step.number, at_fault=True)

    def exiting(self) -> None:
        if self.spool is None:
            return
        self.spool.ending.note(exited=True)
        if self._stopped:
            return
        error = self.spool.ending.error
        if not (error and error["family"]) or (self.step and self.step.backwards):
            self.end_step()
        deadline = time.monotonic() + _EXIT_WAIT_SECONDS
        while self._unconfirmed and not error and time.monotonic() < deadline:
            time.sleep(0.002)
            self._confirm()
        self.spool.look_after_relay()

    def broke(self, error: Exception) -> None:
        """Our own op may be the first to meet a failed device. That is the job's fault, and the script meets it next."""
        self._stopped = True
        described = describe_error(error)
        if self.spool and described["on_device"]:
            self.spool.ending.note(error=described)
            return
        warn_once("broke", f"stopped recording; training goes on: {type(error).__name__}: {error}")
        if self.spool:
            documents.write(self.spool.folder / layout.STOPPED, {"reason": described["traceback"]})
