"""What a scan has found, as `lastgood scan --json` prints it."""

from dataclasses import dataclass, field
from typing import Literal

from lastgood.records.codec import inline, omitted
from lastgood.records.conclusions import DatasetLevel
from lastgood.records.limits import PublishedLimit


@dataclass
class BatchFault:
    """How a step on one batch has failed."""

    cause: str
    values: list[float]
    error: str | None = None


@dataclass(kw_only=True)
class InDataset:
    dataset: str
    through: list[DatasetLevel]
    name: str | None


@dataclass(kw_only=True)
class FailingSample:
    index: int | None = None
    located: InDataset | None = inline()  # None in a stream
    position: int  # its index, or its place in a stream
    cause: str
    draw: int = 0
    values: list[float] | None = omitted()
    fields: dict[str, str | bool | float] | None = omitted()  # its strings and single numbers
    error: str | None = omitted()  # that it raised
    loader: str = ""
    mark: str = omitted("")  # by which a quarantine knows it again


@dataclass(kw_only=True)
class ScannedLoader:
    loader: str
    size: int | None = None
    method: Literal["limits", "steps", "lengths"] | None = None
    limits: list[PublishedLimit] | None = None
    dataset: tuple[str, str] | None = None  # its type and fingerprint, for a quarantine file
    limit_seconds: float | None = None


@dataclass(kw_only=True)
class LoaderScan(ScannedLoader):
    """The scan of one loader, with all that a later process needs to go on."""

    samples: list[FailingSample] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    cursor: tuple[int, int] = (0, 0)  # the draw, and its next chunk
    outcomes: list[BatchFault | None] = field(default_factory=list)  # of the steps on that chunk so far
    incomplete: str | None = None  # why
    done: bool = False
    place: str | None = None  # where a step on the incident's own batch has failed; "" for a NaN
    doubted: list[int] = field(default_factory=list)  # positions that failed, but may be innocent


@dataclass(kw_only=True)
class ScanReport:
    samples: list[FailingSample]
    counts: dict[str, int]  # by cause; they go on past the limit on listed samples
    loaders: list[ScannedLoader]
    complete: bool
    unknown: list[str]
    lacked_network: list[str] | None = omitted()  # as in a replay's result
