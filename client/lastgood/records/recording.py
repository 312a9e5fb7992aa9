"""What a replay needs of one rank: how it was started, and its recent steps."""

from dataclasses import dataclass, field
from typing import Literal

from lastgood.records.batches import TensorEntry
from lastgood.records.codec import omitted
from lastgood.records.kinds import NonFinite, SourceKind
from lastgood.records.memory import Shortage
from lastgood.records.spikes import Spike
from lastgood.records.steps import LaterModel


@dataclass(kw_only=True)
class Device:
    type: str = "cpu"
    index: int | None = omitted()
    count: int | None = omitted()
    name: str | None = omitted()
    uuid: str | None = omitted()
    others: list[str] | None = omitted()  # the UUIDs of the other GPUs that the rank was given


@dataclass(kw_only=True)
class Checkout:
    commit: str
    dirty: bool


@dataclass(kw_only=True)
class BatchOrigin:
    source: str  # the loader's key
    kind: SourceKind = SourceKind.LOADER
    pass_: int = 1
    position: int = 0
    task: str | None = omitted()  # of a process pool


@dataclass(kw_only=True)
class RecordedBatch(BatchOrigin):
    in_order: bool = False  # its loop fetches ahead
    path: str | None = omitted()  # of its files, without their endings; None if it is left out
    lacks: list[str] = field(default_factory=list)
    rng: str | None = None  # the generators' file, from just after the fetch
    built_rng: str | None = None  # and from just before
    unbuilt: bool = omitted(False)  # its loader raised, so there are only its indices and `built_rng`
    listing: str | None = omitted()  # a digest of which sample each of the dataset's indices stood for


@dataclass(kw_only=True)
class RecordedStep:
    step: int
    epoch: int | None = None
    optimizer_step: int | None = omitted()  # the update that it is part of
    model: LaterModel | None = omitted()
    begun: bool = True  # False for a batch that was fetched, and never reached the model
    training: bool | None = None
    rates: list[float | None] = field(default_factory=list)
    loss: float | None = None
    loss_scale: float | None = None
    good: bool = False
    at_fetch: bool = False  # no forward pass was visible, so the step began with its fetch
    seconds: float | None = None
    rng: str | None = None
    batches: list[RecordedBatch] = field(default_factory=list)


@dataclass(kw_only=True)
class RecordedSource:
    kind: SourceKind
    ordinal: int
    passes: int
    earlier_batches: int = omitted(0)  # in all passes but the last


@dataclass(kw_only=True)
class Snapshot:
    step: int
    path: str
    at_fault: bool = False


@dataclass(kw_only=True)
class WeightsFit:
    """How well the recorded weights fit a step."""

    state: Literal["exact", "stale", "absent"]
    stale_steps: int | None = omitted()
    note: str | None = None


@dataclass(kw_only=True)
class RecordedShards:
    """The weights of a sharded model, as the steps from `first_step` to `step` found them."""

    first_step: int
    step: int
    needed: list[int]  # the ranks whose shards this rank gathers
    held: list[int]  # those in this bundle
    # By these the archive finds the other nodes' bundles.
    job: str
    restart: int
    time: float

    @property
    def missing(self) -> set[int]:
        return set(self.needed) - set(self.held)


@dataclass(kw_only=True)
class RecordedWeights:
    snapshots: list[Snapshot] = field(default_factory=list)
    absent: str | None = None  # why
    note: str | None = None  # which are missing from each snapshot
    state: Snapshot | None = omitted()  # as the gate wrote them, to resume from
    state_lacks: str | None = omitted()
    shards: RecordedShards | None = omitted()

    def fit(self, step: int | None) -> WeightsFit:
        if step and (shards := self.shards) and step >= shards.first_step:
            if shards.missing:
                count = f"{len(shards.missing)} of {len(shards.needed)}"
                return WeightsFit(state="absent", note=f"the shards of {count} ranks are not in this bundle")
            stale = max(0, step - shards.step)
            return WeightsFit(state="stale" if stale else "exact", stale_steps=stale)
        if step and (earlier := [snapshot.step for snapshot in self.snapshots if snapshot.step <= step]):
            stale = step - max(earlier)
            return WeightsFit(state="stale" if stale else "exact", stale_steps=stale, note=self.note)
        return WeightsFit(state="absent", note=self.absent or "no copy was taken before this step")


@dataclass(kw_only=True)
class Launch:
    """What starting a rank again takes."""

    command: list[str] = field(default_factory=list)
    cwd: str = ""
    spawned: tuple[str, str, int | None] | None = None  # under multiprocessing: its name, target and index
    cell: int | None = omitted()  # under IPython: which one, of those that ran, the steps are from
    rank: int = 0
    world_size: int = 1
    host: str = ""
    device: Device = field(default_factory=Device)
    versions: dict[str, str | None] = field(default_factory=dict)
    startup_seconds: float = 0.0
    sharded: bool = False


@dataclass(kw_only=True)
class Recording(Launch):
    environment: dict[str, str] = field(default_factory=dict)
    git: Checkout | None = None
    contents: bool = True
    steps: list[RecordedStep] = field(default_factory=list)
    kept: list[RecordedBatch] = field(default_factory=list)  # each loader's last good one, if older than `steps`
    weights: RecordedWeights = field(default_factory=RecordedWeights)
    sources: dict[str, RecordedSource] = field(default_factory=dict)
    stage_inputs: list[TensorEntry] | None = omitted()  # of a pipeline stage: their shapes, and no values
    task: str | None = omitted()  # of a process pool, that all these steps are from
    hangs: bool = omitted(False)  # the last step's fetch never returned
    memory: Shortage | None = omitted()
    spike: Spike | None = omitted()  # `steps` then begins with its onset and the steps before that
    non_finite: NonFinite | None = None
    non_finite_step: int | None = omitted()  # the job has recovered from any earlier one among `steps`
