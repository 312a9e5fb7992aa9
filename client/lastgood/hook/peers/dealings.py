"""Follows the recorder's events for the tap and for DDP, once the job turns out to have other ranks."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from lastgood.hook.health.exchanges import Exchanges
from lastgood.hook.health.measures import Measures
from lastgood.hook.peers import pending, replicas
from lastgood.hook.rank.spool_writer import SpoolWriter
from lastgood.intercept import collectives, events
from lastgood.intercept.collectives import Exchange
from lastgood.records.captures import UnusedParameters
from lastgood.steps.tracker import Step, StepTracker
from lastgood.tensors import statistics
from lastgood.tensors.torch_private import are_gradients_in_flight, local_part, storage_id

_SMALL, _FIRST_STEPS = 64, 64


class Dealings:
    def __init__(self, tracker: StepTracker[Any], spool: SpoolWriter, *, taps: bool) -> None:
        self._tracker, self._spool = tracker, spool
        self._exchanges: Exchanges | None = None
        self._called: Callable[[], torch.nn.Module | None] = lambda: None
        self._last_backward = 0  # its step
        self._is_after_backward = self._reduces_by_hand = False
        self._trained_values = (-1, 0)  # the models' revision, and the count
        self._taps = taps
        pending.answer_questions(spool.folder)
        collectives.observe(self if taps else None)

    def step_began(self, measures: Measures) -> None:
        if self._taps and (self._exchanges is None or self._exchanges.device is not measures.device):
            self._exchanges = Exchanges(measures.device)
        if self._exchanges:
            self._exchanges.is_sharded, measures.exchanged = self._spool.identity.sharded, self._exchanges.step

    def note_sums(self, measures: Measures) -> None:
        if self._exchanges and are_gradients_in_flight():  # and so are their sums
            self._exchanges.step.is_complete = False
        elif self._exchanges and (first_bad := self._exchanges.first_bad()) is not None:
            measures.put("first_bad", first_bad)

    def handle(self, event: events.Event) -> None:
        exchanges = self._exchanges
        match event:
            case events.ForwardStarting(module, args, kwargs):
                self._called, self._is_after_backward = weakref.ref(module), False
                if exchanges:
                    exchanges.pass_starting((args, kwargs), is_backward=False)
            case events.BackwardStarting(_, gradients):
                self._is_after_backward = False
                if exchanges:
                    exchanges.pass_starting(gradients, is_backward=True)
            case events.BackwardDone():
                self._last_backward, self._is_after_backward = self._tracker.steps, True
                if exchanges:
                    exchanges.backward_done()
            case events.OptimizerStepping():
                self._is_after_backward = False

    def exchanging(self, kind: Exchange, tensors: list[torch.Tensor]) -> None:
        if self._is_after_backward and kind == Exchange.REDUCE and not self._reduces_by_hand:
            self._reduces_by_hand = self._may_be_gradients(tensors)
        if self._exchanges and (self._tracker.step or kind == Exchange.RECEIVE):
            self._exchanges.exchanging(kind, tensors)

    def _may_be_gradients(self, tensors: list[torch.Tensor]) -> bool:
        """Most are metrics, in every step, so small ones are looked into at the start only."""
        if any(tensor.numel() > _SMALL for tensor in tensors):
            return True
        gradients = statistics.gradients(self._tracker.models.trained()) if self._last_backward <= _FIRST_STEPS else []
        sent = {storage_id(each) for each in map(local_part, tensors) if each is not None}
        return not sent.isdisjoint(map(storage_id, gradients))

    def step_ended(self, step: Step[Any], measures: Measures) -> None:
        models = self._tracker.models
        if self._exchanges:
            if self._trained_values[0] != models.revision:
                count = sum(each.numel() for each in models.trained() if each.requires_grad)
                self._trained_values = models.revision, count
            self.note_sums(measures)
            self._exchanges.end_step(self._trained_values[1])
        is_comparable = self._taps and not (self._reduces_by_hand or self._spool.identity.sharded)
        if step.optimized and is_comparable and len(models.optimizers()) == 1 and replicas.are_alike():
            measures.on_host["shared_update"] = self._tracker.updates

    def unused_parameters(self, error: BaseException) -> UnusedParameters | None:
        return replicas.unused_parameters(str(error), self._called(), self._last_backward)
