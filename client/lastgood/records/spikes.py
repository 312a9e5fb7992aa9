"""A loss that rose and stayed up: what the rank saw of it, and what a replay found."""

from dataclasses import dataclass, field
from typing import Literal

from lastgood.records.codec import omitted


@dataclass(kw_only=True)
class RateChange:
    """The learning rate jumped, or went below zero."""

    step: int
    before: float
    after: float


@dataclass(kw_only=True)
class Spike:
    onset: int
    usual: float
    limit: float  # a loss above it is high
    first: float  # the loss of the onset
    level: float  # as it was found to last
    peak: float
    # "left" if the job has gone on to another model or task, and "ended" if it has finished with the loss still up.
    outcome: Literal["open", "recovered", "lasting", "left", "ended"] = "open"
    until: int  # the step that `outcome` and `peak` are of
    is_slow: bool = omitted(False)
    is_sudden: bool = omitted(False)  # the onset's loss or gradient was far beyond the usual ones
    rate: RateChange | None = omitted()

    @property
    def last_good(self) -> int:
        return min(self.onset, self.rate.step if self.rate else self.onset) - 1

    @property
    def is_up(self) -> bool:
        return self.outcome not in ("recovered", "left")

    @property
    def pages(self) -> bool:
        return self.outcome in ("lasting", "ended")


@dataclass(kw_only=True)
class Spikes:
    """All that one rank has reported, as they stand now."""

    spikes: list[Spike] = field(default_factory=list)


@dataclass(kw_only=True)
class Measured:
    """One trial's loss, and each layer's gradient norm if that was asked for."""

    loss: float
    norms: dict[str, float] = field(default_factory=dict)


@dataclass(kw_only=True)
class SpikeTrials:
    """The losses of a good batch, the onset's batch and a later one, under earlier and later weights."""

    # "pair" is the onset's batch on its own weights only, and "loss" a script that now computes another one.
    cause: Literal["samples", "batch", "data", "model", "pair", "loss"] | None = None
    earlier_step: int  # of the weights
    later_step: int | None = omitted()
    good_on_earlier: float
    onset_on_earlier: float | None = omitted()  # neither is tried if the recorded batches lack their labels
    later_on_earlier: float | None = omitted()
    good_on_later: float | None = omitted()
    with_each_sample: list[float] = field(default_factory=list)  # alone among good ones, on the earlier weights
    without_samples: float | None = omitted()
    indices: tuple[int, int] | None = omitted()  # between which the loss rises, if the loader's indices count up
    grown: dict[str, float] = field(default_factory=dict)  # the factor of each layer's gradient norm
    grown_by: int | None = omitted()  # the step
