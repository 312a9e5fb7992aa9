"""One step's figures, as bundles and the daemon hold them. Those that were not measured are None."""

import math
from dataclasses import dataclass, field

from lastgood.records.codec import omitted
from lastgood.records.faults import StepValues, judge

MAX_FIELDS = 16  # of a batch, with statistics; every field is recorded
MAX_NAME = 48


@dataclass(kw_only=True)
class FieldStatistics:
    name: str
    dtype: str = ""
    shape: list[int] = field(default_factory=list)
    min: float | None = None
    max: float | None = None
    non_finite: float | None = None  # how many. On a GPU they are not counted, and 1 stands for any number


@dataclass(kw_only=True)
class StepStatistics(StepValues):
    step: int
    time: float = 0.0
    epoch: int | None = None
    training: bool = True
    confirmed: bool = False  # the device has finished it
    learning_rate: float | None = None
    step_seconds: float | None = None
    forward_seconds: float | None = None
    data_wait_seconds: float | None = None
    hook_seconds: float | None = None
    fields: list[FieldStatistics] = field(default_factory=list)
    shared_update: int | None = omitted()  # its optimizer step, if all ranks must have the same gradient for it

    @property
    def is_faulty(self) -> bool:
        return judge(self) is not None


@dataclass(kw_only=True)
class StepHistory:
    """A bundle's statistics/rank-N.json."""

    steps: list[StepStatistics]


def is_non_finite(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)


@dataclass(kw_only=True)
class LaterModel:
    """A model that is not the first that its process trains. Epochs and optimizer steps are counted for each."""

    number: int
    kind: str
    since: int  # no other model has trained from this step on
