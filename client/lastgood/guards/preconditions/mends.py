"""For each rule, the operand with its offending elements replaced, computed without reading a value on the host.

A valid operand comes back with equal values. None means that there is nothing to mend, or that torch itself will refuse
the call on the host.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lastgood.tensors.pieces import unexpanded

EVEN_CHANCE = 0.5  # not the nearest bound, where the gradient of a cross entropy overflows float16
_MASKS = (torch.bool, torch.uint8)
_GROUP_ALIGNMENT = 8  # 16 bytes of bfloat16


def extent(source: Tensor | int, dim: int) -> int:
    """The size of the indexed dimension, or 0 where there is nothing to index."""
    if not isinstance(source, Tensor):
        return source
    shape = source.shape or (1,)
    return shape[dim] if source.numel() and -len(shape) <= dim < len(shape) else 0


def _within(indices: Tensor, size: int, low: int = 0) -> Tensor | None:
    if size <= 0 or indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        return None
    # An expanded index stays one: kernels add up in another order for it.
    compact, kind = unexpanded(indices), torch.iinfo(indices.dtype)
    safe = (
        compact.clamp(low, size - 1) if kind.bits == 64 else compact.clamp(max(low, kind.min), min(size - 1, kind.max))
    )
    return safe if compact is indices else safe.expand(indices.shape)


def index(indices: Tensor, source: Tensor | int, dim: int = 0) -> Tensor | None:
    return _within(indices, extent(source, dim))


narrowed_index = index


def wrapping_index(indices: Tensor, source: Tensor | int, dim: int = 0) -> Tensor | None:
    size = extent(source, dim)
    return _within(indices, size, low=-size)


def selected_index(indices: Tensor, source: Tensor, dim: int = 0) -> Tensor | None:
    return (wrapping_index if source.is_sparse else index)(indices, source, dim)


def flat_index(indices: Tensor, source: Tensor) -> Tensor | None:
    return wrapping_index(indices, source.numel())


def unpool_index(indices: Tensor, output_size: Sequence[int]) -> Tensor | None:
    return _within(indices, math.prod(output_size))


def one_hot_index(labels: Tensor, num_classes: int) -> Tensor | None:
    if labels.dtype != torch.int64:
        return None
    return labels.clamp(min=0) if num_classes == -1 else _within(labels, num_classes)


def class_index(target: Tensor, scores: Tensor, ignore: int | None = None) -> Tensor | None:
    safe = index(target, scores, 1 if scores.dim() > 1 else 0)
    if safe is None or ignore is None or not torch.iinfo(target.dtype).min <= ignore <= torch.iinfo(target.dtype).max:
        return safe
    return torch.where(target == ignore, target, safe)


def label_list(target: Tensor, scores: Tensor) -> Tensor | None:
    return _within(target, extent(scores, -1), low=-1)


def ctc_read(targets: Tensor, lengths: Tensor | Sequence[int]) -> Tensor | None:
    """The mask of the labels that CTC reads. Padding beyond a target's length may hold anything."""
    counts = torch.as_tensor(lengths).to(targets.device, non_blocking=not targets.is_cpu).reshape(-1, 1)
    if targets.dim() == 1:
        return torch.arange(len(targets), device=targets.device) < counts.sum()
    if targets.dim() == 2 and len(targets) == len(counts):
        return torch.arange(targets.size(1), device=targets.device) < counts
    return None


def ctc_labels(targets: Tensor, log_probs: Tensor, lengths: Tensor | Sequence[int]) -> Tensor | None:
    read, safe = ctc_read(targets, lengths), index(targets, log_probs, -1)
    return None if read is None or safe is None else torch.where(read, safe, targets)


def advanced_index(indices: Sequence[Tensor | None], source: Tensor) -> list[Tensor | None] | None:
    """Mends x[a, :, b]. None stands for a slice, and a mask uses up as many dimensions as it has."""
    if any(item is not None and not item.numel() for item in indices):
        return None
    safe, dim = [], 0
    for item in indices:
        is_mask = item is not None and item.dtype in _MASKS
        mended = None if item is None or is_mask else wrapping_index(item, source, dim)
        safe.append(item if mended is None else mended)
        dim += item.dim() if item is not None and is_mask else 1
    return safe


def probability(tensor: Tensor) -> Tensor | None:
    return torch.where((tensor >= 0) & (tensor <= 1), tensor, EVEN_CHANCE) if tensor.is_floating_point() else None


def non_negative(tensor: Tensor) -> Tensor:
    return tensor.masked_fill(~(tensor >= 0), 0)


def bad_weights(weights: Tensor) -> Tensor | None:
    if not weights.is_floating_point() or weights.dim() not in (1, 2):
        return None
    return ~(weights.isfinite() & (weights >= 0)) | (weights == 0).all(-1, keepdim=True)


def sampling_weights(weights: Tensor) -> Tensor | None:
    return None if (bad := bad_weights(weights)) is None else weights.masked_fill(bad, 1)


def true(condition: Tensor) -> Tensor | None:
    return condition.masked_fill(condition == 0, 1) if condition.numel() == 1 else None


def ordered_offsets(offsets: Tensor, count: int) -> Tensor | None:
    if offsets.dim() != 1 or offsets.numel() == 0 or offsets.is_floating_point():
        return None
    return torch.cat([torch.zeros_like(offsets[:1]), offsets[1:]]).clamp(0, count).cummax(0).values


def bag_offsets(offsets: Tensor, indices: Tensor) -> Tensor | None:
    safe = ordered_offsets(offsets, indices.numel())
    return safe if safe is None or offsets.is_cpu else torch.cat([offsets[:1], safe[1:]])  # CUDA never reads the first


def _has_grouped_kernel(a: Tensor) -> bool:
    """Whether a kernel reads the offsets; else torch slices on the host. A CPU tensor stands for such a GPU's."""
    if a.dtype != torch.bfloat16:
        return False
    return not a.is_cuda or (not torch.version.hip and torch.cuda.get_device_capability(a.device)[0] in (9, 10))


def group_limits(a: Tensor, b: Tensor) -> tuple[int, int]:
    """The size of the dimension that grouped_mm splits, and what all groups but the last must be a multiple of."""
    a_by_rows, b_by_rows = a.stride(-1) == 1, b.stride(-1) == 1
    if a.dim() == 3:
        return b.size(1), _GROUP_ALIGNMENT
    if b.dim() == 3:
        return a.size(0), 1 if a_by_rows else _GROUP_ALIGNMENT
    return min(a.size(1), b.size(0)), _GROUP_ALIGNMENT if a_by_rows or not b_by_rows else 1


def group_offsets(offsets: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    is_well_formed = offsets.dim() == 1 and offsets.dtype == torch.int32 and {a.dim(), b.dim()} in ({2}, {2, 3})
    if not is_well_formed or not _has_grouped_kernel(a):
        return None
    size, multiple = group_limits(a, b)
    ends = offsets.clamp(0, size).cummax(0).values
    return ends if multiple == 1 else torch.cat([ends[:-1] - ends[:-1] % multiple, ends[-1:]])


def spread_mask(mask: Tensor, destination: Tensor) -> Tensor | None:
    try:
        return mask.expand(torch.broadcast_shapes(mask.shape, destination.shape)) if mask.dtype == torch.bool else None
    except RuntimeError:
        return None


def mask_fits(mask: Tensor, destination: Tensor, source: Tensor | Sequence[int]) -> Tensor | None:
    """Mends a mask that takes too many values. `source` is a tensor, or its shape in the backward op."""
    available = source.numel() if isinstance(source, Tensor) else math.prod(source)
    spread = spread_mask(mask, destination)
    return None if spread is None else spread & (spread.flatten().cumsum(0) <= available).view(spread.shape)


def adding_up_to(counts: Tensor, total: int) -> Tensor:
    """Mends the counts rather than the total, which later shapes depend on."""
    ends = counts.clamp(0, total).cumsum(-1).clamp(max=total)
    ends[..., -1].fill_(total)
    return ends.diff(prepend=torch.zeros_like(ends[..., :1])).to(counts.dtype)


def repeats(counts: Tensor, output_size: int | None) -> Tensor | None:
    if counts.dim() != 1 or counts.is_floating_point():
        return None
    return non_negative(counts) if output_size is None or output_size < 0 else adding_up_to(counts, output_size)


def segment_lengths(lengths: Tensor, data: Tensor, axis: int, _unsafe: bool = False) -> Tensor | None:
    if lengths.dim() == 0 or not -data.dim() <= axis < data.dim():
        return None
    return torch.where((lengths < 0).any(), adding_up_to(lengths, data.size(axis)), lengths)
