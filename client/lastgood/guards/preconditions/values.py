"""Rules for operands whose elements are quantities: probabilities, weights, counts and offsets."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lastgood.guards.preconditions import mends
from lastgood.guards.preconditions.violation import Offence
from lastgood.tensors.pieces import any_is, count, mask_of


def probability(tensor: Tensor) -> Offence | None:
    if not tensor.is_floating_point() or (mask := mask_of(lambda p: ~((p >= 0) & (p <= 1)), tensor)) is None:
        return None
    return Offence(tensor, mask, tensor.masked_fill(mask, mends.EVEN_CHANCE), "[0, 1]", low=0, high=1)


def non_negative(tensor: Tensor) -> Offence | None:
    mask = mask_of(lambda values: ~(values >= 0), tensor)
    return None if mask is None else Offence(tensor, mask, tensor.masked_fill(mask, 0), "0 or more", low=0)


def sampling_weights(weights: Tensor) -> Offence | None:
    if not any_is(lambda values: ~(values.isfinite() & (values >= 0)), weights) and weights.any(-1).all():
        return None
    if (mask := mends.bad_weights(weights)) is None or not mask.any():
        return None
    return Offence(weights, mask, weights.masked_fill(mask, 1), "finite and 0 or more, with a row sum above 0", low=0)


def true(condition: Tensor) -> Offence | None:
    mask = condition == 0
    if condition.numel() != 1 or not mask.any():
        return None
    return Offence(condition, mask, torch.ones_like(condition), "anything but 0")


def bag_offsets(offsets: Tensor, indices: Tensor) -> Offence | None:
    size = indices.numel()
    if (safe := mends.ordered_offsets(offsets, size)) is None:
        return None
    mask = offsets != safe
    if not mask.any():
        return None
    offence = Offence(offsets, mask, safe, f"from 0, never decreasing, up to {size}", 0, size, size=size)
    offence.cuda = bool(mask[1:].any())
    offence.cpu = bool(mask[0] or offsets[-1] > size)
    if not offence.cuda:
        offence.note = "CUDA reads the first offset as 0, whatever it is."
    elif not offence.cpu:
        offence.note = "The CPU does not check that offsets never decrease."
    return offence


def group_offsets(offsets: Tensor, a: Tensor, b: Tensor) -> Offence | None:
    if (safe := mends.group_offsets(offsets, a, b)) is None or not (mask := offsets != safe).any():
        return None
    size, multiple = mends.group_limits(a, b)
    allowed = f"from 0, never decreasing, up to {size}"
    if multiple > 1:
        allowed += f", and a multiple of {multiple} but for the last"
    note = "Only the bfloat16 kernel of Hopper and Blackwell GPUs checks these offsets."
    return Offence(offsets, mask, safe, allowed, 0, size, size=size, note=note)


def mask_fits(mask: Tensor, destination: Tensor, source: Tensor | Sequence[int]) -> Offence | None:
    available = source.numel() if isinstance(source, Tensor) else math.prod(source)
    spread = mends.spread_mask(mask, destination)
    if spread is None or (selected := count(lambda chosen: chosen, spread)) <= available:
        return None
    safe = mends.mask_fits(mask, destination, source)
    return Offence(mask, None, safe, f"at most {available} true elements", 0, available, size=available, found=selected)


def repeats(counts: Tensor, output_size: int | None) -> Offence | None:
    if counts.dim() != 1 or counts.numel() == 0 or counts.is_floating_point():
        return None
    offence = non_negative(counts)
    if output_size is None or output_size < 0:
        return offence
    if offence is None and (found := int(counts.sum())) != output_size:
        allowed = f"a sum of {output_size}"
        offence = Offence(counts, None, None, allowed, output_size, output_size, size=output_size, found=found)
    if offence:
        offence.safe = mends.adding_up_to(counts, output_size)
    return offence


def segment_lengths(lengths: Tensor, data: Tensor, axis: int, unsafe: bool = False) -> Offence | None:
    offence = non_negative(lengths)
    if offence is None or lengths.dim() == 0 or not -data.dim() <= axis < data.dim():
        return None
    offence.safe = mends.adding_up_to(lengths, data.size(axis))
    if unsafe:
        offence.cpu, offence.note = False, "With unsafe=True, the CPU does not check the lengths."
    return offence
