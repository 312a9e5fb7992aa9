"""The player that runs a spike's trials through the script's own loop, in the place of its newest recorded step."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NoReturn

import torch

from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Fetch, Pass
from lastgood.records.captures import ErrorReport
from lastgood.records.recording import RecordedBatch, RecordedStep
from lastgood.records.replays import ConfirmPlan, ConfirmResult
from lastgood.records.spikes import Measured
from lastgood.replay.diagnosis.trials import MAX_FETCHED_AHEAD
from lastgood.replay.runtime import state
from lastgood.replay.runtime.feeder import Delivery, Supply
from lastgood.replay.runtime.player import Player
from lastgood.replay.runtime.recorded import Recorded
from lastgood.replay.runtime.schedule import DueBatch
from lastgood.replay.spikes.evidence import Evidence, gather
from lastgood.replay.spikes.inquiry import LossTrial, SpikeInquiry
from lastgood.steps.observer import Step
from lastgood.tensors.torch_private import local_part


class SpikePlayer(Player):
    """The script may end in the middle. A later process then goes on from the losses so far."""

    plan: ConfirmPlan
    result: ConfirmResult

    def __init__(self, plan: ConfirmPlan, recorded: Recorded, folder: Path) -> None:
        super().__init__(plan, ConfirmResult(measured=list(plan.measured)), recorded, folder)
        evidence = gather(self.recording)
        assert isinstance(evidence, Evidence)
        self._place, self._inquiry = self.wanted[-1], SpikeInquiry(self, evidence).run()
        self._trial: LossTrial | None = None
        self._answered = 0  # of the losses, that the inquiry has had
        self._norms: dict[str, float] = {}

    def _current(self) -> LossTrial:
        try:
            self._trial = self._trial or next(self._inquiry)
            for measured in self.result.measured[self._answered :]:
                self._trial, self._answered = self._inquiry.send(measured), self._answered + 1
        except StopIteration as end:
            self.result.of_spike = end.value
            self.finish(done=True)
        self.progress(f"trial {self._answered + 1}: comparing batches under earlier and later weights")
        return self._trial

    def _is_current(self, delivery: Delivery) -> bool:
        return self._trial is not None and delivery.test is self._trial and self._answered == len(self.result.measured)

    def _entry(self, step: RecordedStep, source: str | None) -> RecordedBatch | None:
        return next((batch for batch in step.batches if batch.source == source), None)

    def _batch(self, trial: LossTrial, own: RecordedBatch, loader: Loader | None, live: Any = None) -> Any:
        if trial.is_live:
            return live
        entry = self._entry(trial.step, own.source) or own
        if entry.lacks and self.recorded.header(entry).indices is None:
            self.give_up(f"the bundle lacks a part of a batch: {entry.lacks[0]}")
        if trial.make and entry is trial.step.batches[0]:
            return trial.make()
        return self.batches.load(entry, loader, self.plan.refetch, live)

    def supply(self, loader: Loader, pass_: Pass) -> Supply:
        entry = self._entry(self._place, self.feeder.key_of(pass_)) if self._trial else None
        return self._trials(entry, loader) if entry else super().supply(loader, pass_)

    def take_over(self, due: DueBatch, loader: Loader) -> Supply | None:
        return self._trials(due.batch, loader)

    def _trials(self, entry: RecordedBatch, loader: Loader) -> Supply:
        """A loop that fetches ahead gets the same trial again, until a step has run it."""
        trial, repeats = None, 0
        while repeats < MAX_FETCHED_AHEAD:
            before, trial = trial, self._current()
            repeats = repeats + 1 if trial is before else 0
            yield self._batch(trial, entry, loader), Delivery(self._place, entry, trial)

    def fetched(self, fetch: Fetch) -> None:
        entry = self._entry(self._place, key := self.feeder.key_of(fetch.pass_))
        due = self.feeder.schedule.peek(key, 1)
        if entry is None or due is None or self.feeder.schedule.is_early(due, fetch.pass_.fetched):
            fetch.payload = Delivery()
        else:
            trial = self._current()
            fetch.payload, fetch.batch = (
                Delivery(self._place, entry, trial),
                self._batch(trial, entry, None, fetch.batch),
            )

    def step_began(self, step: Step, inputs: object) -> None:
        if not all(self._is_current(fetch.payload) for fetch in step.fetches if fetch.payload.test):
            for fetch in step.fetches:
                fetch.payload.step = fetch.payload.test = None
        super().step_began(step, inputs)

    def restore(self, step: RecordedStep, test: LossTrial) -> None:
        self.weights.load(self.recorded.weights(test.weights))
        state.clear_gradients(self.models)
        self.restore_conditions(step)
        self._norms = {}

    def backward_done(self) -> None:
        super().backward_done()
        if self._is_current(self.current) and self.current.test.reads_gradients:
            squares: dict[str, float] = defaultdict(float)
            for weight in self.models.weights():
                if not weight.is_buffer and (gradient := weight.tensor.grad) is not None and not gradient.is_sparse:
                    root, _, path = weight.name.rpartition(".")[0].partition(".")
                    norm = torch.linalg.vector_norm(local_part(gradient), dtype=torch.float64).item()
                    squares[".".join(filter(None, (root.partition("#")[0], path)))] += norm * norm
            self._norms = {name: math.sqrt(total) for name, total in squares.items()}

    def step_passed(self, delivery: Delivery, step: RecordedStep) -> None:
        if self._is_current(delivery):
            if delivery.loss is None:
                self.give_up("the script computed no loss for a recorded batch")
            self.result.measured.append(Measured(loss=delivery.loss, norms=self._norms))
            self.save()

    def script_failed(self, delivery: Delivery, error: ErrorReport) -> NoReturn:
        self.finish(error=error)
