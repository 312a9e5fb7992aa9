"""Reductions of tensors. They return tensors, so that the caller decides whether reading them may wait."""

import math
from collections.abc import Iterable

import torch

from lastgood.tensors import torch_private
from lastgood.tensors.torch_private import local_part

_SMALL_BYTES, _STRIDED = 64 << 20, torch.strided
REDUCIBLE = frozenset(
    {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int16}
    | {torch.int8, torch.uint8, torch.bool}
)


def has_range(tensor: torch.Tensor) -> bool:
    """A huge expanded view has none: the reduction would first make a copy of it."""
    if tensor.dtype not in REDUCIBLE or not tensor.numel():
        return False
    return tensor.nbytes <= _SMALL_BYTES or tensor.nbytes <= tensor.untyped_storage().nbytes()


def host_range(tensor: torch.Tensor) -> tuple[float, float, int]:
    """Min, max and non-finite count. The count is twenty times dearer, and only a non-finite end calls for it."""
    ends = torch.aminmax(tensor)
    low, high = ends[0].item() + 0, ends[1].item() + 0
    if math.isfinite(low) and math.isfinite(high):
        return low, high, 0
    return low, high, tensor.numel() - int(torch.isfinite(tensor).sum())


def gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    found = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if type(gradient) is torch.Tensor and gradient.layout is _STRIDED and gradient.untyped_storage().nbytes():
            found.append(gradient)  # what `local_part` would say, without a call for each of a thousand tensors
        elif (dense := local_part(gradient)) is not None:
            found.append(dense)
        elif gradient.is_sparse:
            found.append(torch_private.sparse_values(gradient))
    return found
