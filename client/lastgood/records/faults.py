"""What makes a step bad. The hook, the relay, the daemon and a replay all ask `judge`."""

from dataclasses import dataclass
from math import isfinite
from typing import NamedTuple

from lastgood.records.codec import omitted
from lastgood.records.kinds import NonFinite


@dataclass(kw_only=True)
class StepValues:
    """What a step is judged by. A value that was not measured is None."""

    loss: float | None = None
    gradient_norm: float | None = None
    loss_scale: float | None = None
    guarded: bool = omitted(False)  # it would have failed without `--on-fault`
    sent_bad_shards: bool = omitted(False)  # its gradient was not finite, though the shard that it got back may be


class Fault(NamedTuple):
    non_finite: NonFinite | None  # None if only a guard has objected


def judge(step: StepValues, *, counts_overflow: bool = False) -> Fault | None:
    """Returns None for a good step. Under loss scaling a gradient that overflows is routine, unless it is to count."""
    if not isfinite(step.loss or 0):
        return Fault(NonFinite.LOSS)
    if not isfinite(step.gradient_norm or 0) and (step.loss_scale is None or counts_overflow):
        return Fault(NonFinite.GRADIENT if step.loss_scale is None else NonFinite.OVERFLOW)
    if step.sent_bad_shards:
        return Fault(NonFinite.GRADIENT)
    return Fault(None) if step.guarded else None
