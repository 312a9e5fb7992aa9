"""Finds the bad sample that a dataset has mixed into another, as a mosaic does."""

from types import FrameType
from typing import Any

import numpy

from lastgood.batches import datasets, refetch
from lastgood.system.frames import ReplayFrame
from lastgood.tensors.rng import States

_MAX_CANDIDATES = 64


def _integers(value: Any) -> list[int]:
    if isinstance(value, list | tuple) or (isinstance(value, numpy.ndarray) and value.ndim == 1):
        return [int(item) for item in value[:16] if type(item) is int or isinstance(item, numpy.integer)]
    return _integers([value]) if isinstance(value, int | numpy.integer) else []


def candidates(dataset: Any, indices: list[int], states: States | None) -> list[int]:
    """The indices that the dataset's own methods had in hand while they fetched the last of these samples."""
    inner, own = datasets.resolve(dataset, indices[-1])[-1]
    seen: dict[int, None] = {}

    def on_event(live: FrameType, event: str, _value: Any) -> None:
        if event == "return" and (variables := ReplayFrame(live).variables).get("self") is inner:
            seen.update(dict.fromkeys(number for value in variables.values() for number in _integers(value)))

    refetch.last_profiled(dataset, indices, states, on_event)
    inside = (at for at in seen if at != own and 0 <= at < len(inner))
    outside = (datasets.index_of(dataset, inner, at) for at in inside)
    return [index for index in outside if index is not None][:_MAX_CANDIDATES]
