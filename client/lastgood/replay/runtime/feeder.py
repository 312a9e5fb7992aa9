"""Gives the script's loaders the recorded batches in their turn, and until then batches that only move it along."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from lastgood.batches.copying import copy_of
from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Fetch, Pass
from lastgood.intercept import cells
from lastgood.records.conclusions import Failure
from lastgood.records.kinds import Method, NonFinite, SourceKind
from lastgood.records.recording import RecordedBatch, RecordedStep
from lastgood.records.replays import Plan
from lastgood.replay.runtime.batches import Batches
from lastgood.replay.runtime.recorded import Recorded
from lastgood.replay.runtime.schedule import DueBatch, Schedule
from lastgood.system import pools


@dataclass(eq=False)
class Delivery:
    """One delivery of a batch, and what came of it. It is the payload of a fetch in a replay."""

    step: RecordedStep | None = None  # None for a batch that only moves the script along
    batch: RecordedBatch | None = None
    test: Any = None  # what a player tries out with it
    loss: float | None = None
    non_finite: NonFinite | None = None
    failure: Failure | None = None  # the first that a guard has averted


Supply = Iterator[tuple[Any, Delivery]]


class Feeder:
    def __init__(
        self,
        plan: Plan,
        recorded: Recorded,
        give_up: Callable[[str], NoReturn],
        take_over: Callable[[DueBatch, Loader], Supply | None],
    ) -> None:
        """`take_over` is asked before each recorded batch. It may answer with others for the rest of the pass."""
        self._plan, self._recorded, self._give_up, self._take_over = plan, recorded, give_up, take_over
        self.wanted = [step for step in recorded.recording.steps if step.step in plan.steps]
        self.schedule = Schedule(self.wanted, recorded.recording.sources, plan.method)
        self.batches = Batches(recorded, give_up, plan.doubts_good_batch)
        self.loaders: dict[str, Loader] = {}
        self.unbuilt: Delivery | None = None  # whose loader is to raise as it did in the job

    @property
    def is_preamble(self) -> bool:
        """A notebook's cells before the recorded one only set the scene, as do a pool's other tasks."""
        recording = self._recorded.recording
        if recording.task:
            return pools.current_task() != recording.task
        return cells.ran.shell is not None and len(cells.ran.sources) < (recording.cell or 0)

    def key_of(self, pass_: Pass) -> str | None:
        """The job's name for the pass's source, if it had that source."""
        source = pass_.source
        return None if self.is_preamble else self.schedule.recorded_key(source.key[:200], source.kind, source.ordinal)

    def supply(self, loader: Loader, pass_: Pass) -> Supply:
        key, reruns = self.key_of(pass_), self._plan.method == Method.RERUN
        self.loaders[key or pass_.source.key] = loader
        if reruns or self.is_preamble:
            for batch in loader.start():
                yield batch, Delivery()
                # A pool's earlier task must return all its predictions, or the script may not go on.
                if not (reruns or pass_.endless_epoch) and (pass_.has_trained or not self._recorded.recording.task):
                    break
            return
        self.schedule.open_pass(key, pass_.number)
        recorded_pass, fillers = None, self._fillers(key, loader)
        while (due := self.schedule.peek(key, pass_.number)) and recorded_pass in (None, due.batch.pass_):
            while self.schedule.is_early(due, pass_.fetched) and (filler := next(fillers, None)):
                yield filler
            if due.batch.unbuilt:
                self.batches.limit_patience(due.batch.source, loader)
            if (instead := self._take_over(due, loader)) is not None:
                yield from instead
                return
            self.schedule.take(due)
            recorded_pass = due.batch.pass_ if self._plan.method in (Method.BY_PASSES, Method.BY_STEPS) else None
            delivery = Delivery(due.step, due.batch)
            if due.batch.unbuilt:
                self.unbuilt = delivery
                yield self.batches.build(due.batch, loader), delivery
            else:
                yield self.batches.load(due.batch, loader, self._plan.refetch), delivery
        if recorded_pass is None:
            yield from self.fill_pass(key, loader, pass_)

    def _fillers(self, key: str | None, loader: Loader) -> Supply:
        """Batches that only move the script along: a good one again and again, or else the loader's own."""
        if good := self.batches.good(key):
            yield self.batches.load(good, loader), Delivery()
            batch = self.batches.load(good, loader)
            yield from ((copy_of(batch), Delivery()) for _ in itertools.count())  # the script may change it in place
        else:
            yield from ((batch, Delivery()) for batch in loader.start())

    def fill_pass(self, key: str | None, loader: Loader, pass_: Pass) -> Supply:
        length = loader.length or self.schedule.stream_length(key, pass_.number, pass_.earlier_batches)
        for count, filler in enumerate(self._fillers(key, loader), 1):
            yield filler
            runs_on = self.schedule.runs_full_passes or pass_.is_regrouped  # whose first step needs several batches
            if not pass_.endless_epoch and (count == length or not runs_on):
                return
            if self.schedule.peek(key, pass_.number):
                yield from self.supply(loader, pass_)
                return

    def feed_loose(self, fetch: Fetch) -> None:
        """Puts the recorded batch in place of one that came from no loader, if its time has come."""
        due = None if self._plan.method == Method.RERUN else self.schedule.peek(self.key_of(fetch.pass_), 1)
        if due is None:
            fetch.payload = Delivery()
        elif self.schedule.is_early(due, fetch.pass_.fetched):
            fetch.payload = Delivery()
            # The script's own batch may hold the bad sample, and end the run too soon. A marked one is replaced whole.
            if fetch.pass_.source.kind == SourceKind.MARKED and (good := self.batches.good(due.batch.source)):
                fetch.batch = self.load_loose(good, fetch)
        else:
            self.schedule.take(due)
            fetch.payload, fetch.batch = Delivery(due.step, due.batch), self.load_loose(due.batch, fetch)

    def load_loose(self, recorded: RecordedBatch, live: Fetch) -> Any:
        if self._plan.refetch:
            self._give_up("the batch came from no DataLoader, so it cannot be fetched again")
        tensors = self._recorded.header(recorded).tensors
        if live.pass_.source.kind != SourceKind.MARKED and any(entry.requires_grad for entry in tensors):
            return live.batch  # the input is another model's output, whose graph a recording cannot replace
        return self.batches.load(recorded, None, live=live.batch)
