"""What a driver and its replay processes tell each other: a plan, then progress and a result. None of it is stored."""

from dataclasses import dataclass, field
from typing import Literal

from lastgood.records.captures import ErrorReport
from lastgood.records.conclusions import Diagnosis, FirstNonFinite, LossCheck, ReplayResult
from lastgood.records.kinds import Family, Method, NonFinite
from lastgood.records.memory import Leak, LongSample
from lastgood.records.scans import LoaderScan
from lastgood.records.spikes import Measured

Line = tuple[str | None, int | None]  # a file, and a line in it
# The start-up weights: the script's own, one untrained shard repeated, or nothing like what the job started with.
Startup = Literal["own", "repeated", "unsound"]
FailsBy = Literal["violation", "non_finite", "error"]


@dataclass(kw_only=True)
class Progress:
    message: str


@dataclass(kw_only=True)
class ProcessResult:
    """What a replayed process has done. It is saved as the process goes, since that may die without a word."""

    started: float | None = None  # the time at which its first step began
    ran: list[int] = field(default_factory=list)  # the recorded steps that have ended
    done: bool = False  # all that the plan asks for
    script_ended: bool = False
    error: ErrorReport | None = None
    problem: str | None = None  # why lastgood could not go on
    notes: list[str] = field(default_factory=list)
    # The launcher adds these.
    ended_by: str = "exit"
    exit_code: int | None = None


@dataclass(kw_only=True)
class ConfirmResult(ProcessResult):
    running: int | None = None  # a recorded step that has begun, and not ended
    error_step: int | None = None  # None if `error` came in no recorded step
    losses: list[LossCheck] = field(default_factory=list)
    non_finite_step: int | None = None
    lacks: str | None = None  # what a step that was bad in the job had only stand-ins for
    leak: Leak | None = None
    measured: list[Measured] = field(default_factory=list)
    of_spike: ReplayResult | None = None
    have_weights_moved: bool = False  # in a rerun that was to hold them
    stray: tuple[int, NonFinite] | None = None  # a step that was finite in the job, and what is not in the replay


@dataclass(kw_only=True)
class TrialsResult(ProcessResult):
    fails_by: FailsBy | None = None  # how the recorded step fails under the guard
    raised: str | None = None  # if by an error: its type and place
    lacks: str | None = None  # what it had only stand-ins for, until it failed
    startup: Startup = "own"
    outcomes: list[bool | None] = field(default_factory=list)  # whether each trial failed; None for another error
    first_trials: list[int] = field(default_factory=list)  # those with which a later process began
    diagnosis: Diagnosis = field(default_factory=Diagnosis)


@dataclass(kw_only=True)
class ScanResult(ProcessResult):
    loaders: dict[str, LoaderScan] = field(default_factory=dict)
    unseen: list[str] = field(default_factory=list)  # loaders that the script built, and never used


@dataclass(kw_only=True, frozen=True)
class Plan:
    bundle: str | None = None  # its folder; None for a scan before training
    steps: list[int] = field(default_factory=list)
    method: Method = Method.BY_PASSES
    device: str = "cpu"
    visible_gpu: str | None = None  # what CUDA_VISIBLE_DEVICES must stay
    as_rank_zero: bool = False
    refetch: bool = False
    doubts_good_batch: bool = False  # the first choice has failed in a branch that its own step did not take
    counts_overflow: bool = False  # a gradient that overflows under loss scaling is the fault, and not routine
    limits_room: bool = False  # the failing step gets only the memory that it had in the job
    coasts: bool = False  # the steps that only move the script along leave out the model's work
    sees_checkpoints: bool = False  # the script may have resumed from what the job itself wrote
    written_by_replays: list[tuple[float, float]] = field(default_factory=list)  # when earlier forks were training


@dataclass(kw_only=True, frozen=True)
class Breakpoint:
    """What an earlier replay found, so that `--pdb` stops at the same fault."""

    step: int
    first: FirstNonFinite | None
    tolerated: list[Line]


@dataclass(kw_only=True, frozen=True)
class ConfirmPlan(Plan):
    kind: Literal["confirm"] = "confirm"
    family: Family | None  # the job's
    error: ErrorReport | None = None  # the job's
    signal: str | None = None  # of which the job died
    is_jobs_code: bool = True
    seeks_leak: bool = False
    measured: list[Measured] = field(default_factory=list)  # of a spike, by earlier processes
    holds_weights: bool = False  # a rerun that never trains
    pdb: Breakpoint | None = None


@dataclass(kw_only=True, frozen=True)
class TrialsPlan(Plan):
    kind: Literal["trials"] = "trials"
    failing_step: int
    last_step: int
    by_non_finite: bool
    error_line: Line | None
    error_type: str | None = None  # of an exception on the host
    resume: TrialsResult = field(default_factory=TrialsResult)


@dataclass(kw_only=True, frozen=True)
class ReproPlan(Plan):
    """A script that a fork runs in place of the rest of the job's."""

    kind: Literal["repro"] = "repro"
    script: str


@dataclass(kw_only=True, frozen=True)
class ScanPlan(Plan):
    kind: Literal["scan"] = "scan"
    draws: int
    forward: bool
    contents: bool = True  # names may quote a sample
    marks: bool = False  # the findings are for a quarantine file
    limits: list[dict[str, str | bool | float]] = field(default_factory=list)  # as the settings declare them
    full_passes: bool = False
    resume: ScanResult = field(default_factory=ScanResult)
    # An incident's fault.
    family: Family | None = None
    place: str | None = None  # "file:line", without the folder
    source: str | None = None
    period: int = 1
    bad_field: str | None = None
    refetch_fails: bool | None = None
    nan_in_batch: bool = False
    by_non_finite: bool = False
    long_sample: LongSample | None = None
    error_type: str | None = None  # of an exception that no guard can avert
