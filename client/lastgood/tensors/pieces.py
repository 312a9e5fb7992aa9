"""Looks through a tensor of any size and type with little memory: a GPU may have room for the step and no more.

A function that looks at values waits for the device, so a healthy step must not call it on a GPU's tensor.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Test = Callable[..., Tensor]  # element by element
PIECE = 1 << 22  # elements: 32 MB in the widest type


def pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields matching views of tensors that have one shape."""
    if tensors[0].numel() <= PIECE:
        yield tensors
        return
    dim = next(dim for dim, size in enumerate(tensors[0].shape) if size > 1)
    for halves in zip(*(tensor.chunk(2, dim) for tensor in tensors), strict=True):
        yield from pieces(*halves)


def _computable(piece: Tensor) -> Tensor:
    """The piece in a type that has kernels, which float8 lacks."""
    return piece.float() if piece.element_size() == 1 and piece.is_floating_point() else piece


def _results(test: Test, tensors: tuple[Tensor, ...]) -> Iterator[Tensor]:
    # Detached, or activation checkpointing would count the tensors that this saves for a backward pass.
    return (test(*map(_computable, parts)) for parts in pieces(*(tensor.detach() for tensor in tensors)))


def any_is(test: Test, *tensors: Tensor) -> bool:
    return any(map(Tensor.any, _results(test, tensors)))


def count(test: Test, *tensors: Tensor) -> int:
    return sum(int(result.sum()) for result in _results(test, tensors))


def mask_of(test: Test, *tensors: Tensor) -> Tensor | None:
    """The mask of elements that pass. None if none does, and then nothing of the tensor's size was allocated."""
    if not any_is(test, *tensors):
        return None
    mask = torch.empty_like(tensors[0], dtype=torch.bool, memory_format=torch.contiguous_format)
    for (target,), result in zip(pieces(mask), _results(test, tensors), strict=True):
        target.copy_(result)
    return mask


def _are_all_finite(piece: Tensor) -> Tensor:
    """A finite sum shows it, ten times faster. One that is not finite may only have overflowed."""
    return piece.sum().isfinite() or piece.isfinite().all()


def is_finite(tensor: Tensor) -> bool:
    can_be_otherwise = (tensor.is_floating_point() and "float4" not in str(tensor.dtype)) or tensor.is_complex()
    return not can_be_otherwise or all(_results(_are_all_finite, (tensor,)))


def finite_range(tensor: Tensor) -> list[float] | None:
    """The least and the greatest finite value, or magnitude. None if there is none."""
    low, high = math.inf, -math.inf
    for values in _results(lambda piece: piece.abs() if piece.is_complex() else piece.double(), (tensor,)):
        if values.numel():
            low = min(low, values.nan_to_num(*[math.inf] * 3).min().item())
            high = max(high, values.nan_to_num(*[-math.inf] * 3).max().item())
    return [low, high] if low <= high else None


def unexpanded(tensor: Tensor) -> Tensor:
    """Undoes `expand`, which makes the index of a gather far larger than its storage."""
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if size > 1 and stride == 0:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor
