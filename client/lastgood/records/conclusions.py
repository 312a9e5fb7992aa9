"""What a replay found out."""

from dataclasses import dataclass, field
from typing import Literal

from lastgood.records.captures import ErrorReport
from lastgood.records.codec import inline, omitted
from lastgood.records.kinds import Cause, Claim, Family, Method, Origin, Verdict
from lastgood.records.memory import Leak, LongSample
from lastgood.records.places import Excerpt, OpPlace, Place, Site
from lastgood.records.spikes import SpikeTrials


@dataclass(kw_only=True)
class Control:
    """The experiment behind a claim. One that does not hold says what would settle the claim."""

    claim: Claim
    holds: bool
    seen: str
    settle: str | None = omitted()


@dataclass(kw_only=True)
class BadOperand:
    """An operand that breaks its op's precondition: `count` of its `total` elements. `low` and `high` are inclusive."""

    family: Family
    argument: str = "input"
    shape: list[int] = field(default_factory=list)
    dtype: str = ""
    values: list[float]
    has_other_values: bool = omitted(False)
    count: int = 1
    total: int = 1
    low: float | None = None
    high: float | None = None
    ignore: int | None = None
    size: int | None = None
    allowed: str = ""
    fails_on_cuda: bool = True
    fails_on_cpu: bool = True
    note: str | None = None
    counts_up: bool = False  # like positions in a sequence, and unlike token ids
    is_from_batch: bool = omitted(False)  # one of its fields has all the values, so the script has not computed them


@dataclass(kw_only=True)
class Failure(Site):
    message: str | None = omitted()
    operand: BadOperand | None = inline()
    source: Excerpt | None = None


@dataclass(kw_only=True)
class NumpyEvent(Place):
    what: str  # in NumPy's words, such as "divide by zero"


@dataclass(kw_only=True)
class FirstNonFinite(Site):
    value: Literal["nan", "inf"] = "nan"
    count: int = 1
    total: int = 1
    dtype: str = ""
    path: list[OpPlace] = field(default_factory=list)  # by which it reached the fault
    source: Excerpt | None = None
    before: str | None = omitted()  # with no `op`: the op in whose input it was first seen
    inputs: list[list[float] | None] | None = omitted()  # the finite range of each
    from_infinite_mask: bool | None = omitted()
    in_weights: bool | None = omitted()  # with no `op`: that input is a parameter or a buffer
    cause: Cause | None = omitted()
    masked_at: Place | None = omitted()  # where the script tried to drop it, by a mask that does not remove NaN
    field: str | None = omitted()  # of the batch
    numpy: list[NumpyEvent] | None = omitted()  # with no `op`: what NumPy met just before, at lines that never had


@dataclass(kw_only=True)
class DatasetLevel:
    dataset: str
    index: int


@dataclass(kw_only=True)
class SampleName:
    index: int | None = None  # the sampler's
    dataset: str | None = omitted()
    through: list[DatasetLevel] = field(default_factory=list)  # the datasets inside a Subset or ConcatDataset
    name: str | None = None


@dataclass(kw_only=True)
class Token:
    """The first offending id in a sequence."""

    position: int
    value: int
    before: list[int]
    after: list[int]
    text: str | None = omitted()  # from the script's tokenizer, like the next
    context: str | None = omitted()
    file: str | None = omitted()  # a file of ids that holds the whole sequence
    offset: int | None = omitted()  # the id's place in it, counted in ids


@dataclass(kw_only=True)
class Sample(SampleName):
    row: int = 0
    fields: dict[str, str | bool | float] = field(default_factory=dict)  # its strings and single numbers
    field: str | None = None
    fails_again: bool | None = omitted()  # whenever it is fetched; False if it depends on the draw
    bad_file: str | None = omitted()  # of the several that it reads: it passes with a good sample's in its place
    token: Token | None = omitted()
    mixed_into: int | None = omitted()  # the index that the loader asked for, if the dataset drew this one as a partner
    mark: str = omitted("")  # by which a quarantine knows it again

    @property
    def label(self) -> str | None:
        """The dataset's name for it, or else the strings that its batch carries."""
        return self.name or ", ".join(value for value in self.fields.values() if isinstance(value, str)) or None


@dataclass(kw_only=True)
class ShortBatch:
    """A batch size at which good samples fail too."""

    size: int
    usual: int
    is_remainder: bool  # of a loader without `drop_last`


@dataclass(kw_only=True)
class ValueSummary:
    """An array's contents. All None for an array that was not seen."""

    shape: list[int] | None = omitted()
    non_finite: int | None = omitted()
    min: float | None = omitted()
    max: float | None = omitted()
    values: list[float] | None = omitted()  # if they are few


@dataclass(kw_only=True)
class MadeBy(OpPlace):
    """The step of the dataset that spoiled a value."""

    transform: str | None = None
    interpolation: str | None = None
    by_draw: bool = omitted(False)  # no value is invalid, but the sample passes if this step alone draws other numbers
    before: ValueSummary = field(default_factory=ValueSummary)
    after: ValueSummary = field(default_factory=ValueSummary)
    source: Excerpt | None = omitted()


@dataclass(kw_only=True)
class ClassList:
    failing: bool
    classes: list[str]
    root: str | None = None


@dataclass(kw_only=True)
class Survey:
    """The values of the offending field over a dataset."""

    dataset: str = ""
    is_whole: bool = True
    samples_read: int = 0
    values: list[bool | float]


@dataclass(kw_only=True)
class DatasetFacts:
    class_lists: list[ClassList] = field(default_factory=list)
    survey: Survey | None = None


@dataclass(kw_only=True)
class Findings:
    """What the trials add to an incident."""

    origin: Origin = Origin.UNKNOWN
    origin_reason: str | None = None
    failure: Failure | None = None
    first_non_finite: FirstNonFinite | None = None
    samples: list[Sample] = field(default_factory=list)
    made_by: MadeBy | None = None
    unknown: list[str] = field(default_factory=list)
    batch_size: int | None = omitted()
    short_batch: ShortBatch | None = omitted()
    long_sample: LongSample | None = omitted()
    leak: Leak | None = omitted()
    spike_trials: SpikeTrials | None = omitted()
    no_batch_fits: bool = omitted(False)  # of those that were tried, in the room that the job's step had
    traced: bool | None = omitted()  # the dataset was followed to its end, so no `made_by` means none
    dataset: tuple[str, str] | None = omitted()  # its type and fingerprint, for a quarantine file
    evidence: DatasetFacts | None = omitted()
    controls: list[Control] = field(default_factory=list)
    source: str | None = omitted()  # the loader that the samples came from
    period: int | None = omitted()  # the script reaches the failing op once in this many steps
    refetch_fails: bool | None = omitted()  # the batch also fails when it is built again from the dataset


@dataclass(kw_only=True)
class Diagnosis(Findings):
    failure: Failure | None = omitted()  # a daemon of the first release cannot read a null here
    no_violation: bool = False  # no op that lastgood checks was given a bad value
    good_batch_fails: bool = omitted(False)  # in the failing one's place, and in the same way
    trials: int | None = omitted()
    is_complete: bool = omitted(False)  # no limit has ended the trials
    # The places where the script catches the op's error.
    tolerated: list[tuple[str | None, int | None]] = field(default_factory=list)
    repro: str | None = None  # how repro.py fared
    notes: list[str] | None = omitted()

    def has_shown(self, claim: Claim) -> bool:
        return any(control.claim == claim and control.holds for control in self.controls)


@dataclass(kw_only=True)
class LossCheck:
    step: int
    recorded: float
    replayed: float
    same: bool


@dataclass(kw_only=True)
class ReplayRun:
    """How a replay ran, and where it failed."""

    reason: str | None = omitted()  # why it did not
    method: Method | None = omitted()
    time: float | None = omitted()  # at or after the job's end
    controls: list[Control] = field(default_factory=list)
    seconds: float | None = omitted()
    device: str | None = omitted()
    gpu: str | None = None
    isolation: str | None = None
    notes: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    losses: list[LossCheck] = field(default_factory=list)
    output: str | None = omitted()
    # Where the script stopped short without a network: the hosts that it was seen to ask for, if any.
    lacked_network: list[str] | None = omitted()
    family: Family | None = None
    step: int | None = omitted()  # the first that went wrong
    last_step: int | None = omitted()  # the one that raised, if that came later


@dataclass(kw_only=True)
class ReplayResult(ReplayRun):
    """A relay's answer to an order."""

    verdict: Verdict
    by_non_finite: bool = False
    stray: bool = False  # a step that was finite in the job is not in the replay
    error: ErrorReport | None = None
    diagnosis: Diagnosis | None = omitted()
