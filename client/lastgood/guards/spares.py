"""Copies of inputs that each model has taken well. After an exception they let the script finish its step."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lastgood.batches import rows
from lastgood.batches.structure import tensors_in
from lastgood.guards.agreement import place_in_job
from lastgood.steps.observer import Inputs
from lastgood.tensors.torch_private import is_sharded

Form = tuple[bool, Any]  # the model's mode and the number of rows, since the script may compare them with its labels
_MAX_FORMS = 4


def _may_call_twice(module: torch.nn.Module, is_inside_ddp: bool) -> bool:
    """Whether a second call is safe: it must not repeat a collective, which the other ranks call once."""
    if place_in_job()[1] == 1:
        return not is_inside_ddp
    inside = list(module.modules())[is_inside_ddp:]
    talks = any(isinstance(each, DistributedDataParallel | torch.nn.SyncBatchNorm) for each in inside)
    return not (talks or any(map(is_sharded, module.parameters())))


def _copy(inputs: Inputs) -> Inputs:
    with torch.inference_mode(False):
        return rows.rebuild(inputs, lambda _, part: part.clone() if isinstance(part, torch.Tensor) else rows.KEEP)


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


@dataclass
class _OfModel:
    kept: dict[Form, Inputs] = field(default_factory=dict)
    size: int = 0
    running: Form | None = None  # of the newest call, unless its inputs are of no use again
    is_new: bool = False  # that call's inputs were kept, and it has yet to show that they are good


class Spares:
    def __init__(self, bytes_per_model: int) -> None:
        self._max_bytes = bytes_per_model
        self._of_model: weakref.WeakKeyDictionary[torch.nn.Module, _OfModel] = weakref.WeakKeyDictionary()

    def keep(self, module: torch.nn.Module, inputs: Inputs) -> None:
        """The first of each form. Not those with an autograd graph, or large ones, such as a decoder's cache."""
        tensors, own = tensors_in(inputs), self._of_model.setdefault(module, _OfModel())
        own.running, own.is_new = None, False
        if tensors and not any(tensor.requires_grad for tensor in tensors):
            own.running = form = module.training, tensors[0].shape[:1]
            if form not in own.kept and len(own.kept) < _MAX_FORMS:
                size = own.size + _bytes(tensors)
                if size <= self._max_bytes:
                    own.kept[form], own.size, own.is_new = _copy(inputs), size, True

    def forget_failed(self, module: torch.nn.Module) -> None:
        if (own := self._of_model.get(module)) and own.running and own.is_new:
            own.size -= _bytes(tensors_in(own.kept.pop(own.running)))
            own.running = None

    def take(self, module: torch.nn.Module, is_inside_ddp: bool) -> Inputs | None:
        own = self._of_model.get(module)
        kept = own.kept.get(own.running) if own and own.running else None
        return _copy(kept) if kept and _may_call_twice(module, is_inside_ddp) else None
