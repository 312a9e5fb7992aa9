"""The norm of a step's gradients, in a few calls however many tensors a model has."""

import itertools
import math

import torch

from lastgood.hook.device.devices import Device
from lastgood.tensors import statistics
from lastgood.tensors.pieces import is_finite
from lastgood.tensors.torch_private import by_device_and_type, foreach_norm

_NARROW = (torch.float16, torch.bfloat16)
_LARGE = 1 << 14


def _norms(group: list[torch.Tensor]) -> list[torch.Tensor]:
    """Accumulated so that finite float16 values do not overflow."""
    return foreach_norm(group, 2, dtype=torch.float32) if group[0].dtype in _NARROW else foreach_norm(group)


def _device_norms(group: list[torch.Tensor]) -> list[torch.Tensor]:
    """The square of a finite 1e20 overflows float32, and a device cannot be asked to look again."""
    return foreach_norm(group, 2, dtype=torch.complex128 if group[0].is_complex() else torch.float64)


def _host_norms(group: list[torch.Tensor]) -> list[float]:
    """On the CPU, a dot product reads a large tensor several times faster than a norm does."""
    small, norms = [], []
    for gradient in group:
        if gradient.numel() >= _LARGE and gradient.dtype == torch.float32 and gradient.is_contiguous():
            flat = gradient.detach().view(-1)
            norms.append(math.sqrt(flat.dot(flat).item()))
        else:
            small.append(gradient)
    return norms + [norm.item() for norm in (_norms(small) if small else ())]


def gradient_norm(parameters: list[torch.Tensor], device: Device) -> torch.Tensor | float | None:
    """A tensor if the gradients are on `device`, and None if there are none that can be read."""
    groups = by_device_and_type(statistics.gradients(parameters))
    if norms := list(itertools.chain(*(_device_norms(group) for group in groups if device.holds(group[0])))):
        return torch.linalg.vector_norm(torch.stack(norms))
    groups = [group for group in groups if group[0].is_cpu]
    total = math.hypot(*(norm for group in groups for norm in _host_norms(group)))
    if not math.isfinite(total) and all(map(is_finite, itertools.chain(*groups))):
        return torch.finfo(torch.float32).max  # only the sum of squares overflowed
    return total if groups else None
