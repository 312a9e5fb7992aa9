"""What a rank and its relay keep in the spool. These are private to one release."""

from dataclasses import dataclass, field
from time import time as now
from typing import Any, Literal

from lastgood.records.batches import Indices, TensorEntry, WeightEntry
from lastgood.records.captures import ErrorReport, FaultReport
from lastgood.records.codec import omitted
from lastgood.records.drops import Drop
from lastgood.records.kinds import CameFrom, NonFinite
from lastgood.records.recording import BatchOrigin, Launch
from lastgood.records.spikes import Spike
from lastgood.records.steps import FieldStatistics, LaterModel, StepStatistics


@dataclass(kw_only=True)
class Identity(Launch):
    run: str | None  # the enclosing `lastgood run`
    job: str
    attempt: str  # shared by the ranks that were started together on this node
    restart: int
    local_ranks: int | None
    in_pool: bool = False
    pid: int
    pid_started: int | None
    launcher: tuple[int, int | None] | None  # its pid and start


@dataclass(kw_only=True)
class StartedWith:
    rank: dict[str, str]  # the environment
    settings: dict[str, str]


@dataclass(kw_only=True)
class SpooledTensor(TensorEntry):
    size: int = 0
    offset: int | None = None  # in its batch's file; None if it is left out, or on the device


@dataclass(kw_only=True)
class SpooledBatch:
    """The header of a batch's file."""

    tensors: bytes  # a packed list of SpooledTensor, which stays the same while the batches' shapes do
    indices: Indices
    rng: dict[str, bytes] | None
    structure: Any = None
    plain: bool | None = None
    pickle: bytes | None = None
    lacks: str | None = None
    in_arena: dict[str, int] | None = None  # where the tensors that are on the device will land
    use: int | None = None  # of a file that is written again and again


@dataclass(kw_only=True)
class FetchRecord(BatchOrigin):
    ordinal: int = 0
    earlier_batches: int = 0
    listing: str | None = None
    unbuilt: bool = False
    file: str | None = None
    wait: float = 0.0
    fields: list[FieldStatistics] = field(default_factory=list)
    # Known once the script has the batch.
    rng: int | None = None
    in_order: bool = False
    optimizer_step: int | None = None
    epoch: int | None = None


@dataclass(kw_only=True)
class FetchNote:
    """The newest fetch that a rank or a loader worker has begun."""

    record: FetchRecord  # as far as its pass tells
    position: int = 0
    indices: Indices = None
    is_stream: bool = False
    workers: int = 0
    worker: int | None = None


@dataclass(kw_only=True)
class KeptBatches:
    by_source: dict[str, FetchRecord]


@dataclass(kw_only=True)
class StepBegun:
    """A step's record as it begins. `fetches`, `rng` and `rates` are numbers in those rings."""

    fetches: list[int]
    rng: int | None
    rates: int | None
    first_rate: float | None  # it outlives the ring of rates
    time: float
    epoch: int | None
    training: bool
    optimizer_step: int | None = None
    model: LaterModel | None = None
    at_fetch: bool = False
    episode: int | None = None  # the frozen one that a crash in this step would be the end of


@dataclass(kw_only=True)
class StepEnded:
    seconds: float | None = None
    forward: float | None = None
    hook: float | None = None
    values: dict[str, float] = field(default_factory=dict)
    on_device: list[str] = field(default_factory=list)  # the names of the values in the step's row
    own_shards: int = omitted(0)  # a bit for each of the tap's sums that is of this rank's gradient, before sharding


@dataclass(kw_only=True)
class Notice:
    """A pass that ended, a failed `lastgood.check`, a batch outside its limits, a dropped step, or its suspects."""

    kind: Literal["pass_ended", "check", "limit", "drop", "suspects"]
    step: int
    time: float = field(default_factory=now)
    message: str = ""
    values: list[float] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)
    skipped: int = 0
    skipped_so_far: int = 0
    ended_pass: tuple[str, int] | None = None  # its source and number
    field: str = ""


@dataclass(kw_only=True)
class BlamedSample:
    dataset: tuple[str, str]
    index: int
    mark: str


@dataclass(kw_only=True)
class BlamedSamples:
    """What replays beside the job have shown to be the cause of its dropped updates."""

    samples: list[BlamedSample]


@dataclass(kw_only=True)
class EarlyReports:
    """The reports and the warning about memory that were ready while the job ran, for its log."""

    by_incident: dict[str, str]


@dataclass(kw_only=True)
class WeightsLayout:
    starts: list[int] = field(default_factory=list)  # of each slot
    tensors: list[WeightEntry] = field(default_factory=list)
    note: str | None = None
    absent: str | None = None


@dataclass(kw_only=True)
class SavedShards:
    """Where this rank has written its shards, and the node's other ranks will write theirs."""

    folder: str
    step: int
    since: float  # what is older is another job's
    time: float
    update_seconds: float  # from one update to the next
    local_ranks: int


@dataclass(kw_only=True)
class SavedState:
    """The weights and the optimizers' state as `step` found them, written outside the spool."""

    step: int
    folder: str | None
    has_clean_buffers: bool
    problem: str | None = None
    shards: SavedShards | None = None


@dataclass(kw_only=True)
class PinnedStep:
    """A step whose batches were kept for a spike, though the rings may have forgotten it."""

    step: int
    epoch: int | None
    optimizer_step: int | None
    loss: float
    fetches: list[FetchRecord]


@dataclass(kw_only=True)
class FrozenSpike:
    spike: Spike
    steps: list[PinnedStep]
    weights: list[int]  # the steps of the copies that stay as they are until this is sealed


@dataclass(kw_only=True)
class FrozenReason:
    step: int
    what: NonFinite | None
    episode: int
    time: float
    drop: Drop | None = None
    error: ErrorReport | None = None
    state: SavedState | None = None
    came_from: CameFrom | None = None
    updates: int = 0


@dataclass(kw_only=True)
class Pending:
    collective: str | None  # the oldest that the rank has begun and that has not finished


@dataclass(kw_only=True)
class EndingNotes:
    error: ErrorReport | None = None
    exited: bool = False
    time: float | None = None


@dataclass(kw_only=True)
class RelayProcess:
    pid: int
    started: int | None


@dataclass(kw_only=True)
class RelayWarning:
    message: str


@dataclass(kw_only=True)
class RelayState:
    reports: dict[str, FaultReport] = field(default_factory=dict)
    statistics: dict[str, list[StepStatistics]] = field(default_factory=dict)
    claims: dict[str, str] = field(default_factory=dict)  # the incident that a daemon filed each fault under
    ids: dict[str, str] = field(default_factory=dict)
    released: list[str] = field(default_factory=list)
