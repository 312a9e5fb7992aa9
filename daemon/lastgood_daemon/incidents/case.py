"""One incident, from its first report until its bundle is final. The coordinator's lock guards all of it."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from lastgood import quarantine_file
from lastgood.bundle.manifest import Bundle
from lastgood.records.captures import EndingReport, JobEnd, NonFiniteReport, SpikeReport
from lastgood.records.conclusions import ReplayResult
from lastgood.records.drops import Suspects
from lastgood.records.gpus import Telemetry
from lastgood.records.incidents import Hardware, Incident, ReplaySummary, Restarts
from lastgood.records.kinds import Claim, Family, Verdict
from lastgood.records.spikes import Spike
from lastgood_daemon.incidents import builder, replays
from lastgood_daemon.incidents.assessment import Assessment, Circumstances
from lastgood_daemon.incidents.replays import Replay, Replays
from lastgood_daemon.incidents.stages import Stage


@dataclass
class Uploads:
    """What the relays have sent."""

    capture: Bundle | None = None
    attachments: dict[str, Bundle] = field(default_factory=dict)  # by the id of their capture
    received: list[Bundle] = field(default_factory=list)  # removed when the case is done
    problem: str | None = None  # why the capture will not come


@dataclass(frozen=True)
class Publication:
    """What the store and the announcements have of a case. The publisher returns a new one, without the lock."""

    version: tuple[str, Path | None] | None = None  # the stored incident's JSON, and its capture
    telemetry: Telemetry | None = None
    is_announced: bool = False
    retry_at: float = 0.0
    problem: str = ""


class Recurrence(NamedTuple):
    """The same fault in a later attempt of the job."""

    time: float
    samples: set[int]  # of the batches that it may have failed on


@dataclass(eq=False)
class Case:
    id: str
    owner: str
    opened: float  # on the monotonic clock
    suggested_ids: list[str] = field(default_factory=list)  # the relays'; one that is free replaces `id`
    stage: Stage = Stage.GATHERING
    why_closed: str = ""  # if a replay is missing

    non_finite: list[NonFiniteReport] = field(default_factory=list)
    takes_endings: bool = False
    spikes: list[SpikeReport] = field(default_factory=list)  # the leading rank's first
    spike: Spike | None = None  # as that one's stands now
    repeats: int = 0  # of a dropped step
    suspects: list[Suspects] = field(default_factory=list)  # behind those repeats
    recurrences: list[Recurrence] = field(default_factory=list)
    is_recurrence: bool = False  # so it is counted in an earlier attempt's case
    closed: float | None = None  # Unix time
    early_report: str = ""  # for the log of the job, which still runs
    assessment: Assessment | None = None
    awaits_log: bool = False  # an abort or a kill, which may turn out to be another rank's doing or no fault at all
    recovered: bool = False  # from a stall
    hardware: Hardware = field(default_factory=Hardware)
    doubted_gpus: set[str] = field(default_factory=set)
    stacks: dict[str, str] | None = None
    statistics: dict[int, list[bytes]] = field(default_factory=dict)
    end: JobEnd = field(default_factory=JobEnd)
    archive: str = ""  # the job's own

    replays: Replays = field(default_factory=Replays)
    uploads: Uploads = field(default_factory=Uploads)
    publication: Publication = Publication()
    headline: str = ""  # once it is reproduced, or found to be an ordinary bug

    def move(self, stage: Stage, why_closed: str = "") -> None:
        """The one place where the stage changes. A move that the stage does not allow is too late, and does nothing."""
        if self.stage.may_become(stage):
            self.stage, self.why_closed = stage, why_closed or self.why_closed
            self.closed = self.closed or (time.time() if stage is Stage.CLOSED else None)

    @property
    def progress(self) -> str:
        if self.publication.problem or not self.replays.running:
            return self.publication.problem or ("waiting for the job to end" if self.stage is Stage.GATHERING else "")
        doing = "checking whether data caused the error" if self.is_ordinary_bug else self.replays.progress
        return f"rank {self.replays.running.replay.report.rank}: {doing}"

    @property
    def wanted_capture(self) -> str | None:
        """The fault whose capture belongs in the bundle."""
        if self.assessment is None or self.uploads.problem or self.stage.is_dismissed or self.is_ordinary_bug:
            return None
        if (leader := self.replays.leader) and leader[1].step is not None:
            return leader[0].report.id
        report = (*self.assessment.suspects, self.assessment.lead)[0]  # every suspect was captured
        return None if isinstance(report, Circumstances) or not report.captured else report.id

    @property
    def lacks_capture(self) -> bool:
        return self.wanted_capture not in (None, self.uploads.capture and self.uploads.capture.id)

    @property
    def may_be_ordinary_bug(self) -> bool:
        """Whether it is an error on the host, for which nobody is paged until it has been replayed."""
        error = self.assessment and self.assessment.error
        on_host = bool(error and error.family in (Family.INDEX_RANGE, Family.HOST_ERROR) and not error.on_device)
        return on_host and self.stage.is_open and not self.non_finite

    @property
    def may_be_caught(self) -> bool:
        """Whether it is the error of a pool's task, which counts only if the job ends with it."""
        found = self.assessment
        is_tasks = found and isinstance(found.lead, EndingReport) and found.lead.in_pool
        return bool(found and is_tasks and found.error and not found.error.on_device)

    @property
    def is_ordinary_bug(self) -> bool:
        """An exception on the host makes an incident if an op was given a bad value, or if good batches pass."""
        error, leader = self.assessment and self.assessment.error, self.replays.leader
        found = leader[1].diagnosis if leader and leader[1].verdict == Verdict.REPRODUCED else None
        is_drop = any(report.drop for report in self.non_finite)
        if not error or error.on_device or is_drop or (found and found.has_shown(Claim.BATCH)):
            return False
        if self.assessment and self.assessment.family == Family.OUT_OF_MEMORY:
            return False
        if error.family == Family.HOST_ERROR:
            return True
        # On the CPU, `tensor[7]` raises the same words as a bad index tensor. Only the trials tell them apart.
        return bool(found and found.no_violation and error.family != Family.NON_FINITE and not error.compiled)

    @property
    def is_only_spike(self) -> bool:
        return bool(self.spikes) and not (self.non_finite or self.takes_endings)

    @property
    def is_another_loss(self) -> bool:
        """Whether a replay has shown that the loss rose because the script computes another one."""
        found = leader[1].diagnosis if self.is_only_spike and (leader := self.replays.leader) else None
        return bool(found and found.spike_trials and found.spike_trials.cause == "loss")

    @property
    def is_certain(self) -> bool:
        """Whether it can no longer turn out to be an ordinary bug."""
        found = leader[1].diagnosis if (leader := self.replays.leader) else None
        has_cause = found and (found.has_shown(Claim.BATCH) or (found.failure and found.failure.operand))
        return not (self.may_be_ordinary_bug or self.is_another_loss) or bool(has_cause and not self.is_ordinary_bug)

    def _describe_replays(self, summary: ReplaySummary, leader: Replay, result: ReplayResult) -> None:
        answers = self.replays.early_answers
        summary.is_early = any(result is answer for _, answer in answers) and not self.is_ordinary_bug
        summary.tried_ranks = sorted({replay.report.rank for replay, _ in (*answers, *self.replays.finished)})
        summary.total_seconds = None if self.stage.is_open and not summary.is_early else self.replays.seconds
        summary.time = self.closed if leader.early_for else summary.time  # the job has written checkpoints since

    def _restarts(self, incident: Incident) -> Restarts:
        assert self.assessment
        blamed = {line.sample for line in quarantine_file.blamed(incident, self.id)}
        comes_again = incident.dataset and all(blamed & each.samples for each in self.recurrences)
        listed_in = getattr(self.assessment.lead, "quarantine", None) if comes_again else None
        return Restarts(count=1 + len(self.recurrences), quarantine=listed_in)

    def incident(self, local_ranks: list[int]) -> Incident:
        assert self.assessment
        incident, capture = builder.opening(self.id, self.assessment, local_ranks), self.uploads.capture
        incident.spike = self.spike
        if drop := incident.drop:
            outcome = "stopped" if self.takes_endings else drop.outcome
            incident.drop = replace(drop, outcome=outcome, count=max(1, self.repeats), suspects=self.suspects or None)
        if (leader := self.replays.leader) and (not self.stage.is_open or leader[1].verdict == Verdict.REPRODUCED):
            incident = builder.with_replay(incident, leader[1], leader[0].report.rank)
            assert incident.replay
            self._describe_replays(incident.replay, *leader)
        elif not self.stage.is_open:
            reason = self.why_closed or self.replays.why_none_early or self.assessment.reason
            incident = builder.without_replay(incident, reason)
        elif self.replays.running or self.replays.early:
            incident.replay = ReplaySummary(reason=self.replays.why_none_early, is_running=bool(self.replays.running))
        incident.restarts = self._restarts(incident) if self.recurrences else None
        done = [*self.replays.early_answers, *self.replays.finished]
        hardware = replace(self.hardware, second_gpu=replays.gpu_comparison(done))
        incident = builder.with_hardware(incident, hardware)
        incident.recovered = self.spike.outcome == "recovered" if self.spike and self.is_only_spike else self.recovered
        incident = builder.finished(incident, capture.recording if capture else None)
        if self.non_finite and not self.takes_endings:  # a NaN that ended no rank harms only those that it reached
            reached = {report.rank for report in self.non_finite}
            incident.victims = [rank for rank in incident.victims if rank in reached]
        if self.uploads.problem:
            incident.lacks.append(f"the batches and weights: {self.uploads.problem}")
        return replace(incident, stacks=self.stacks, final=self.stage is Stage.CLOSED and not self.lacks_capture)
