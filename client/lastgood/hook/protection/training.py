"""Tells the passes that are trained on from evaluations and predictions. Only the first may get another sample.

That has to be decided at the fetch, before the script shows what it does with the batch. A pass that has trained
is certain. For a pass's first batches it is expected from what came before, and the job stops if that was wrong.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from lastgood.batches.sources import Pass
from lastgood.errors import BadBatchError
from lastgood.guards.handlers import Line
from lastgood.records.kinds import Family
from lastgood.steps.observer import Step
from lastgood.steps.tracker import StepTracker
from lastgood.system import frames

_FETCHES_LOOKED_AT = 3  # a loop that fetches ahead takes the first ones from other lines


@dataclass
class _Use:
    opened_at: tuple[Any, int] | None = None  # the code, and the instruction in it
    has_trained: bool = False
    has_evaluated: bool = False  # a step ran without gradients
    replaced: str | None = None  # what was replaced before the pass had trained


class Training:
    def __init__(self, tracker: StepTracker) -> None:
        self.fetched_at: set[Line] = set()  # by the newest passes: a loop that holds one of these is a training loop
        self._tracker = tracker
        self._uses: weakref.WeakKeyDictionary[Pass, _Use] = weakref.WeakKeyDictionary()
        self._trained: dict[tuple[Any, int] | None, set[str]] = {}  # the sources, by where their passes were opened
        self._unproven: list[Pass] = []

    def _use(self, pass_: Pass) -> _Use:
        return self._uses.get(pass_) or self._uses.setdefault(pass_, _Use())

    def pass_opened(self, pass_: Pass) -> None:
        self._use(pass_).opened_at = next((call[1:] for call in frames.fetching_call()), None)

    def fetch_starting(self, pass_: Pass) -> None:
        if pass_.fetched < _FETCHES_LOOKED_AT and not pass_.source.trained_passes:
            self.fetched_at.update((frame.file, frame.line) for frame in frames.callers())

    def step_trained(self, step: Step) -> None:
        for fetch in step.fetches:
            if not (use := self._use(fetch.pass_)).has_trained:
                use.has_trained = True
                self._trained.setdefault(use.opened_at, set()).add(fetch.pass_.source.key)

    def step_ended(self, step: Step) -> None:
        for fetch in () if step.training else step.fetches:
            self._use(fetch.pass_).has_evaluated = True

    def is_expected(self, pass_: Pass) -> bool:
        """Whether the batch that this pass is fetching will be trained on."""
        use, models = self._use(pass_), self._tracker.models
        if use.has_trained:
            return True
        if use.has_evaluated or not torch.is_grad_enabled():
            return False
        trained_here = self._trained.get(use.opened_at, ())
        if pass_.source.key in trained_here:
            return True
        roots = models.roots().values()
        is_evaluating = bool(roots) and not any(root.training for root in roots)
        return not is_evaluating and bool(trained_here if self._trained else models.optimizers())

    def is_trained_model(self, module: torch.nn.Module) -> bool:
        trained = set(map(id, self._tracker.models.trained()))
        return any(id(parameter) in trained for parameter in module.parameters())

    def note_replacement(self, pass_: Pass, what: str) -> None:
        if not (use := self._use(pass_)).has_trained and use.replaced is None:
            use.replaced = what
            self._unproven.append(pass_)

    def check(self, called: torch.nn.Module | None = None) -> None:
        """Checks that passes with replaced samples do train. Raises BadBatchError if one does not."""
        self._unproven = [pass_ for pass_ in self._unproven if not self._use(pass_).has_trained]
        for pass_ in self._unproven:
            if self._is_evaluation(pass_, called):
                self._unproven.remove(pass_)
                message = "lastgood stopped the run, since it has replaced a sample in a pass that trains nothing"
                raise BadBatchError(f"{message}: {self._use(pass_).replaced}", Family.NONE)

    def _is_evaluation(self, pass_: Pass, called: torch.nn.Module | None) -> bool:
        step = self._tracker.step
        if step and any(fetch.pass_ is pass_ for fetch in step.fetches):
            is_predicting = called is not None and not (called.training or torch.is_grad_enabled())
            return called is not None and is_predicting and self.is_trained_model(called)
        is_used_up = pass_.ended and pass_.bound > 0 and not (pass_.ahead or self._tracker.binder.of_pass(pass_))
        return self._use(pass_).has_evaluated or is_used_up
