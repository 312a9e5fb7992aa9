"""Reductions of tensors. They return tensors, so that the caller decides whether reading them may wait."""

import math
import operator
from collections.abc import Iterable

import torch

from lastgood.hook import torch_private
from lastgood.hook.torch_private import foreach_norm, local_part

_SMALL_BYTES = 64 << 20
REDUCIBLE = frozenset(
    {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int16}
    | {torch.int8, torch.uint8, torch.bool}
)
_gradient = operator.attrgetter("grad")
_kind = operator.attrgetter("__class__", "layout", "is_cpu", "is_nested", "dtype")
_ORDINARY = {(torch.Tensor, torch.strided, True, False, torch.float32)}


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


def device_range(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    low, high = torch.aminmax(tensor)
    return (low, high, (~torch.isfinite(tensor)).sum()) if tensor.is_floating_point() else (low, high)


def gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    found = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if (dense := local_part(gradient)) is not None:
            found.append(dense)
        elif gradient.is_sparse:
            found.append(torch_private.sparse_values(gradient))
    return found


def _norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Accumulated so that finite float16 values do not overflow."""
    groups: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    norms: list[torch.Tensor] = []
    for dtype, group in groups.items():
        narrow = dtype is torch.float16 or dtype is torch.bfloat16
        norms += foreach_norm(group, 2, dtype=torch.float32) if narrow else foreach_norm(group)
    return norms


def device_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.linalg.vector_norm(torch.stack(_norms(tensors)))


def host_norm(tensors: list[torch.Tensor]) -> float:
    norm = math.hypot(*map(torch.Tensor.item, _norms(tensors)))
    overflowed = norm - norm != 0 and all_finite(tensors)  # only the sum of squares did
    return torch.finfo(torch.float32).max if overflowed else norm


def ordinary_host_norm(parameters: Iterable[torch.Tensor]) -> float | None:
    """A short cut to the norm of the gradients. None unless all are dense float32 on the CPU, and it is finite."""
    found = [gradient for gradient in map(_gradient, parameters) if gradient is not None]
    if set(map(_kind, found)) != _ORDINARY:
        return None
    norm = math.hypot(*map(torch.Tensor.item, foreach_norm(found)))
    return norm if math.isfinite(norm) else None


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """Waits for the device: for host tensors and replays only."""
    return all(bool(torch.isfinite(tensor).all()) for tensor in tensors)
