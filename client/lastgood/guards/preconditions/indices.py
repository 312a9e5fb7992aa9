"""Rules for operands whose elements are positions: class labels and indices.

A call that is wrong in some other way, such as in a dtype or a dim, passes: torch rejects it on the host.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lastgood.guards.preconditions.mends import ctc_read, extent
from lastgood.guards.preconditions.violation import Offence
from lastgood.tensors.pieces import mask_of, pieces, unexpanded

_INT32_MIN = -(2**31)
_SMALL_INDEX_COUNT = 16
# From this version on, selecting more rows than that goes through the gather kernels, which check all 64 bits.
_GATHERS_ROWS = torch.__version__ >= "2.8"


def class_index(target: Tensor, scores: Tensor, ignore: int | None = None) -> Offence | None:
    return _outside(target, extent(scores, 1 if scores.dim() > 1 else 0), ignore=ignore)


def label_list(target: Tensor, scores: Tensor) -> Offence | None:
    return _outside(target, extent(scores, -1), low=-1)


def ctc_labels(targets: Tensor, log_probs: Tensor, lengths: Tensor | Sequence[int]) -> Offence | None:
    if (read := ctc_read(targets, lengths)) is None:
        return None
    offence = _outside(targets, extent(log_probs, -1), read=read)
    if offence:
        offence.note = "No kernel checks these labels: they cause a stray read, which may or may not crash."
    return offence


def index(indices: Tensor, source: Tensor | int, dim: int = 0) -> Offence | None:
    return _outside(indices, extent(source, dim))


def wrapping_index(indices: Tensor, source: Tensor | int, dim: int = 0) -> Offence | None:
    size = extent(source, dim)
    return _outside(indices, size, low=-size)


def flat_index(indices: Tensor, source: Tensor) -> Offence | None:
    return wrapping_index(indices, source.numel())


def unpool_index(indices: Tensor, output_size: Sequence[int]) -> Offence | None:
    return _outside(indices, math.prod(output_size))


def one_hot_index(labels: Tensor, num_classes: int) -> Offence | None:
    if labels.dtype != torch.int64:
        return None
    if num_classes != -1:
        return _outside(labels, num_classes)
    negative = mask_of(lambda values: values < 0, labels)
    return None if negative is None else Offence(labels, negative, labels.clamp(min=0), "0 or more", low=0)


def narrowed_index(indices: Tensor, source: Tensor, dim: int = 0) -> Offence | None:
    """Checks an index as those CUDA kernels do that first cut it to 32 bits."""
    offence = index(indices, source, dim)
    if offence and indices.dtype == torch.int64 and source.numel() < 2**31:
        low_bits = indices[offence.mask] & 0xFFFFFFFF
        if (low_bits < extent(source, dim)).all():
            offence.cuda = False
            offence.note = "CUDA checks only the low 32 bits, which are in range, and silently uses the wrong row."
    return offence


def selected_index(indices: Tensor, source: Tensor, dim: int = 0) -> Offence | None:
    if source.is_sparse:
        return wrapping_index(indices, source, dim)
    if _GATHERS_ROWS and indices.numel() > _SMALL_INDEX_COUNT:
        return index(indices, source, dim)
    return narrowed_index(indices, source, dim)


def advanced_index(indices: Sequence[Tensor | None], source: Tensor) -> Offence | None:
    """Checks x[a, :, b]. None stands for a slice, and a mask uses up as many dimensions as it has."""
    first, safe, dim = None, list(indices), 0
    for position, item in enumerate(indices):
        if item is None:
            dim += 1
        elif item.dtype in (torch.bool, torch.uint8):
            dim += item.dim()
        else:
            if offence := wrapping_index(item, source, dim):
                first, safe[position] = first or offence, offence.safe
            dim += 1
    if first is None or any(item is not None and _selects_nothing(item) for item in indices):
        return None
    first.safe = safe
    return first


def sparse_index(indices: Tensor, shape: Sequence[int]) -> Offence | None:
    if indices.dim() != 2 or len(indices) > len(shape) or 0 in shape:
        return None
    sizes = indices.new_tensor(shape[: len(indices)]).unsqueeze(1)
    mask = (indices < 0) | (indices >= sizes)
    if not mask.any():
        return None
    size = shape[int(mask.any(1).nonzero()[0])]
    return Offence(indices, mask, indices.clamp(min=0).minimum(sizes - 1), f"[0, {size})", 0, size - 1, size=size)


def _selects_nothing(item: Tensor) -> bool:
    return not item.any() if item.dtype in (torch.bool, torch.uint8) else item.numel() == 0


def _outside(
    tensor: Tensor, size: int, low: int = 0, ignore: int | None = None, read: Tensor | None = None
) -> Offence | None:
    if size <= 0 or tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        return None

    def offends(values: Tensor, is_read: Tensor | bool = True) -> Tensor:
        wide = values.long()  # In uint8, the bounds themselves would wrap.
        return ((wide < low) | (wide >= size)) & is_read & (True if ignore is None else wide != ignore)

    operands = (unexpanded(tensor),) if read is None else (tensor, read)
    if (mask := mask_of(offends, *operands)) is None:
        return None
    safe = operands[0].clone()
    for part, is_bad in pieces(safe, mask):
        # The nearest class rather than the ignored one: a loss with every target ignored is NaN.
        part.copy_(torch.where(is_bad, part.long().clamp(0, size - 1), part))
    mask, safe = mask.expand_as(tensor), safe.expand_as(tensor)
    allowed = f"[{low}, {size})" + ("" if ignore is None or low <= ignore < size else f" or {ignore}")
    offence = Offence(tensor, mask, safe, allowed, low, size - 1, ignore, size)
    if tensor.dtype == torch.int32 and tensor.device.type == "cpu" and (tensor[mask] == _INT32_MIN).all():
        offence.cuda = False
        offence.note = "This is what a NaN cast to int32 becomes on the CPU. On CUDA it becomes 0, a valid index."
    return offence
