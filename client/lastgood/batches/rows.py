"""Rebuilds a batch with other tensors or other rows in it, keeping its classes."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy
import torch

from lastgood.batches.copying import copy_of
from lastgood.batches.structure import MAX_DEPTH, ROOT, children, stored_entries, tensors_in

KEEP = object()


class NotByRowsError(ValueError):
    """The batch does not hold one row for each sample."""


def rebuild(value: Any, replace: Callable[[str, Any], Any], path: str = ROOT, depth: int = 0) -> Any:
    """Copies a structure with some parts replaced.

    `replace(path, part)` gives the new part, or KEEP to look inside it. Untouched parts are shared.
    """
    if (new := replace(path, value)) is not KEEP:
        return new
    if isinstance(value, torch.Tensor | numpy.ndarray | str) or depth > MAX_DEPTH:
        return value
    before = list(children(value, path))
    after = {key: rebuild(item, replace, child_path, depth + 1) for key, child_path, item in before}
    if all(after[key] is item for key, _, item in before):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*after.values())
    if isinstance(value, list | tuple):
        return type(value)(after.values())
    is_keyed = stored_entries(value) is not None
    if is_keyed and not isinstance(value, MutableMapping):
        return type(value)(after)
    clone = copy.copy(value)
    if is_keyed and not isinstance(clone, dict):  # the copy may share the dict that holds its entries
        vars(clone).update({name: item.copy() for name, item in vars(clone).items() if isinstance(item, dict)})
    for key, item in after.items():
        if is_keyed:
            clone[key] = item
        elif dataclasses.is_dataclass(clone):
            object.__setattr__(clone, key, item)  # it may be frozen
        else:
            setattr(clone, key, item)
    return clone


def part_at(batch: Any, wanted: str, root: str = ROOT) -> Any:
    value, path = batch, root
    while path != wanted:
        inside = [(at, item) for _, at, item in children(value, path) if f"{wanted}.".startswith((f"{at}.", f"{at}["))]
        if not inside:
            raise NotByRowsError(f"the other batch has no {wanted}")
        path, value = inside[0]
    return value


def _holds_samples(part: Any, path: str, size: int) -> bool:
    """A list of `size` things may be the samples, or as many fields that each have `size` rows."""
    if not isinstance(part, list | tuple) or len(part) != size or hasattr(part, "_fields"):
        return False
    as_fields = all(isinstance(item, torch.Tensor) and item.shape[:1] == (size,) for item in part)
    return not as_fields and (path != ROOT or len({type(item) for item in part}) == 1)


def row_count(batch: Any) -> int | None:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), None)


def mix(batch: Any, size: int, donor: Any, picks: Mapping[int, int], *, partly: bool = False) -> Any:
    """`batch` with each row in `picks` replaced by the row of `donor` that it maps to.

    With `partly`, a field that has some other number of rows, such as one for each box, is left as it is.
    """
    targets, sources = list(picks), list(picks.values())

    def replace(path: str, part: Any) -> Any:
        if isinstance(part, torch.Tensor | numpy.ndarray) and part.ndim:
            if partly and len(part) != size:
                return part
            other = part_at(donor, path)
            if (
                len(part) != size
                or getattr(other, "shape", (0,))[1:] != part.shape[1:]
                or len(other) <= max(sources, default=-1)
            ):
                raise NotByRowsError(f"{path} does not have one row for each sample")
            mixed = part.detach().clone() if isinstance(part, torch.Tensor) else part.copy()
            mixed[targets] = other[sources]
            return mixed
        if _holds_samples(part, path, size):
            others: Sequence[Any] = part_at(donor, path)
            return type(part)(copy_of(others[picks[row]]) if row in picks else item for row, item in enumerate(part))
        return KEEP

    return rebuild(batch, replace)


def cut(batch: Any, size: int, kept: slice) -> Any:
    def replace(path: str, part: Any) -> Any:
        if isinstance(part, torch.Tensor | numpy.ndarray) and part.ndim:
            if len(part) != size:
                raise NotByRowsError(f"{path} does not have one row for each sample")
            return part[kept]
        return part[kept] if _holds_samples(part, path, size) else KEEP

    return rebuild(batch, replace)


def resized(output: Any, made_from: Any, wanted_for: Any) -> Any:
    """An output as long as it would be for other inputs, whose labels the script compares it with.

    A side that has its input's length is cut, or filled up with its last entry.
    """
    pairs = zip(tensors_in(made_from), tensors_in(wanted_for), strict=False)
    sides = (side for had, wants in pairs for side in enumerate(zip(had.shape, wants.shape, strict=False)))
    lengths = {(side, had): wanted for side, (had, wanted) in sides if side and 0 < had != wanted}

    def resize(_path: str, part: Any) -> Any:
        if not isinstance(part, torch.Tensor):
            return KEEP
        for side, had in enumerate(part.shape):
            if (wanted := lengths.get((side, had))) is not None:
                part = part.index_select(side, torch.arange(wanted, device=part.device).clamp(max=had - 1))
        return part

    return rebuild(output, resize) if lengths else output
