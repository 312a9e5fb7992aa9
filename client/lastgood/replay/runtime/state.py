"""Puts recorded weights into the script's models, and saves and restores their state between trials."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch

from lastgood.batches.structure import tensors_in
from lastgood.records.batches import WeightEntry
from lastgood.steps.models import Models, rate_of
from lastgood.tensors import statistics
from lastgood.tensors.pieces import any_is, count, is_finite
from lastgood.tensors.torch_private import local_part


def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Writes a value through `.data`, so that a graph which spans several steps sees no changed version."""
    target = local_part(tensor)
    if target is not None and target.shape == value.shape:
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.data.copy_(value)


def _is_spoiled(value: torch.Tensor, live: torch.Tensor) -> bool:
    """Whether recorded weights are the fault's effect. A -inf that the script set itself is not."""
    if is_finite(value) or (own := local_part(live)) is None:
        return False
    return own.shape != value.shape or any_is(lambda new, old: ~new.isfinite() & old.cpu().isfinite(), value, own)


class WeightLoader:
    """Holds a snapshot until each of its tensors has found its place: a model may first be seen mid-step."""

    def __init__(self, models: Models, note: Callable[[str], None]) -> None:
        self._models = models
        self._note = note
        self._waiting: list[tuple[WeightEntry, torch.Tensor]] = []

    def load(self, snapshot: list[tuple[WeightEntry, torch.Tensor]]) -> None:
        self._waiting = snapshot
        self.place()

    def place(self) -> None:
        if not self._waiting:
            return
        weights = self._models.weights()
        named = {weight.name: weight for weight in weights}
        # An optimizer's positions shift when a fix adds a layer, so they count only where one side has no name.
        unnamed = {weight.alias: weight for weight in weights if weight.alias == weight.name}
        aliased = {weight.alias: weight for weight in weights}
        left = []
        for entry, value in self._waiting:
            by_position = aliased if entry.name == entry.alias else unnamed
            weight = named.get(entry.name) or (by_position.get(entry.alias) if entry.alias else None)
            if weight is None:
                left.append((entry, value))
            elif weight.tensor.shape != value.shape:
                self._note(f"{entry.name} is now {list(weight.tensor.shape)}, was {entry.shape}: not restored")
            elif _is_spoiled(value, weight.tensor):
                self._note("weights that the job had already made non-finite were not restored")
            else:
                assign(weight.tensor, value)
        self._waiting = left


def set_rates(models: Models, rates: list[float | None]) -> None:
    for group, rate in zip(models.groups(), rates, strict=False):
        if rate is not None and isinstance(group.get("lr"), int | float):
            group["lr"] = rate
        elif rate is not None and rate_of(group) is not None:
            group["lr"].data.fill_(rate)


def hold_weights(models: Models) -> None:
    set_rates(models, [0.0] * len(models.groups()))


def all_tensors(models: Models) -> list[torch.Tensor]:
    return [*models.trained(), *(weight.tensor for weight in models.weights())]


class StateCopy:
    """A copy on the host of weights, as they were when each was first added."""

    def __init__(self) -> None:
        self._values: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._optimizers: list[tuple[torch.optim.Optimizer, dict[Any, Any]]] = []

    def add_new(self, models: Models) -> "StateCopy":
        self.add(all_tensors(models))
        return self

    def add(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._values and (local := local_part(tensor)) is not None:
                self._values[id(tensor)] = tensor, local.detach().to("cpu", copy=True)

    def add_optimizers(self, models: Models) -> "StateCopy":
        self._optimizers = [(optimizer, _copy_state(optimizer.state)) for optimizer in models.optimizers().values()]
        for _, state in self._optimizers:
            self.add(_tensors_of(state))
        return self

    def differs_from(self, other: "StateCopy") -> bool:
        shared = self._values.keys() & other._values.keys()
        return not all(torch.equal(self._values[key][1], other._values[key][1]) for key in shared)

    def has_moved(self) -> bool:
        """Whether a finite weight is no longer what was copied. NaN times a rate of 0 is still NaN."""
        pairs = ((local_part(tensor), value) for tensor, value in self._values.values())
        return any(now is not None and is_finite(now) and not torch.equal(now.cpu(), then) for now, then in pairs)

    def restore(self) -> None:
        for tensor, value in self._values.values():
            assign(tensor, value)
        for optimizer, state in self._optimizers:
            optimizer.state.clear()
            optimizer.state.update(_copy_state(state))


def _tensors_of(state: dict[Any, Any]) -> list[torch.Tensor]:
    return [tensor for values in state.values() for tensor in tensors_in(values)]


def _copy_state(state: dict[Any, Any]) -> dict[Any, Any]:
    """Copies an optimizer's state, but shares its tensors: a DTensor cannot be copied while dispatch is off."""
    shared: dict[int, Any] = {id(tensor): tensor for tensor in _tensors_of(state)}
    with torch.inference_mode(False):
        return {parameter: copy.deepcopy(values, shared) for parameter, values in state.items()}


def clear_gradients(models: Models) -> None:
    for gradient in statistics.gradients(models.trained()):
        gradient.detach().zero_()


def forget_non_finite_moments(models: Models) -> None:
    """Zeroes the non-finite moments that steps on other weights than the job's may have left."""
    for optimizer in models.optimizers().values():
        for tensor in non_finite(_tensors_of(optimizer.state)):
            assign(tensor, tensor.new_zeros(()).expand_as(tensor))


def non_finite(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    local = (local_part(tensor) for tensor in tensors)
    return [tensor for tensor in local if tensor is not None and not is_finite(tensor)]


def count_non_finite(tensors: list[torch.Tensor]) -> dict[int, tuple[int, int]]:
    """The NaNs and the infinities of each tensor that has any, by its id."""
    odd = ((tensor, local) for tensor in tensors for local in non_finite([tensor]))
    return {id(tensor): (count(torch.isnan, local), count(torch.isinf, local)) for tensor, local in odd}


def newly_non_finite(tensors: list[torch.Tensor], before: dict[int, tuple[int, int]]) -> list[torch.Tensor]:
    """The tensors with more non-finite values than before. Some hold -inf by design, as a CRF's transitions do."""
    now = count_non_finite(tensors)
    return non_finite([tensor for tensor in tensors if now.get(id(tensor), (0, 0)) > before.get(id(tensor), (0, 0))])


class NonFiniteByDesign:
    """The non-finite values that each weight had in the first recorded step of its model."""

    def __init__(self, models: Models) -> None:
        self._models, self._generation = models, -1
        self._seen: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._counts: dict[int, tuple[int, int]] = {}

    def add_new(self) -> None:
        """Counts the weights of a new model. A buffer that an old one has replaced may hold a fault's NaN."""
        if self._generation == self._models.generation:
            return
        self._generation = self._models.generation
        new = {id(tensor): tensor for tensor in all_tensors(self._models) if id(tensor) not in self._seen}
        self._seen.update(new)
        self._counts |= dict.fromkeys(new, (0, 0)) | count_non_finite(list(new.values()))

    def is_exceeded(self) -> bool:
        return bool(newly_non_finite(all_tensors(self._models), self._counts))
