"""Reads limits off the calls that the table of ops lists. No bound comes from the values in a batch."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lastgood.faults.table import OPS
from lastgood.records.kinds import Family

Bounds = tuple[float, float] | None  # inclusive; None where this call sets none that lasts


class Checked(NamedTuple):
    operand: Any
    low: float
    high: float
    ignore: int | None
    family: Family


def _fixed_dim(_index: Tensor, source: Tensor, dim: int) -> Bounds:
    """The bounds of a dimension that never changes: a parameter's, or the last of an activation."""
    fixed = isinstance(source, torch.nn.Parameter) or (source.dim() == 2 and dim in (1, -1) and source.requires_grad)
    return (0, source.shape[dim] - 1) if fixed else None


def _parameter_rows(index: Any, table: Tensor) -> Bounds:
    by_ids = isinstance(table, torch.nn.Parameter) and isinstance(index, Tensor) and index.dtype == torch.int64
    return (-len(table), len(table) - 1) if by_ids else None


def _classes(target: Tensor, scores: Tensor) -> Bounds:
    return None if target.is_floating_point() else (0, scores.shape[1 if scores.dim() > 1 else 0] - 1)


_RULES: dict[str, Callable[..., Bounds]] = {
    "below": lambda _index, count: (0, count - 1) if count > 0 else None,
    "classes": _classes,
    "columns": lambda _index, table: (0, table.shape[-1] - 1),
    "fixed_dim": _fixed_dim,
    "parameter_rows": _parameter_rows,
    "probability": lambda _values: (0, 1),
    "rows": lambda _index, table: (0, table.shape[0] - 1),
}
_CALLS = [(operator.attrgetter(call.function)(torch), call, op.family) for op in OPS for call in op.calls]


def _read(function: Any, /, *args: Any, **kwargs: Any) -> list[Checked]:
    checks = []
    for known, call, family in _CALLS:
        if known != function:
            continue
        given = dict(zip(call.parameters, args, strict=False)) | kwargs
        is_complete = all(name in given for name in (*call.arguments, call.ignore) if name)
        if is_complete and (bounds := _RULES[call.rule](*(given[name] for name in call.arguments))):
            checks.append(Checked(given[call.arguments[0]], *bounds, given.get(call.ignore or ""), family))
    return checks


READERS = {function: functools.partial(_read, function) for function, _, _ in _CALLS}
