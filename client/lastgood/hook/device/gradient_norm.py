"""The norm of a step's gradients, in a few calls however many tensors a model has."""

import itertools
import math

import torch

from lastgood.hook.device.devices import RankDevice
from lastgood.tensors import statistics
from lastgood.tensors.pieces import is_finite
from lastgood.tensors.torch_private import by_device_and_type, flatten_tensors, foreach_norm

_NARROW = (torch.float16, torch.bfloat16)
_SMALL = 1 << 10  # elements. Joining such tensors costs less than a call for each


def _host_squares(group: list[torch.Tensor]) -> float:
    """The sum of squares of tensors of one type. A dot product is faster than a norm, and float16 overflows in it."""
    small, flat, others, kind = [], [], [], group[0].dtype
    for gradient in group:
        if gradient.numel() <= _SMALL:
            small.append(gradient)
        elif gradient.is_contiguous():
            flat.append(gradient.view(-1))
        else:
            others.append(gradient)
    if small:
        flat.append(flatten_tensors(small))
    if kind is not torch.float32:
        flat, others = [], flat + others
    total = 0.0
    for values in flat:
        total += values.dot(values).item()
    for norm in foreach_norm(others, 2, dtype=torch.float32 if kind in _NARROW else None) if others else ():
        total += norm.item() * norm.item()
    return total


def gradient_norm(parameters: list[torch.Tensor], device: RankDevice) -> torch.Tensor | float | None:
    """A tensor if the gradients are on `device`, and None if there are none that can be read."""
    norms, on_host = [], []
    for group in by_device_and_type(statistics.gradients(parameters)):
        if device.holds(group[0]):  # the square of a finite 1e20 overflows float32, and a device cannot look again
            norms += foreach_norm(group, 2, dtype=torch.complex128 if group[0].is_complex() else torch.float64)
        elif group[0].is_cpu:
            on_host.append(group)
    if norms:
        return torch.linalg.vector_norm(torch.stack(norms))
    total = math.sqrt(sum(map(_host_squares, on_host)))
    if not math.isfinite(total) and all(map(is_finite, itertools.chain(*on_host))):
        return torch.finfo(torch.float32).max  # only the sum of squares overflowed
    return total if on_host else None
