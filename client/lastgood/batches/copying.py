"""Copies a sample or a batch, and nothing of the dataset that it was cut from."""

import copy
from typing import Any

import torch
from torch.utils.data import Dataset

from lastgood.batches.structure import MAX_DEPTH, children
from lastgood.tensors.torch_private import local_part

_HOLD_NOTHING = frozenset({int, float, bool, str, bytes, type(None)})


def _prepare(value: Any, copies: dict[int, Any], seen: set[int], depth: int) -> None:
    if type(value) in _HOLD_NOTHING or id(value) in seen or depth > MAX_DEPTH:
        return
    seen.add(id(value))
    if isinstance(value, Dataset | torch.nn.Module):
        copies[id(value)] = value
    elif not isinstance(value, torch.Tensor):
        if not (type(value) in (list, tuple) and _HOLD_NOTHING.issuperset(map(type, value))):
            for _, _, child in children(value, ""):
                _prepare(child, copies, seen, depth + 1)
    elif local_part(value) is value and value.untyped_storage().nbytes() > value.nbytes:
        copies[id(value)] = clone = value.detach().clone().requires_grad_(value.requires_grad)
        vars(clone).update(vars(value))


def copy_of(value: Any) -> Any:
    """A deep copy. That of a view, such as a row of a table, would otherwise take all the storage behind it."""
    copies: dict[int, Any] = {}
    with torch.inference_mode(False):
        _prepare(value, copies, set(), 0)
        return copy.deepcopy(value, copies)
