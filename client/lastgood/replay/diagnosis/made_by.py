"""Looks for the step that made a sample's bad value: in the dataset, in a stream, or in the collate function."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch

from lastgood.batches import refetch, streams
from lastgood.records.conclusions import BadOperand, MadeBy, Sample
from lastgood.replay.diagnosis import batch_facts
from lastgood.replay.diagnosis.trial_batches import TrialBatches
from lastgood.replay.tracing.transforms import Tracer
from lastgood.replay.tracing.validity import Validity

_DIFFERENT = "fetching the sample again does not give the recorded values"


@dataclass
class Traced:
    made_by: MadeBy | None = None
    problem: str | None = None  # without one, a missing `made_by` means that no step made the value


def _validity(values: torch.Tensor, operand: BadOperand | None) -> Validity | None:
    array = values.double().numpy()
    either = (Validity(array, bounds) for bounds in (None, operand) if array.size)
    return next((validity for validity in either if validity.is_field_invalid), None)


def _trace_index(batches: TrialBatches, dataset: Any, row: int, validity: Validity) -> Tracer:
    assert batches.indices
    tracer = Tracer(row, validity)
    refetch.samples_of(dataset, batches.indices[: row + 1], batches.built_rng, tracer.around)
    return tracer


def _trace_stream(dataset: Any, values: torch.Tensor, validity: Validity) -> Traced:
    """Traces a stream's sample. It has no index, so the stream is read until the same values come by."""
    if (found := streams.find(dataset, values)) is None:
        return Traced(problem=f"the sample did not come by again in {streams.SEARCH_SECONDS:.0f} s of the stream")
    tracer = Tracer(0, validity)
    with refetch.as_in_loader():
        samples = iter(dataset)
        next(itertools.islice(samples, found.position, found.position), None)
        with tracer.around(0):
            next(samples)
    return Traced(tracer.made_by, tracer.problem or (None if tracer.saw_invalid else _DIFFERENT))


def trace(
    batches: TrialBatches, dataset: Any, batch: Any, sample: Sample, position: int, operand: BadOperand | None
) -> Traced | None:
    """Finds the transform that made a sample bad.

    `position` is the sample's among the sampler's indices. None if it holds no value that is bad in itself.
    """
    if not sample.field:
        return None
    tensor = batch_facts.fields_of(batch)[sample.field]
    values = tensor[sample.row] if tensor.dim() and len(tensor) == batches.row_count else tensor
    if (validity := _validity(values, operand)) is None:
        return None
    if batches.indices is None:
        return _trace_stream(dataset, values, validity) if values.dim() else None
    tracer = _trace_index(batches, dataset, position, validity)
    if not tracer.saw_invalid and not tracer.problem:
        if not batches.samples:
            return Traced(problem=_DIFFERENT)
        tracer = Tracer(0, validity)
        batches.collate(batches.samples, tracer.around(0))
    return Traced(tracer.made_by, tracer.problem)
