"""One step's figures, as bundles and the daemon hold them. Those that were not measured are None."""

import math
from dataclasses import dataclass, field

from lastgood.records.codec import omitted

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
class StepStatistics:
    step: int
    time: float = 0.0
    epoch: int | None = None
    training: bool = True
    confirmed: bool = False  # the device has finished it
    loss: float | None = None
    gradient_norm: float | None = None
    loss_scale: float | None = None
    learning_rate: float | None = None
    step_seconds: float | None = None
    forward_seconds: float | None = None
    data_wait_seconds: float | None = None
    hook_seconds: float | None = None
    fields: list[FieldStatistics] = field(default_factory=list)
    guarded: bool = omitted(False)  # it would have failed without `--on-fault`
    sent_bad_shards: bool = omitted(False)  # its gradient was not finite, though the shard that it got back may be
    shared_update: int | None = omitted()  # its optimizer step, if all ranks must have the same gradient for it

    @property
    def is_faulty(self) -> bool:
        """Under loss scaling, a gradient that overflows is routine."""
        has_bad_gradient = is_non_finite(self.gradient_norm) and self.loss_scale is None
        return self.guarded or self.sent_bad_shards or is_non_finite(self.loss) or has_bad_gradient


@dataclass(kw_only=True)
class StepHistory:
    """A bundle's statistics/rank-N.json."""

    steps: list[StepStatistics]


def is_non_finite(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)
