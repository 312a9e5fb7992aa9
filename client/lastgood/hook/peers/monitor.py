"""Follows a rank's passes and collectives for the tap and for DDP, once the job turns out to have other ranks."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lastgood.hook.device.exchanges import Exchanges
from lastgood.hook.peers import pending, replicas
from lastgood.hook.rank.spool_writer import SpoolWriter
from lastgood.hook.state.measures import Measures
from lastgood.intercept import collectives
from lastgood.intercept.collectives import Exchange
from lastgood.records.captures import UnusedParameters
from lastgood.records.positions import Counts
from lastgood.spool.packing import pack
from lastgood.steps.observer import Inputs, Observer, Step
from lastgood.steps.tracker import StepTracker
from lastgood.tensors import statistics
from lastgood.tensors.torch_private import are_gradients_in_flight, local_part, storage_id

_SMALL, _FIRST_STEPS = 64, 64


class CollectiveMonitor(Observer):
    """The observer of what a rank sends and receives. The recorder adds it, and it stops with the recorder."""

    def __init__(self, tracker: StepTracker, spool: SpoolWriter, recorder: Observer, *, taps: bool) -> None:
        self._tracker, self._spool, self._recorder = tracker, spool, recorder
        self._exchanges: Exchanges | None = None
        self._called: Callable[[], torch.nn.Module | None] = lambda: None
        self._last_backward = 0  # its step
        self._is_after_backward = self._reduces_by_hand = False
        self._trained_values = (-1, 0)  # the models' revision, and the count
        self._taps, self._counts = taps, Counts()
        self._write_counts()
        pending.answer_questions(spool.folder)
        collectives.set_tap(self if taps else None)

    def _write_counts(self) -> None:
        self._spool.counts.append(pack(vars(self._counts)))

    def begin(self, measures: Measures) -> None:
        if self._taps and (self._exchanges is None or self._exchanges.device is not measures.device):
            self._exchanges = Exchanges(measures.device)
        if self._exchanges:
            self._exchanges.is_sharded, measures.exchanged = self._spool.identity.sharded, self._exchanges.step
            measures.exchanged.earlier_updates = self._tracker.updates

    def note_sums(self, measures: Measures) -> None:
        if self._exchanges and are_gradients_in_flight():  # and so are their sums
            self._exchanges.step.is_complete = False
        elif self._exchanges and (first_bad := self._exchanges.first_bad()) is not None:
            measures.put("first_bad", first_bad)

    def forward_starting(self, module: torch.nn.Module, inputs: Inputs) -> None:
        self._called, self._is_after_backward = weakref.ref(module), False
        if isinstance(module, DistributedDataParallel) and module.will_sync_module_buffers():
            self._counts.broadcasts += 1
            self._write_counts()
        if self._exchanges:
            self._exchanges.pass_starting(inputs, is_backward=False)

    def backward_starting(self, gradients: Any) -> None:
        self._counts.backwards += 1
        self._write_counts()
        self._is_after_backward = False
        if self._exchanges:
            self._exchanges.pass_starting(gradients, is_backward=True)

    def backward_done(self) -> None:
        self._last_backward, self._is_after_backward = self._tracker.steps, True
        if self._exchanges:
            self._exchanges.backward_done()

    def optimizer_stepping(self, optimizer: torch.optim.Optimizer) -> None:
        self._is_after_backward = False

    def broke(self, error: Exception) -> None:
        self._tracker.fail(error, self._recorder)

    def exchanging(self, kind: Exchange, tensors: list[torch.Tensor]) -> None:
        if kind not in (Exchange.SEND, Exchange.RECEIVE):
            self._counts.collectives += 1
            self._write_counts()
        if self._is_after_backward and kind == Exchange.REDUCE and not self._reduces_by_hand:
            self._reduces_by_hand = self._may_be_gradients(tensors)
        if self._exchanges and (self._tracker.step or kind == Exchange.RECEIVE):
            self._exchanges.exchanging(kind, tensors)

    def _may_be_gradients(self, tensors: list[torch.Tensor]) -> bool:
        """Whether a collective may carry gradients. Small tensors are mostly metrics, and are checked at first only."""
        if any(tensor.numel() > _SMALL for tensor in tensors):
            return True
        gradients = statistics.gradients(self._tracker.models.trained()) if self._last_backward <= _FIRST_STEPS else []
        sent = {storage_id(each) for each in map(local_part, tensors) if each is not None}
        return not sent.isdisjoint(map(storage_id, gradients))

    def end(self, step: Step, measures: Measures) -> None:
        models = self._tracker.models
        if self._exchanges:
            if self._trained_values[0] != models.revision:
                count = sum(each.numel() for each in models.trained() if each.requires_grad)
                self._trained_values = models.revision, count
            self.note_sums(measures)
            self._exchanges.step.ends_update = step.optimized or not self._tracker.updates
            self._exchanges.end_step(self._trained_values[1])
        is_comparable = self._taps and not (self._reduces_by_hand or self._spool.identity.sharded)
        if step.optimized and is_comparable and len(models.optimizers()) == 1 and replicas.are_alike():
            measures.on_host["shared_update"] = self._tracker.updates

    def unused_parameters(self, error: BaseException) -> UnusedParameters | None:
        return replicas.unused_parameters(str(error), self._called(), self._last_backward)
