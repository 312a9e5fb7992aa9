"""When to learn, and what has been learned, for each loader. The recorder and a scan share it."""

import weakref
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from lastgood.guards.learner import Learner
from lastgood.guards.limits import Limit
from lastgood.intercept import suspension, threads

LEARNING_STEPS = 3
_MAX_LOADERS = 1024
_COPIED_BYTES = 2 << 20  # of each followed batch: labels and token ids are small
_MAX_FOLLOWED = 80  # batches of one loader: a pass that trains nothing must not keep the mode on


@dataclass(eq=False)
class LoaderLimits:
    """What has been learned of one loader."""

    limits: list[Limit] = field(default_factory=list)
    tolerated: set[str] = field(default_factory=set)  # fields whose NaN or inf a good step has shown to be harmless
    proven: set[Limit | str] = field(default_factory=set)  # limits and NaN fields whose breach has done harm
    steps: int = 0
    followed: int = 0
    generation: int | None = None  # of the models that the limits came from

    @property
    def is_learning(self) -> bool:
        return self.steps < LEARNING_STEPS and self.followed < _MAX_FOLLOWED


@dataclass(eq=False)
class FollowedBatch:
    """A batch whose fields are followed through its step, to the ops that they reach."""

    of_loader: LoaderLimits
    leaves: Mapping[str, Any]  # copies of the small ones, and the others for as long as the script has them
    screened: list[Limit]  # the limits that were known when it was fetched
    found: list[Limit] = field(default_factory=list)


def _copied_or_weak(leaves: Mapping[str, Any]) -> Mapping[str, Any]:
    """Copies the small leaves and holds the rest weakly. A batch may wait for ever, and be a view of the dataset."""
    tensors = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, torch.Tensor) and leaf.is_cpu}
    copies, room = {}, _COPIED_BYTES
    for path in sorted(tensors, key=lambda path: tensors[path].numel()):
        if (room := room - tensors[path].numel() * tensors[path].element_size()) >= 0:
            copies[path] = tensors[path].detach().clone()
    return ChainMap(copies, weakref.WeakValueDictionary(tensors))


class Learning:
    def __init__(self, on_unscreened: Callable[[FollowedBatch, Limit, torch.Tensor], Any] = lambda *_: None) -> None:
        """`on_unscreened` hears of an op that is about to run on a batch older than its limit; see `Learner`."""
        self.by_loader: dict[str, LoaderLimits] = {}
        self.on_device = False  # the job's model is on a GPU, so host ops are the script's own business
        self._on_unscreened = on_unscreened
        self._learner = Learner(self._found)
        self._followed: list[FollowedBatch] = []
        self.is_busy = False  # it follows a batch, or its mode is yet to come off the stack

    def of(self, source: str, generation: int | None) -> LoaderLimits:
        """What is known of a loader. A new model or optimizer voids its limits, since it may bring a new head."""
        known = self.by_loader.get(source) or self.by_loader.setdefault(source, LoaderLimits())
        if len(self.by_loader) > _MAX_LOADERS:
            del self.by_loader[next(iter(self.by_loader))]
        if known.generation not in (None, generation):
            known.limits, known.steps, known.followed, known.generation = [], 0, 0, None
        return known

    def follow(
        self, known: LoaderLimits, leaves: Mapping[str, Any], doubted: Collection[Limit] = ()
    ) -> FollowedBatch | None:
        """A batch that is outside `doubted` is followed in any case: only its op can say whether they still hold."""
        if not (known.is_learning or doubted) or suspension.state.compiles_functions:
            self._stop_if_idle(known)
            return None
        known.followed, self.is_busy = known.followed + 1, True
        followed = FollowedBatch(
            known, _copied_or_weak(leaves), [limit for limit in known.limits if limit not in doubted]
        )
        self._followed.append(followed)
        self._learner.follow(followed, leaves)
        suspension.state.mode = self._learner
        self._learner.turn(threads.may_be_watched())  # a prefetching thread runs none of the step
        return followed

    def _found(self, followed: FollowedBatch, limit: Limit, operand: torch.Tensor) -> torch.Tensor | None:
        if self.on_device and operand.is_cpu:
            return None
        if limit not in followed.found:
            followed.found.append(limit)
        return None if limit in followed.screened else self._on_unscreened(followed, limit, operand)

    def conclude(self, followed: FollowedBatch, generation: int | None) -> None:
        """A limit stands only if every learning step gave it."""
        known = followed.of_loader
        if followed in self._followed:
            self._followed.remove(followed)
            known.limits = (
                [limit for limit in known.limits if limit in followed.found] if known.steps else followed.found
            )
            known.steps, known.generation = known.steps + 1, generation
        self._stop_if_idle(known)

    def forget(self, followed: FollowedBatch) -> None:
        self._followed = [other for other in self._followed if other is not followed]
        self._stop_if_idle(followed.of_loader)

    def _stop_if_idle(self, known: LoaderLimits) -> None:
        if self._followed or self._learner.is_on:
            untrained = known.followed >= _MAX_FOLLOWED and not known.steps
            if not known.is_learning:
                # A batch that was fetched ahead of the limits is followed until its own step.
                self._followed = [
                    followed
                    for followed in self._followed
                    if followed.of_loader is not known or not (untrained or set(known.limits) <= set(followed.screened))
                ]
            if not self._followed:
                self.stop()

    def leave_this_thread(self) -> None:
        self._learner.turn(False)

    def stop(self) -> None:
        self._followed = []
        self._learner.stop()
        self.is_busy = self._learner.is_on
        suspension.state.mode = None
