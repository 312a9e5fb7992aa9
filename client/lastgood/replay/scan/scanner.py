"""Drives a scan through the script's own loop: learn each loader's limits, sweep its dataset, move on to the next."""

import functools
import itertools
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch

from lastgood.batches import datasets, naming, refetch
from lastgood.batches.datasets import length_of
from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Pass
from lastgood.batches.structure import take_apart
from lastgood.guards import limits
from lastgood.guards.handlers import is_caught
from lastgood.guards.learning import LEARNING_STEPS, FollowedBatch, Learning
from lastgood.guards.preconditions import Violation
from lastgood.intercept.loaders.torch_data import TorchLoader
from lastgood.intercept.patch import Patch
from lastgood.records.captures import ErrorReport
from lastgood.records.conclusions import Failure, FirstNonFinite
from lastgood.records.kinds import NonFinite, Phase
from lastgood.records.places import Site
from lastgood.records.recording import RecordedBatch, RecordedStep
from lastgood.records.replays import ScanPlan, ScanResult
from lastgood.records.scans import BatchFault, LoaderScan
from lastgood.replay.diagnosis import batch_facts
from lastgood.replay.diagnosis.guard import Guard, OpCall
from lastgood.replay.runtime import state
from lastgood.replay.runtime.feeder import Delivery, Supply
from lastgood.replay.runtime.player import Player
from lastgood.replay.runtime.recorded import Recorded
from lastgood.replay.runtime.schedule import DueBatch
from lastgood.replay.scan import chunks
from lastgood.replay.scan.failing_samples import FailingSamples
from lastgood.replay.scan.sweeps import BatchesToTry, Sweep
from lastgood.tensors.torch_private import DisableTorchDispatch

_IDLE_STEPS, _IDLE_SECONDS = 2000, 60  # spent on loaders that are done, while another may still come
_IDLE_PASSES_WHEN_ALL_SEEN = 12
_MORE_DRAWS = "--draws N fetches each sample N times"


@dataclass(eq=False)
class BatchTest:
    """One batch to step on. A loop that fetches ahead gets it again, until a step has run it."""

    make: Callable[[], Any]
    source: str
    teaches: bool = False
    passes: int = 0  # a script may reach the failing op only once in several steps
    done: bool = False
    saw_loss: bool = False
    fault: BatchFault | None = None


@dataclass
class _Idling:
    since: float = field(default_factory=time.monotonic)
    steps: int = 0
    passes: int = 0


class Scanner(Player):
    plan: ScanPlan
    result: ScanResult

    def __init__(self, plan: ScanPlan, recorded: Recorded, folder: Path) -> None:
        super().__init__(plan, plan.resume, recorded, folder)
        self.guard = Guard(self, self.models.path_of)
        self.guard.follows_non_finite, self.guard.on_checked = False, self._checked
        self._learning = Learning()
        self._followed: weakref.WeakKeyDictionary[object, FollowedBatch | None] = weakref.WeakKeyDictionary()
        self._failing = self.wanted[-1] if self.wanted else None
        batches = self._failing.batches if self._failing else []
        self._entry = min(batches, key=lambda one: (not one.unbuilt, one.source != plan.source), default=None)
        self._work: dict[str, BatchesToTry] = {}
        self._tests: dict[str, BatchTest] = {}
        self._good: dict[str, Callable[[], Any]] = {}
        self._operands: dict[str, dict[str, set[int]]] = {}  # per source and checked op, its operands' fingerprints
        self._saved: state.StateCopy | None = None
        self._built: weakref.WeakSet[Any] = weakref.WeakSet()
        self._idle = _Idling()
        self._shown = 0.0
        Patch("torch.utils.data:DataLoader.__init__", self._noting_loader, "finds loaders that are yet to come").apply()

    def _noting_loader(self, original: Callable[..., None]) -> Callable[..., None]:
        def create(loader: Any, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            if not isinstance(loader.dataset, chunks.Chunks):
                self._built.add(loader)

        return create

    # Supplying batches

    def take_over(self, due: DueBatch, loader: Loader) -> Supply | None:
        is_time = due.step is self._failing and due.batch is self._entry
        return self._test_batches(due.batch.source, loader) if is_time else None

    def supply(self, loader: Loader, pass_: Pass) -> Supply:
        if self._failing:
            yield from super().supply(loader, pass_)
            # A loader that is zipped with the scanned one must last as long.
            beside = [
                one
                for one in self._failing.batches
                if one.source == self.feeder.key_of(pass_) and one is not self._entry
            ]
            while beside and self._tests:
                yield self.batches.load(self.batches.good(beside[0].source) or beside[0], loader), Delivery()
            return
        key = pass_.source.key
        yield from self._test_batches(key, loader)
        self._idle.passes += 1
        unseen = self._unseen()
        if not unseen and self._idle.passes > _IDLE_PASSES_WHEN_ALL_SEEN:
            self._end()
        for count in itertools.count() if pass_.endless_epoch else range(loader.length or _IDLE_STEPS):
            self._idle.steps += 1
            if self._idle.steps > _IDLE_STEPS or time.monotonic() - self._idle.since > _IDLE_SECONDS:
                self._end()
            if count and not (pass_.endless_epoch or (unseen and self.plan.full_passes)):
                return
            batch = self._good[key]() if key in self._good else next(loader.start())
            yield batch, Delivery(test=BatchTest(lambda: None, key, done=True))

    def _unseen(self) -> list[Any]:
        scanned = [loader.dataset for loader in self.loaders.values()]
        return [loader for loader in self._built if not any(loader.dataset is dataset for dataset in scanned)]

    def _test_batches(self, key: str, loader: Loader) -> Supply:
        self.loaders[key] = loader
        scan = self.result.loaders.setdefault(key, LoaderScan(loader=key))
        while not scan.done:
            test = self._tests.get(key)
            if (test is None or test.done) and (test := self._next_test(key)) is None:
                break
            batch, delivery = test.make(), Delivery(self._failing or RecordedStep(step=0), test=test)
            if test.teaches:
                self._followed[delivery] = self._learning.follow(self._learning.of(key, None), take_apart(batch).leaves)
            yield batch, delivery
        if self._failing:
            self.finish(done=True)  # an incident has one loader to scan

    def _next_test(self, key: str) -> BatchTest | None:
        """Tells the sweep how the last one went. None once the loader is done."""
        scan, last = self.result.loaders[key], self._tests.get(key)
        work = self._work.get(key) or self._work.setdefault(key, self._scan(key, self.loaders[key], scan))
        try:
            self._tests[key] = BatchTest(work.send(last.fault if last else None), key, teaches=scan.method is None)
        except StopIteration:
            scan.done, self._idle = True, _Idling()
            self.save()
            return None
        return self._tests[key]

    def _by_loading(self, entry: RecordedBatch, sweep: Sweep, scan: LoaderScan) -> None:
        """Scans by loading each sample, after a batch that its loader could not build."""
        good, dataset = self.batches.good(entry.source), sweep.loader.dataset
        is_same = good and good.listing == datasets.listing(dataset)
        indices = self.recorded.header(good).indices if good and is_same else None
        scan.method = "limits"
        with DisableTorchDispatch():
            sweep.by_limits(
                [], None, refetch.samples_of(dataset, indices[:1], None) if isinstance(indices, list) else None
            )
        if not scan.samples and is_same:
            try:
                self.batches.build(entry, sweep.loader)
            except Exception:  # the user's dataset decides what is raised
                scan.incomplete = f"the incident's samples still fail under the job's random draw; {_MORE_DRAWS}"

    def _scan(self, key: str, loader: Loader, scan: LoaderScan) -> BatchesToTry:
        namer = naming.Namer(self.tracker.namers, self.plan.contents)
        is_stream = chunks.is_stream(loader)
        failing = FailingSamples(scan, loader.dataset, namer, is_stream, self._stop_if_download_failed)
        failing.adds_marks = self.plan.marks
        size = None if is_stream else length_of(loader.dataset)
        sweep = Sweep(loader, failing, self.plan.draws, lambda draw, done: self._show(loader, draw, done, size))
        donor, scan.size = None, size
        if self._entry and self._entry.unbuilt:
            return self._by_loading(self._entry, sweep, scan)
        if self.plan.long_sample:
            scan.method = "lengths"
            return sweep.by_length(self.plan.long_sample)
        if self.plan.error_type:
            scan.method = "steps"  # no limit stands for an exception
        if scan.method is None:
            donor, tolerated = yield from self._learn(key, sweep)
            chosen, looks_for_nan, by_steps = self._choose(key, loader, tolerated)
            scan.limits = [limit.published(key) for limit in chosen]
            if chosen or looks_for_nan:
                started = time.monotonic()
                with DisableTorchDispatch():  # even an idle guard doubles the cost of a small op
                    sweep.by_limits(chosen, tolerated if looks_for_nan else None)
                scan.limit_seconds = time.monotonic() - started
            scan.method = "steps" if by_steps else "limits"
            self.save()
        if scan.method == "steps":
            if self._entry and scan.place is None and not (yield self._recorded_batch(loader, fetch_again=False)):
                scan.incomplete = "the incident's own batch passes on today's code; `scan -- COMMAND` needs no incident"
                return
            yield from sweep.by_steps(donor)
        if self._entry and not scan.samples and not scan.incomplete:
            yield from self._check_absence(self._entry, loader, scan)

    def _stop_if_download_failed(self) -> None:
        """A sample that comes over the network fails here, however good it is."""
        if self.network.downloads():
            self.give_up("the dataset fetches its samples over the network")

    def _recorded_batch(self, loader: Loader, *, fetch_again: bool) -> Callable[[], Any]:
        assert self._entry
        return functools.partial(self.batches.load, self._entry, loader, fetch_again)

    def _check_absence(self, entry: RecordedBatch, loader: Loader, scan: LoaderScan) -> BatchesToTry:
        """Checks a scan that found nothing. That shows a fix only if the fault does not depend on the draw."""
        if self.plan.refetch_fails is False:
            scan.incomplete = f"the incident's samples never failed when they were fetched again; {_MORE_DRAWS}"
        elif entry.listing == datasets.listing(loader.dataset) and self.recorded.header(entry).indices is not None:
            fault = yield self._recorded_batch(loader, fetch_again=True)
            if fault:
                scan.incomplete = f"the incident's samples still fail under the job's random draw; {_MORE_DRAWS}"

    def _learn(self, key: str, sweep: Sweep) -> BatchesToTry:
        donor, tolerated = None, set[str]()
        first = (chunk for _ in range(LEARNING_STEPS) for chunk in chunks.read(sweep.loader, 0) if chunk.positions)
        for chunk, _ in zip(first, range(LEARNING_STEPS), strict=False):
            make = functools.partial(sweep.batch_of, chunk, range(len(chunk.positions)), None)
            fault = yield make
            self._good.setdefault(key, make)
            if fault is None:
                donor, self._good[key] = chunk, make
                if self._tests[key].saw_loss:
                    tolerated.update(bad.field for bad in limits.screen(take_apart(chunk.batch).leaves, [], (), None))
        self._learning.stop()
        return donor, tolerated

    def _choose(self, key: str, loader: Loader, tolerated: set[str]) -> tuple[list[limits.Limit], bool, bool]:
        """The limits to check, whether to look for NaN, and whether steps are needed for what those do not cover."""
        learned = self._learning.of(key, None).limits
        if self._entry:  # only what the incident's own batch breaks can find its like
            leaves = take_apart(self._recorded_batch(loader, fetch_again=False)()).leaves
            broken = limits.screen(leaves, learned, tolerated, None)
            has_nan = self.plan.nan_in_batch and any(breach.limit is None for breach in broken)
            same = [breach.limit for breach in broken if breach.limit]
            covered = has_nan or any(limit.field == self.plan.bad_field for limit in same)
            at_place = [limit for limit in learned if limit.why.endswith(f" at {self.plan.place}")]
            same = at_place if any(limit in at_place for limit in same) else same  # the line may have moved
            return same if covered else [], has_nan, self.plan.forward or not covered
        limited = {limit.why.rpartition(" at ")[2] for limit in learned}
        varying = {place for place, prints in self._operands.get(key, {}).items() if len(prints) > 1}
        declared = limits.declared_by_script(self.tracker.limits, limits.declared_in(self.plan.limits))
        return [*declared, *learned], True, self.plan.forward or not learned or bool(varying - limited)

    def _show(self, loader: Loader, draw: int, done: int, size: int | None) -> None:
        if time.monotonic() - self._shown > 0.2:
            self._shown = time.monotonic()
            found = sum(sum(scan.counts.values()) for scan in self.result.loaders.values())
            draws = f", draw {draw + 1} of {self.plan.draws}" if self.plan.draws > 1 else ""
            self.progress(f"{type(loader.dataset).__name__}: {done} of {size or '?'} samples{draws}; {found} found")

    # Steps

    def restore(self, step: RecordedStep, test: BatchTest | None) -> None:
        if test is None or (self._failing and self._saved is None):
            super().restore(step, test)
        if test is not None:
            if self._failing:
                self.restore_conditions(self._failing)  # the draws of its dropout, as in the incident
            self._saved = (self._saved or state.StateCopy().add_optimizers(self.models)).add_new(self.models)
            state.clear_gradients(self.models)
            state.hold_weights(self.models)  # every sample meets the same weights

    def is_watching(self) -> bool:
        return self.active_delivery().test is not None

    def _checked(self, site: Site, operand: torch.Tensor) -> None:
        test = self.active_delivery().test
        if test and test.teaches and site.phase == Phase.FORWARD and not operand.is_floating_point():
            prints = self._operands.setdefault(test.source, {}).setdefault(_place(site), set())
            prints.add(0 if batch_facts.counts_up(operand) else hash(tuple(operand.flatten()[:4096].tolist())))

    def violated(self, violation: Violation, failure: Failure, call: OpCall | None) -> bool:
        delivery = self.active_delivery()
        if violation.tensor.is_cpu and failure.file and failure.line and is_caught(failure.file, failure.line):
            return False
        known = self.result.loaders[delivery.test.source].place if delivery.test and self._entry else None
        wanted = not self._failing or (violation.family == self.plan.family and known in (None, _place(failure)))
        if wanted and (violation.fails_on_cuda or violation.fails_on_cpu):
            delivery.failure = delivery.failure or failure
        return True

    def made_non_finite(self, first: FirstNonFinite) -> None:
        pass

    def step_passed(self, delivery: Delivery, step: RecordedStep) -> None:
        if followed := self._followed.get(delivery):
            self._learning.conclude(followed, None)
        if delivery.non_finite and self._saved:
            self._saved.restore()
        if (test := delivery.test) and not test.done:
            test.fault, test.saw_loss, test.passes = (
                self._fault_of(delivery),
                delivery.loss is not None,
                test.passes + 1,
            )
            test.done = test.fault is not None or test.passes >= self.plan.period
            scan = self.result.loaders[test.source]
            if test.fault and scan.method and scan.place is None:  # the first such step is on the incident's batch
                scan.place = _place(delivery.failure) if delivery.failure else ""

    def _fault_of(self, delivery: Delivery) -> BatchFault | None:
        if (failure := delivery.failure) and (operand := failure.operand):
            cause = f"{operand.argument} is not {operand.allowed} ({failure.op} at {_place(failure)})"
            return BatchFault(cause.replace("is not [", "is outside ["), operand.values)
        counts = delivery.non_finite in (NonFinite.LOSS, NonFinite.GRADIENT)
        is_wanted = not self._failing or self.plan.by_non_finite
        return BatchFault(f"the {delivery.non_finite} is not finite", []) if counts and is_wanted else None

    # Endings

    def _end(self, error: ErrorReport | None = None) -> NoReturn:
        scans = self.result.loaders
        self.result.unseen = (
            [] if self._failing else sorted({TorchLoader(each).key for each in self._unseen()} - set(scans))
        )
        self.finish(done=bool(scans) and all(scan.done for scan in scans.values()), error=error)

    def script_failed(self, delivery: Delivery, error: ErrorReport) -> NoReturn:
        test, place = delivery.test, (error.place and error.place.short) or ""
        is_sought = test and not test.done and error.type == self.plan.error_type and not error.in_loader
        if test and is_sought and (scan := self.result.loaders[test.source]).place in (None, place):
            scan.place, message = place, error.message.partition("\n")[0][:300]
            test.done, test.fault = (
                True,
                BatchFault(f"{error.type} at {place}", [], message if self.plan.contents else None),
            )
            self._next_test(test.source)
        self._end(error)

    def exiting(self) -> None:
        if self.tracker.sources.by_key:  # a launcher imports torch too, and has nothing to say
            self.tracker.end_step("exit")
            self._end()


def _place(site: Site) -> str:
    return site.short or "an unknown line"
