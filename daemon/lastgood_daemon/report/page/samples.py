"""The page's section that shows the offending samples beside one from the last good batch."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

from lastgood.bundle.manifest import FAILING, LAST_GOOD, Bundle
from lastgood.records.batches import TensorEntry
from lastgood.records.incidents import Incident
from lastgood.records.steps import is_non_finite
from lastgood_daemon.report.page import batches, pictures, sequences
from lastgood_daemon.report.page.batches import Batch, Part
from lastgood_daemon.report.page.elements import Bounds, Tensor

_MAX_SAMPLES = 2
_MAX_PARTS = 4
_MAX_FIELDS = 24
_LARGE = 2_000_000  # elements of a sample; past this, one bad sample is enough


class Card(NamedTuple):
    is_bad: bool
    title: str
    about: str
    figures: list[tuple[str, Tensor | str, pictures.Drawing | None]]  # each part, and its drawing if it has one


class Samples(NamedTuple):
    blamed: int
    cards: list[Card]
    fields: list[list[TensorEntry]]  # of each batch, for when no sample is blamed


def bounds_of(incident: Incident) -> Bounds | None:
    """The op's bounds. None if the bad value is not finite, since they then say nothing about the batch."""
    operand = incident.failure and incident.failure.operand
    if not operand or not operand.values or any(map(is_non_finite, operand.values)):
        return None
    return Bounds(operand.low, operand.high, operand.ignore)


def _draw(tensor: Tensor | str) -> pictures.Drawing | None:
    if isinstance(tensor, str) or not tensor.size:
        return None
    sizes = [size for size in tensor.shape if size != 1]
    if len(sizes) > 1 and (tensor.size > sequences.MAX_LISTED or min(sizes[-2:]) > 4):
        return pictures.picture(tensor)
    is_signal = tensor.is_float and len(sizes) == 1 and tensor.size > 16
    return sequences.signal(tensor) if is_signal else sequences.tokens(tensor)


def _parts(batch: Batch, row: int, size: int, field: str | None, bounds: Bounds | None) -> list[Part]:
    """The offending field, and the largest of the others, such as the image that a bad label belongs to."""
    parts = dict(batch.sample(row, size))
    if field in batch.fields and field not in parts:
        parts[field] = batch.tensor(field)  # it has no row per sample, like a graph's edges
    if isinstance(own := parts.get(field or ""), Tensor):
        parts[field or ""] = replace(own, bounds=bounds)

    def weight(name: str) -> tuple[bool, int]:
        return name == field, part.size if isinstance(part := parts[name], Tensor) else 1

    chosen = sorted(parts, key=weight, reverse=True)[:_MAX_PARTS]
    return [(name, part) for name, part in parts.items() if name in chosen]


def _card(is_bad: bool, title: str, about: str, parts: list[Part]) -> Card:
    return Card(is_bad, title, about, [(name, part, _draw(part)) for name, part in parts])


def _title(dataset: str | None, index: int | None, row: int) -> str:
    return f"row {row}" if index is None else f"{dataset or 'index '}[{index}]"


def _cards(incident: Incident, failing: Batch, good: Batch | None) -> list[Card]:
    first, bounds = incident.samples[0], bounds_of(incident)
    size, cards = incident.batch_size or failing.size, []
    for sample in incident.samples[:_MAX_SAMPLES]:
        parts = _parts(failing, sample.row, size, sample.field, bounds)
        about = ", ".join(filter(None, (sample.name, f"row {sample.row} of the failing batch")))
        cards.append(_card(True, _title(sample.dataset, sample.index, sample.row), about, parts))
        if sum(part.size for _, part in parts if isinstance(part, Tensor)) > _LARGE:
            break
    if good is not None:
        row = min(first.row, good.size - 1)
        is_in_order = failing.indices[first.row : first.row + 1] == [first.index]  # a collate function may sort
        title = _title(first.dataset, good.indices[row] if good.indices and is_in_order else None, row)
        parts = _parts(good, row, good.size, first.field, bounds)
        cards.append(_card(False, title, f"row {row} of the last good batch", parts))
    return cards


def samples(bundle: Bundle) -> Samples | None:
    blamed = bundle.incident.samples
    with contextlib.ExitStack() as files:
        candidates = [Batch(bundle, path, files) for path in batches.paths(bundle, FAILING)]
        if not candidates:
            return None
        if not blamed:
            return Samples(0, [], [list(batch.fields.values())[:_MAX_FIELDS] for batch in candidates])
        # A step may draw on several loaders.
        failing = max(candidates, key=lambda batch: (blamed[0].index in batch.indices, blamed[0].field in batch.fields))
        earlier = [Batch(bundle, path, files) for path in batches.paths(bundle, LAST_GOOD)]
        good = max(earlier, key=lambda batch: len(batch.fields.keys() & failing.fields.keys()), default=None)
        return Samples(len(blamed), _cards(bundle.incident, failing, good), [])
