"""Facts about the datasets and the failing batch, from which advice is drawn."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from lastgood.batches import datasets, refetch, rows
from lastgood.batches.datasets import length_of
from lastgood.batches.loaders import Loader
from lastgood.batches.structure import ROOT, children, take_apart
from lastgood.records.conclusions import BadOperand, ClassList, Survey
from lastgood.tensors.contents import as_tensor, dtype_name
from lastgood.tensors.pieces import mask_of

_SURVEY_SECONDS = 3.0
_SURVEY_SAMPLES = 512
_MAX_CLASSES = 2000
_MAX_TEXT = 200
_MAX_IDS = 1 << 22


def fields_of(batch: Any) -> dict[str, torch.Tensor]:
    tensors = {path: as_tensor(leaf) for path, leaf in take_apart(batch).leaves.items()}
    return {path: tensor.cpu() for path, tensor in tensors.items() if tensor is not None and tensor.numel()}


def offending_fields(batch: Any, operand: BadOperand | None) -> dict[str, torch.Tensor]:
    """The fields that are most like the op's operand and hold its offending values, or NaN; with where they do."""
    fields = fields_of(batch)
    if operand is None or not operand.values or not all(map(math.isfinite, operand.values)):
        floats = {path: tensor for path, tensor in fields.items() if tensor.is_floating_point()}
        found = ((path, mask_of(lambda values: ~values.isfinite(), tensor)) for path, tensor in floats.items())
        return {path: mask for path, mask in found if mask is not None}
    wanted = torch.tensor(list(map(float, operand.values)), dtype=torch.float64)
    masks = {
        path: torch.isin(tensor.double(), wanted)
        for path, tensor in fields.items()
        if not tensor.is_complex() and torch.isin(wanted, tensor.double()).all()
    }

    def likeness(path: str) -> tuple[bool, ...]:
        tensor, as_many = fields[path], int(masks[path].sum()) == operand.count
        return dtype_name(tensor.dtype) == operand.dtype, tensor.numel() == operand.total, as_many

    best = max(map(likeness, masks), default=())
    return {path: mask for path, mask in masks.items() if any(best) and likeness(path) == best}


def offending_field(batch: Any, operand: BadOperand | None, bad_rows: list[int], size: int) -> str | None:
    """The one that holds such values in the rows that fail. None if two fields with other contents fit as well."""
    masks = offending_fields(batch, operand)
    by_row = {path: mask.reshape(size, -1).any(1) for path, mask in masks.items() if mask.shape[:1] == (size,)}
    fitting = [path for path in masks if path not in by_row or by_row[path][bad_rows].all()]
    fitting = [path for path in fitting if path in by_row and by_row[path].sum() == len(bad_rows)] or fitting
    if len(fitting) > 1 and operand and all(map(math.isfinite, operand.values)):
        first, *others = (fields_of(batch)[path] for path in fitting)
        return fitting[0] if all(refetch.equal_values(first, other) for other in others) else None
    return next(iter(fitting), None)


def counts_up(operand: torch.Tensor) -> bool:
    """Whether the values count up, as positions in a sequence do and token ids do not."""
    is_sequence = operand.dim() > 0 and operand.shape[-1] > 2 and not operand.is_floating_point()
    return is_sequence and bool((operand.long().diff() == 1).all())


def has_all_of(field: Any, ids: torch.Tensor) -> bool:
    """Whether a field holds each of these integers, and at least as often."""
    own = as_tensor(field)
    if own is None or own.is_floating_point() or own.is_complex() or ids.is_floating_point():
        return False
    if own.numel() < ids.numel() or ids.numel() > _MAX_IDS:
        return False
    return Counter(ids.flatten().tolist()) <= Counter(own[torch.isin(own, ids.to(own))].tolist())


def is_in_row(sample: Any, row: list[torch.Tensor]) -> bool:
    """Whether each of a sample's arrays and whole numbers stands in a batch's row. One number alone shows nothing."""
    numbers = [torch.tensor(part) for _, _, part in children(sample, ROOT) if type(part) is int]
    arrays = list(fields_of(sample).values())
    are_there = all(any(refetch.equal_values(own, other) for other in row) for own in (*arrays, *numbers))
    return are_there and any(array.numel() > 1 for array in arrays)


def identifying_fields(batch: Any, row: int, size: int, may_quote: bool) -> dict[str, str | bool | float]:
    """A sample's strings and single numbers, by which a person can find it in a stream; or else only its paths."""
    found: dict[str, str | bool | float] = {}

    def visit(path: str, part: Any) -> Any:
        if isinstance(part, list | tuple) and len(part) == size and isinstance(part[row], str):
            found[path] = part[row][:_MAX_TEXT]
        elif isinstance(part, list) and len(part) == size and isinstance(part[row], dict):
            found.update({str(key): item[:_MAX_TEXT] for key, item in part[row].items() if isinstance(item, str)})
            return part
        elif (
            isinstance(part, torch.Tensor)
            and part.shape == (size,)
            and not (part.is_floating_point() or part.is_complex())
        ):
            found[path] = part[row].item()
        return rows.KEEP

    rows.rebuild(batch, visit)
    shown = [(path, part) for path, part in found.items() if may_quote or os.path.isfile(str(part))]
    return dict(shown[:8])


def class_lists(failing: Any, loaders: Iterable[Loader]) -> list[ClassList]:
    lists = []
    for loader in loaders:
        for dataset in datasets.innermost(loader.dataset):
            classes = getattr(dataset, "classes", None)
            if isinstance(classes, list | tuple) and len(classes) <= _MAX_CLASSES:
                root = None if (folder := getattr(dataset, "root", None)) is None else str(folder)
                lists.append(ClassList(failing=dataset is failing, classes=list(map(str, classes)), root=root))
    return lists


def survey(loader: Loader, index: int, field: str) -> Survey | None:
    """The values of a field over the part of the dataset that the bad sample is from, or over an even spread of it."""
    size = length_of(loader.dataset) or 0
    part = datasets.resolve(loader.dataset, index)[-1][0]
    spread = range(0, size, max(1, size // (8 * _SURVEY_SAMPLES)))
    members = [at for at in spread if datasets.resolve(loader.dataset, at)[-1][0] is part]
    chosen = [index, *members[:: max(1, len(members) // _SURVEY_SAMPLES)]]
    values: set[int] = set()
    deadline, seen = time.monotonic() + _SURVEY_SECONDS, 0
    for at in chosen:
        try:
            tensor = fields_of(loader.fetch([at])).get(field)
        except Exception:  # such as for a sample that the collate function drops
            continue
        if tensor is None or tensor.is_floating_point():
            return None
        values.update(tensor.unique().tolist())
        seen += 1
        if time.monotonic() > deadline or len(values) > _MAX_CLASSES:
            break
    whole = len(datasets.innermost(loader.dataset)) == 1
    return Survey(dataset=type(part).__name__, is_whole=whole, samples_read=max(0, seen - 1), values=sorted(values))
