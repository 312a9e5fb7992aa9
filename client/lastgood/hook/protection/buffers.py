"""A copy of the models' buffers from before an update's first step. BatchNorm's take a NaN in the forward pass."""

import itertools

import torch

from lastgood.steps.models import Models, Weight
from lastgood.system.warnings import warn_once
from lastgood.tensors.cuda_state import waiting_allowed
from lastgood.tensors.pieces import any_is
from lastgood.tensors.torch_private import foreach_copy, local_part

_MAX_BYTES = 128 << 20  # a quantized model keeps its weights in buffers, and the GPU has no room for a copy


def _smallest(buffers: list[Weight]) -> list[Weight]:
    sized = sorted(
        ((b.tensor.nbytes, b) for b in buffers if local_part(b.tensor) is not None), key=lambda pair: pair[0]
    )
    fitting = sum(total <= _MAX_BYTES for total in itertools.accumulate(size for size, _ in sized))
    if fitting < len(sized):
        warn_once("buffers", f"the {len(sized) - fitting} largest buffers will not be put back after a bad step")
    return [buffer for _, buffer in sized[:fitting]]


class SavedBuffers:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._copies: dict[str, torch.Tensor] = {}
        self._listed: tuple[int, list[Weight]] = (-1, [])

    def _live(self) -> dict[str, torch.Tensor]:
        weights = self._models.weights()
        if self._listed[0] != self._models.revision:
            self._listed = self._models.revision, _smallest([weight for weight in weights if weight.is_buffer])
        found = ((weight.name, weight.tensor) for weight in self._listed[1] if weight.key in weight.table)
        local = ((name, local_part(tensor.data)) for name, tensor in found if tensor is not None)
        return {name: tensor for name, tensor in local if tensor is not None}

    def _fits(self, name: str, tensor: torch.Tensor) -> bool:
        copy = self._copies.get(name)
        return copy is not None and (copy.shape, copy.dtype, copy.device) == (tensor.shape, tensor.dtype, tensor.device)

    def save(self, *, only_new: bool = False) -> None:
        live = self._live()
        again = [name for name, tensor in live.items() if self._fits(name, tensor)]
        if again and not only_new:
            foreach_copy([self._copies[name] for name in again], [live[name] for name in again])
        if len(again) < len(live) or len(again) < len(self._copies):
            with torch.inference_mode(False):
                self._copies = {n: self._copies[n] if self._fits(n, t) else t.clone() for n, t in live.items()}

    @waiting_allowed()
    def restore(self) -> None:
        for name, tensor in self._live().items():
            # Only if it has changed: a constant may be an expanded view.
            if self._fits(name, tensor) and any_is(torch.ne, tensor, self._copies[name]):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.copy_(self._copies[name])

    def as_saved(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return self._copies[name] if self._fits(name, tensor) else tensor
