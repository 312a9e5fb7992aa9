"""The norm of a step's gradients, with as few Python calls for each tensor as will do: a model has hundreds."""

import math
import operator

import torch

from lastgood.hook import statistics
from lastgood.hook.devices import Device
from lastgood.hook.torch_private import by_device_and_type, foreach_norm

_NARROW = (torch.float16, torch.bfloat16)
_gradient = operator.attrgetter("grad")


def _norms(group: list[torch.Tensor]) -> list[torch.Tensor]:
    """Accumulated so that finite float16 values do not overflow."""
    return foreach_norm(group, 2, dtype=torch.float32) if group[0].dtype in _NARROW else foreach_norm(group)


def _norm_of(gradients: list[torch.Tensor], device: Device) -> torch.Tensor | float | None:
    groups, norms = by_device_and_type(gradients), []
    for group in groups:
        if device.holds(group[0]):
            norms += _norms(group)
    if norms:
        return torch.linalg.vector_norm(torch.stack(norms))
    groups = [group for group in groups if group[0].is_cpu]
    for group in groups:
        norms += _norms(group)
    norm = math.hypot(*map(torch.Tensor.item, norms))
    if not math.isfinite(norm) and all(map(statistics.all_finite, groups)):
        return torch.finfo(torch.float32).max  # only the sum of squares overflowed
    return norm if norms else None


class GradientNorm:
    def __init__(self) -> None:
        self._are_dense = True

    def of(self, parameters: list[torch.Tensor], device: Device) -> torch.Tensor | float | None:
        """A tensor if the gradients are on `device`, and None if there are none that can be read."""
        if self._are_dense:
            found = [gradient for gradient in map(_gradient, parameters) if gradient is not None]
            try:
                if {*map(type, found)} <= {torch.Tensor}:
                    return _norm_of(found, device)
            except RuntimeError:  # one is sparse or nested; a failed device raises again below
                pass
            self._are_dense = False
        return _norm_of(statistics.gradients(parameters), device)
