"""Most batches are dense host tensors, shaped like an earlier batch. Their description is worked out once."""

import functools
import operator
from typing import Any, NamedTuple

import torch

from lastgood.documents import Json
from lastgood.hook import statistics

MAX_FIELDS = 16  # with statistics; every field is recorded
MAX_NAME = 48
_form = operator.attrgetter("__class__", "layout", "is_cpu", "requires_grad", "dtype", "shape")
_ORDINARY = (torch.Tensor, torch.strided, True, False)


class Description(NamedTuple):
    """Shared between batches, so nobody may change it."""

    entries: list[Json]
    fields: list[list[Any]]
    sizes: list[int]
    size: int


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=64)
def _describe(paths: tuple[str, ...], forms: tuple[Any, ...]) -> Description | None:
    entries, fields, sizes = [], [], []  # type: ignore[var-annotated]
    for path, (*kind, dtype, shape) in zip(paths, forms, strict=True):
        if tuple(kind) != _ORDINARY or dtype not in statistics.REDUCIBLE or not shape.numel():
            return None
        name, size = dtype_name(dtype), shape.numel() * dtype.itemsize
        entries.append({"name": path, "dtype": name, "shape": list(shape), "bytes": [sum(sizes), size]})
        fields.append([path[:MAX_NAME], name, list(shape)])
        sizes.append(size)
    return Description(entries, fields, sizes, sum(sizes))


def describe(leaves: dict[str, Any]) -> Description | None:
    """None unless each leaf's bytes can be copied as they lie."""
    if len(leaves) > MAX_FIELDS:
        return None
    try:
        described = _describe(tuple(leaves), tuple(map(_form, leaves.values())))
    except (AttributeError, RuntimeError):  # an array has no layout, and a nested tensor no shape
        return None
    for tensor in leaves.values() if described else ():
        if not tensor.is_contiguous() or tensor.is_neg():
            return None
    return described
