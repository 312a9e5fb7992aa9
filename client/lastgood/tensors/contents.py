"""A batch's leaves as tensors, and host tensors as bytes."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy
import torch

from lastgood.tensors.torch_private import local_part

_kind_of = operator.attrgetter("layout", "requires_grad", "is_quantized", "is_nested")
_PLAIN = {(torch.strided, False, False, False)}


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_tensor(leaf: Any) -> torch.Tensor | None:
    if isinstance(leaf, torch.Tensor):
        tensor = local_part(leaf)
        return tensor.detach() if tensor is not None and tensor.requires_grad else tensor
    try:
        usable = leaf.flags.c_contiguous and leaf.flags.writeable
        return torch.from_numpy(leaf if usable else numpy.array(leaf, order="C"))
    except (TypeError, ValueError):  # a type or byte order that torch lacks
        return None


def as_tensors(leaves: Iterable[Any]) -> list[Any]:
    """Applies `as_tensor` to each. No Python runs for each if all are plain: a model may have thousands."""
    leaves = list(leaves)
    is_plain = (
        {torch.Tensor}.issuperset(map(type, leaves))
        and _PLAIN.issuperset(map(_kind_of, leaves))
        and all(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, leaves)))
    )
    return leaves if is_plain else list(map(as_tensor, leaves))


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """A view where it can be, which keeps the tensor alive. `numpy()` would forbid the script to resize it."""
    if not tensor.numel():
        return memoryview(b"")
    dense = (tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor).contiguous()
    return numpy.from_dlpack(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)).data
