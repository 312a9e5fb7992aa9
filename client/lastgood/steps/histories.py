"""Tells apart the models that one process trains in turn, as in a sweep, and counts each one's epochs and updates.

Modules that train in one step, or under one optimizer, are one model.
"""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from lastgood.batches.sources import Pass, Source
from lastgood.steps.models import Models, Root


def steps_taken(optimizer: Optimizer) -> int:
    """An optimizer's own count, just after its first step here. One on the device cannot be read without waiting."""
    state = next(iter(getattr(optimizer, "state", {}).values()), None)
    count = state.get("step") if isinstance(state, dict) else None
    if type(count) is torch.Tensor and count.is_cpu and count.numel() == 1:
        count = int(count)
    return max(count, 1) if type(count) is int else 1


def _is_epoch(pass_: Pass) -> bool:
    return pass_.ended or pass_.bound > 1  # one batch is only a look


class _Count(NamedTuple):
    newest: weakref.ref[Pass]
    epochs_before: int
    was_epoch: bool = False  # the newest pass itself, when it was let go


class _Epochs:
    """Counts a model's passes over each source. It lets go of those that are over, since a job may make thousands."""

    def __init__(self) -> None:
        self._open: dict[Source, Pass] = {}
        self._counts: weakref.WeakKeyDictionary[Source, _Count] = weakref.WeakKeyDictionary()

    def before(self, pass_: Pass) -> int:
        if (count := self._counts.get(pass_.source)) is None:
            return 0
        newest = count.newest()
        return count.epochs_before + (newest is not pass_ and (_is_epoch(newest) if newest else count.was_epoch))

    def add(self, pass_: Pass) -> None:
        for over in [each for each in self._open.values() if each.is_over]:
            self._counts[over.source] = _Count(weakref.ref(over), self.before(over), _is_epoch(over))
            del self._open[over.source]
        self._counts[pass_.source] = _Count(weakref.ref(pass_), self.before(pass_))
        self._open[pass_.source] = pass_


@dataclass(eq=False)
class History:
    """What one model has been through."""

    number: int = 1
    kind: str = ""
    since: int = 1  # no other model has trained from this step on
    updates: int = 0  # with those before a checkpoint, where the optimizer counts them
    is_resumed: bool = False  # so its earlier epochs are not known
    optimizer: "weakref.ref[Optimizer] | None" = None  # the first in its newest update
    newest: Pass | None = None  # that it has trained on
    epochs: _Epochs = field(default_factory=_Epochs)

    def epoch_of(self, pass_: Pass) -> int | None:
        """The epoch that a pass is, if it trains. A sampler's stays 0 if the script never calls `set_epoch`."""
        if pass_.told_epoch:
            return pass_.told_epoch
        return None if self.is_resumed else self.epochs.before(pass_) + (pass_.told_epoch is None)

    def trained_on(self, pass_: Pass) -> None:
        self.epochs.add(pass_)
        self.newest = pass_


class Histories:
    def __init__(self, models: Models) -> None:
        self.current = self.last_trained = History()
        self.may_change = False  # the script has made an optimizer whose model it has yet to call
        self._models, self._count = models, 1
        for root in models.named_roots():
            root.history, root.placed_at = None, -1
        models.set_aside([])
        self._loaded: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._of_optimizer: weakref.WeakKeyDictionary[Optimizer, History] = weakref.WeakKeyDictionary()

    def resume(self, optimizer: Optimizer) -> None:
        """Notes that an optimizer has loaded a checkpoint. One in the middle of a run may only be a roll-back."""
        if self.current.newest is None:
            self.current.is_resumed = True
        elif optimizer not in self._of_optimizer:
            self._loaded.add(optimizer)

    def called(self, root: Root, module: torch.nn.Module, is_beside_current: bool) -> bool:
        """Follows a call of a module. It `is_beside_current` if both have gradients in one step. True for a change."""
        if root.placed_at != self._models.generation:
            root.placed_at = self._models.generation
            self._place(root, module, is_beside_current)
        if root.history in (None, before := self.current):
            return False
        self.current = root.history
        if is_beside_current:
            self._merge(before)
        self._set_others_aside()
        return self.current is not before

    def _place(self, root: Root, module: torch.nn.Module, is_beside_current: bool) -> None:
        """Finds a module's history by its optimizers. One that has none, such as a teacher, belongs to no model."""
        own = set(map(id, torch.nn.Module.parameters(module)))
        holders = [
            optimizer
            for optimizer in self._models.optimizers().values()
            if any(not own.isdisjoint(map(id, group["params"])) for group in optimizer.param_groups)
        ]
        if not holders:
            return
        root.history = root.history or next(filter(None, map(self._of_optimizer.get, holders)), None)
        if root.history is None and (is_beside_current or self.current.newest is None):
            root.history = self.current
        elif root.history is None:
            self._count += 1
            root.history = History(self._count, (root.name or "").partition("#")[0])
            root.history.is_resumed = any(optimizer in self._loaded for optimizer in holders)
        self._of_optimizer.update(dict.fromkeys(holders, root.history))
        self.may_change = False

    def _merge(self, other: History) -> None:
        self.current, younger = sorted((self.current, other), key=lambda history: history.number)
        self._count -= younger.number == self._count
        for root in self._models.named_roots():
            root.history = self.current if root.history is younger else root.history
        self._of_optimizer.update({each: self.current for each, its in self._of_optimizer.items() if its is younger})

    def _set_others_aside(self) -> None:
        self._models.set_aside([each for each, its in self._of_optimizer.items() if its is not self.current])

    def stepped(self, optimizer: Optimizer) -> None:
        """Takes in an optimizer that was thought to be another model's, and that steps in this one's turn."""
        if (other := self._of_optimizer.get(optimizer, self.current)) is not self.current:
            self._merge(other)
            self._set_others_aside()
