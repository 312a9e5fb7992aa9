"""What NVML says of a node's GPUs, as `lastgood status` and a bundle's gpu.json hold it. Times are Unix times."""

from dataclasses import dataclass, field

from lastgood.records.codec import omitted


@dataclass(kw_only=True)
class GpuReadings:
    """A value that was not read is None."""

    utilization: float | None = None  # percent of the time that a kernel ran
    memory_utilization: float | None = None  # percent of the time that memory was read or written
    memory_used: int | None = None  # bytes
    memory_total: int | None = None
    processes: int | None = omitted()  # that compute on it
    temperature: float | None = None  # degrees Celsius
    power: float | None = None  # watts
    power_limit: float | None = None
    throttle_reasons: tuple[str, ...] | None = None
    ecc_corrected: int | None = None  # since the driver loaded
    ecc_uncorrected: int | None = None
    remapped_rows_corrected: int | None = None
    remapped_rows_uncorrected: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    nvlinks_active: int | None = None
    nvlink_replay_errors: int | None = None  # summed over the active links
    nvlink_recovery_errors: int | None = None
    nvlink_crc_errors: int | None = None
    pcie_replays: int | None = None
    recovery_action: str | None = None  # what the driver asks for, such as "none" or "GPU reset"


@dataclass(kw_only=True)
class GpuSample(GpuReadings):
    time: float


@dataclass(kw_only=True)
class GpuSummary:
    uuid: str | None
    index: int
    name: str | None
    mig_uuids: tuple[str, ...] = ()
    health: str
    reasons: list[str] = field(default_factory=list)
    age_seconds: float = 0.0
    queries: dict[str, str] = field(default_factory=dict)  # how each went, which explains a missing reading


@dataclass(kw_only=True)
class GpuStatus(GpuReadings, GpuSummary):
    """A GPU now."""


@dataclass(kw_only=True)
class GpuHistory(GpuSummary):
    samples: list[GpuSample]


@dataclass(kw_only=True)
class Xid:
    """An error that the driver reported."""

    time: float
    uuid: str | None = None
    index: int
    code: int
    kind: str = "ambiguous"
    meaning: str


@dataclass(kw_only=True)
class Telemetry:
    status: str = ""
    driver: str | None = None
    gpus: list[GpuHistory]
    xids: list[Xid] = field(default_factory=list)
