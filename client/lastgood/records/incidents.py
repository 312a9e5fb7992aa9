"""The incident, as `lastgood show --json` prints it."""

from dataclasses import dataclass, field

from lastgood.records.captures import Ending, ErrorReport
from lastgood.records.codec import omitted
from lastgood.records.conclusions import Findings, ReplayRun
from lastgood.records.drops import Drop
from lastgood.records.kinds import CameFrom, Family, NonFinite, Role, Verdict
from lastgood.records.memory import Shortage
from lastgood.records.positions import Position
from lastgood.records.recording import BatchOrigin, WeightsFit
from lastgood.records.spikes import Spike
from lastgood.records.steps import LaterModel, StepStatistics


@dataclass(kw_only=True)
class ReplaySummary(ReplayRun):
    rank: int | None = None
    tried_ranks: list[int] = field(default_factory=list)
    trials: int | None = omitted()
    total_seconds: float | None = omitted()  # of all replays and trials; `seconds` is the time to the verdict
    repro: str | None = None
    is_running: bool = omitted(False)
    is_early: bool = omitted(False)  # it found the cause while the job still ran
    tolerated: list[tuple[str | None, int | None]] = field(default_factory=list)


@dataclass(kw_only=True)
class GpuComparison:
    """The same step on another GPU."""

    gpu: str | None
    verdict: Verdict
    fails_only_on_own_gpu: bool


@dataclass(kw_only=True)
class Hardware:
    failed: bool = False
    reasons: list[str] = field(default_factory=list)
    second_gpu: GpuComparison | None = None


@dataclass(kw_only=True)
class Trend:
    from_step: int
    to_step: int
    first: float
    last: float
    min: float
    max: float


@dataclass(kw_only=True)
class Restarts:
    """A fault that came again after the launcher had restarted the job."""

    count: int  # of the attempts that it has ended
    quarantine: str | None = None  # the file that gets the job past it, if each of them drew a blamed sample


@dataclass(kw_only=True)
class Incident(Findings):
    id: str
    time: float | None = None
    job: str | None = None
    host: str | None = None
    restart: int | None = None
    gpu_uuid: str | None = None
    epoch: int | None = None
    step: int | None = None
    optimizer_step: int | None = omitted()
    model: LaterModel | None = omitted()
    rank: int | None = None
    role: Role = Role.SUSPECT
    world_size: int | None = None
    local_ranks: list[int] = field(default_factory=list)
    failed_ranks: list[int] = field(default_factory=list)
    victims: list[int] = field(default_factory=list)
    family: Family = Family.CRASH
    verdict: Verdict = Verdict.PENDING
    error: ErrorReport | None = None
    ending: Ending | None = None
    non_finite: NonFinite | None = None
    drop: Drop | None = omitted()
    memory: Shortage | None = omitted()
    spike: Spike | None = omitted()  # also one that has ended in another fault
    restarts: Restarts | None = omitted()
    has_state: bool = omitted(False)  # to resume from
    replay: ReplaySummary | None = None
    weights: WeightsFit | None = None
    batch: BatchOrigin | None = None
    lacks: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    hardware: Hardware | None = omitted()
    trend: dict[str, Trend] | None = omitted()
    stacks: dict[str, str] | None = omitted()
    positions: list[Position] | None = omitted()  # of the local ranks, where the job hung
    came_from: CameFrom | None = omitted()  # of a non-finite value
    recovered: bool = omitted(False)  # from a stall or a spike
    final: bool = False

    def own_history(self, steps: list[StepStatistics]) -> list[StepStatistics]:
        """Leaves out the steps of the models that the process trained earlier."""
        return [step for step in steps if self.model is None or step.step >= self.model.since]

    @property
    def is_answered(self) -> bool:
        """No further replay will run, though the job may yet add to the counts."""
        return self.final or bool(self.replay and self.replay.is_early)

    @property
    def is_survived(self) -> bool:
        """The job went on, so it warns and does not page."""
        if self.spike and self.family == Family.LOSS_SPIKE:
            return not self.spike.pages
        return self.drop is not None and self.drop.outcome != "stopped"
