"""The norm of a step's gradients, with as few Python calls for each tensor as will do: a model has hundreds."""

import functools
import math
import operator

import torch

from lastgood.hook import blas, statistics
from lastgood.hook.devices import CpuDevice, Device
from lastgood.hook.torch_private import by_device_and_type, foreach_norm

_NARROW = (torch.float16, torch.bfloat16)
_gradient = operator.attrgetter("grad")
_kind = operator.attrgetter("__class__", "is_cpu", "dtype")
_USUAL = {(torch.Tensor, True, torch.float32)}


def _norms(group: list[torch.Tensor]) -> list[torch.Tensor]:
    """Accumulated so that finite float16 values do not overflow."""
    return foreach_norm(group, 2, dtype=torch.float32) if group[0].dtype in _NARROW else foreach_norm(group)


def _host_norm(group: list[torch.Tensor]) -> float:
    return math.hypot(*map(torch.Tensor.item, _norms(group)))


def _norm_of_any(gradients: list[torch.Tensor], device: Device) -> torch.Tensor | float | None:
    groups, norms = by_device_and_type(gradients), []
    for group in groups:
        if device.holds(group[0]):
            norms += _norms(group)
    if norms:
        return torch.linalg.vector_norm(torch.stack(norms))
    groups = [group for group in groups if group[0].is_cpu]
    norm = math.hypot(*map(_host_norm, groups))
    if not math.isfinite(norm) and all(map(statistics.all_finite, groups)):
        return torch.finfo(torch.float32).max  # only the sum of squares overflowed
    return norm if groups else None


class GradientNorm:
    def __init__(self) -> None:
        self._are_dense = True

    @functools.cached_property
    def _squares(self) -> blas.Squares | None:
        return blas.find_squares()

    def _norm_of_usual(self, gradients: list[torch.Tensor]) -> float | None:
        """None unless they are float32 on the CPU, and their norm is finite."""
        if {*map(_kind, gradients)} != _USUAL or self._squares is None:
            return None
        total, others = self._squares.sum(gradients)
        if others:
            total += _host_norm(others) ** 2
        return math.sqrt(total) if math.isfinite(total) else None

    def of(self, parameters: list[torch.Tensor], device: Device) -> torch.Tensor | float | None:
        """A tensor if the gradients are on `device`, and None if there are none that can be read."""
        if self._are_dense:
            found = [gradient for gradient in map(_gradient, parameters) if gradient is not None]
            try:
                if type(device) is CpuDevice and (norm := self._norm_of_usual(found)) is not None:
                    return norm
                if {*map(type, found)} <= {torch.Tensor}:
                    return _norm_of_any(found, device)
            except RuntimeError:  # one is sparse or nested; a failed device raises again below
                pass
            self._are_dense = False
        return _norm_of_any(statistics.gradients(parameters), device)
