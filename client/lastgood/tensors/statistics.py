"""The ranges of tensors on the host, and the gradients that can be read."""

import math
from collections.abc import Iterable
from types import NoneType

import torch

from lastgood.tensors import torch_private
from lastgood.tensors.contents import as_tensors

Range = tuple[float, float, int]  # the least value, the greatest, and how many are not finite
_SMALL_BYTES = 64 << 20
REDUCIBLE = frozenset(
    {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int16}
    | {torch.int8, torch.uint8, torch.bool}
)


def has_range(tensor: torch.Tensor) -> bool:
    """Whether a tensor's range can be taken. Not a huge expanded view's: the reduction would first copy it."""
    if tensor.dtype not in REDUCIBLE or not tensor.numel():
        return False
    return tensor.nbytes <= _SMALL_BYTES or tensor.nbytes <= tensor.untyped_storage().nbytes()


def host_ranges(tensors: Iterable[torch.Tensor]) -> list[Range]:
    """The count of non-finite values is twenty times dearer than the ends, so only a non-finite end calls for it."""
    ranges = []
    for tensor in tensors:
        ends = torch.aminmax(tensor)
        low, high = ends[0].item() + 0, ends[1].item() + 0
        is_finite = -math.inf < low <= high < math.inf
        ranges.append((low, high, 0 if is_finite else tensor.numel() - int(torch.isfinite(tensor).sum())))
    return ranges


def are_finite(small: list[torch.Tensor]) -> bool:
    """Looks at many small tensors of one type in two calls."""
    return not host_ranges([torch_private.flatten_tensors(small)])[0][2]


def gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The values that this process holds of each gradient, detached."""
    held = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    if NoneType not in map(type, found := as_tensors(held)):
        return found
    sparse = [torch_private.sparse_values(gradient) for gradient in held if gradient.is_sparse]
    return [dense for dense in found if dense is not None] + sparse
