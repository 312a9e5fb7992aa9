"""A rank's memory: its level as each step began, and what is known once it has run out. All sizes are in bytes."""

from dataclasses import dataclass, field

from lastgood.records.codec import omitted
from lastgood.records.kinds import Pool
from lastgood.records.places import Excerpt, Place


@dataclass(kw_only=True)
class Moment:
    """Where the script stood as its memory was read."""

    step: int
    time: float
    trains: bool = True
    updates: int = 0  # optimizer steps so far
    is_first_pass: bool = False  # over its loader, in which caches fill
    steps_left: int | None = None  # in that pass


@dataclass(kw_only=True)
class MemoryReading(Moment):
    """What the hook reads. A pair is the use and its limit."""

    resident: int
    above: int  # how far the resident memory has been above that
    process: tuple[int, int] | None = None
    gpu: tuple[int, int] | None = None
    gpu_peak: int = 0


@dataclass
class Level:
    """The use of one pool."""

    at: Moment
    used: int
    limit: int
    peak: int = 0  # the most so far, inside steps too
    highest: int = 0  # the same between steps


@dataclass(kw_only=True)
class Growth:
    """A steady rise of the level between steps."""

    from_step: int
    to_step: int
    first: int
    last: int
    per_step: int
    in_evaluation: bool = omitted(False)
    updates: int = omitted(0)  # optimizer steps before that evaluation

    @property
    def total(self) -> int:
        return self.last - self.first


@dataclass(kw_only=True)
class WorkerGrowth:
    worker: int
    growth: Growth


@dataclass(kw_only=True)
class ModelBytes:
    weights: int
    gradients: int
    optimizer: int


@dataclass(kw_only=True)
class OtherProcess:
    pid: int
    used: int


@dataclass(kw_only=True)
class Shortage:
    """What the job itself showed of the memory that ran out."""

    pool: Pool
    step: int
    limit: int
    level: int  # as that step began
    is_early: bool = False  # in the first two updates
    requested: int | None = omitted()
    model: ModelBytes | None = omitted()
    growth: Growth | None = omitted()
    workers: list[WorkerGrowth] = field(default_factory=list)
    unused: int | None = omitted()  # reserved by torch and free, if that is far more than was asked for
    others: list[OtherProcess] = field(default_factory=list)  # on the GPU, if they hold what was missing
    spool: int | None = omitted()  # lastgood's own share, if that mattered

    @property
    def room(self) -> int:
        """What the failing step would have had, without the growth."""
        return self.limit - (self.growth.first if self.growth else self.level)

    @property
    def is_eaten_by_growth(self) -> bool:
        return self.growth is not None and 2 * self.growth.total > self.room >= (self.requested or 0) / 2


@dataclass(kw_only=True)
class MemoryHistory:
    """A bundle's statistics/memory.json."""

    levels: list[tuple[int, int]]  # a step, and the use as it began


@dataclass(kw_only=True)
class LongSample:
    """The part of a sample that is too large. Its lengths are along one side of it."""

    path: str
    side: int
    is_text: bool
    length: int
    usual: int
    fits: int | None = None  # the longest cut of it that was seen to pass


@dataclass(kw_only=True)
class Leak:
    """What stays behind in each step on a good batch."""

    holder: str  # the variable
    size: int
    nodes: int  # of autograd graphs
    place: Place | None = None
    source: Excerpt | None = None
