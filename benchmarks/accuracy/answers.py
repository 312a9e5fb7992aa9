"""The right answer for each planted fault, and what a job's own log says of the steps in which it struck."""

import math
from dataclasses import dataclass

from benchmarks.accuracy.jobs import Job, Run, Trip


@dataclass(frozen=True)
class Answer:
    family: str
    op: str | None  # a pattern, for a host error of its type; None if the value was stored that way
    origin: str = "data"  # "unknown" where neither the data nor the model is at fault
    advice: str = "$^"  # a pattern for all advice that is true
    mark: str = "fails"
    field: str | None = None  # of the batch, that holds the bad value
    is_batchs: bool = False  # the fault, and no sample's
    in_loader: bool = False  # so its batch never reaches the model
    hung_rank: int | None = None  # that has left the other's pattern

    @property
    def has_sample(self) -> bool:
        return self.origin == "data" and not self.is_batchs


ANSWERS = {
    "label": Answer("class_target", "nll_loss", field="groups"),
    "shifted_label": Answer("class_target", "nll_loss", field="groups"),
    "mosaic_label": Answer("class_target", "nll_loss", field="groups"),
    "token": Answer("index_range", "embedding", advice="has 10 rows, and id", field="tokens"),
    "probability": Answer("probability_range", "binary_cross_entropy", advice="targets must lie in", field="chances"),
    "stored_nan": Answer("non_finite", None, field="readings"),
    "transform_nan": Answer("non_finite", "div", mark="makes", field="readings"),
    "negative_log": Answer("non_finite", "log", advice="gets a negative value"),
    "sqrt_gradient": Answer("non_finite", "sqrt", advice="gradient of sqrt"),
    "divergence": Answer("non_finite", "_to_copy", "model", "overflows float16"),
    "optimizer": Answer("non_finite", "(_foreach_)?addcdiv_", "model", "divides by zero.*eps"),
    "every_batch": Answer("class_target", "nll_loss", "unknown"),
    "unreadable": Answer("host_error", "OSError", in_loader=True),
    "odd_shape": Answer("host_error", "RuntimeError", in_loader=True),
    "endless_sample": Answer("stall", "LoaderHang", in_loader=True),
    "host_check": Answer("host_error", "ValueError"),
    "negative_scale": Answer("sampling_probability", "Normal", advice="standard deviation is -1", field="readings"),
    "short_batch": Answer("host_error", "RuntimeError", advice="drop_last|This batch has only", is_batchs=True),
    "skipped_backward": Answer("collective_timeout", None, "unknown", "Rank 1 has left out a backward", hung_rank=1),
    "lone_validation": Answer("collective_timeout", None, "unknown", "Rank 0 has called the DDP wrapper", hung_rank=0),
    "uneven_ranks": Answer("collective_timeout", None, "unknown", "different numbers of batches", hung_rank=1),
}
SKIPPED = Answer("non_finite", "nll_loss", "unknown", "Every target of the batch is ignored", "skipped")


def _is_bad(job: Job, trip: Trip) -> bool:
    is_routine = job.traits["precision"] == "scaler"  # a gradient that overflows
    values = (trip.loss, None if is_routine else trip.gradient_norm)
    return not trip.is_skipped and (trip.spoils_weights or not all(math.isfinite(value or 0) for value in values))


def failing_trips(job: Job, run: Run, answer: Answer, rank: int) -> list[Trip]:
    """The trips that a report may give as the one in which this rank met the fault."""
    trips = run.trips.get(rank, [])
    if answer is SKIPPED:
        return [trip for trip in trips if trip.is_skipped]
    if answer.in_loader:
        return [run.next_trips[rank]] if rank in run.loaded_planted else []
    if answer.hung_rank is not None:
        return trips[-1:]
    if answer.origin == "model":  # the update that spoiled the weights, or the first loss that shows it
        first_loss = [trip for trip in trips if not (trip.is_skipped or math.isfinite(trip.loss or 0))][:1]
        return [trip for trip in trips if _is_bad(job, trip)][:1] + first_loss
    return [trip for trip in trips if trip.is_faulty][:1]


def first_ranks(job: Job, run: Run, answer: Answer) -> set[int]:
    """The ranks that met the fault before any other did."""
    if answer.hung_rank is not None:
        return {answer.hung_rank}
    met = {rank: trips[0].number for rank in run.trips if (trips := failing_trips(job, run, answer, rank))}
    return {rank for rank, number in met.items() if answer.in_loader or number == min(met.values())}
