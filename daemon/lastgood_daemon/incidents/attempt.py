"""The local ranks that were started together, and the incidents among them. No threads, processes or files."""

import time
from dataclasses import dataclass, field

from lastgood.bundle.manifest import new_id
from lastgood.records.captures import EndingReport, FaultReport, JobEnd, NonFiniteReport, SpikeReport, StallReport
from lastgood.records.kinds import Exit, Family
from lastgood_daemon.incidents import assessment, deaths, joining, replays, spikes
from lastgood_daemon.incidents.case import Case
from lastgood_daemon.incidents.drift import Drift
from lastgood_daemon.incidents.ranks import Rank
from lastgood_daemon.incidents.stages import Stage
from lastgood_daemon.incidents.stalls import Stalls

SETTLE_SECONDS = 2.0  # for the other ranks' reports of the same fault
GONE_AFTER_SECONDS = 15.0
_SIBLINGS_SECONDS = 5.0  # `srun` leaves a failed task's siblings to wait for their timeout
_LOG_SECONDS = 60.0  # torchrun kills the survivors after 30, unless it restarts them


@dataclass(eq=False)
class Attempt:
    owner: str
    run: str  # the first; under `srun` each rank has its own
    ranks: list[Rank] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)
    end: JobEnd | None = None
    first_ending: float | None = None
    is_settled: bool = False  # every ending is in, and has been weighed
    weighed: set[str] = field(default_factory=set)  # the endings that were in by then; a slow relay's may follow
    drift: Drift = field(default_factory=Drift)
    _stalls: Stalls = field(default_factory=Stalls)
    _ends: dict[str, tuple[JobEnd, float]] = field(default_factory=dict)  # by run, with the time that it was told

    @property
    def restart(self) -> int:
        return max((rank.identity.restart for rank in self.ranks), default=0)

    @property
    def launch(self) -> str:
        """What the attempts that one launcher starts have in common. A rank's `attempt` ends in its restart count."""
        return str(self.ranks[0].identity.attempt).rpartition("/")[0]

    @property
    def runs(self) -> set[str]:
        return {self.run, *(rank.identity.run for rank in self.ranks)}

    def note_end(self, run: str, end: JobEnd, now: float) -> None:
        self._ends[run] = end, self._ends.get(run, (end, now))[1]
        for rank in self.ranks if len(self.runs) > 1 else ():
            if rank.identity.run == run and rank.ending:
                rank.ending.finding, rank.ending.output = end.finding, end.output

    def _join_ends(self, now: float) -> None:
        """The first run that failed speaks for all. One that ended well may have left without a word."""
        if told := sorted(self._ends.values(), key=lambda pair: (not pair[0].exit_code, pair[1])):
            end, since = told[0]
            awaited = (rank for rank in self.ranks if rank.identity.run not in self._ends)
            are_in = all(not rank.streams and rank.ending and rank.ending.ending.how == Exit.EXITED for rank in awaited)
            if are_in or now - since > _SIBLINGS_SECONDS:
                self.end = end if are_in or end.exit_code or self.has_ended(now) else None

    def is_undecided(self, run: str) -> bool:
        """Whether the run has failed, and it is too early to say if that makes an incident."""
        return self.end is None and run in self._ends and bool(self._ends[run][0].exit_code)

    def teller(self, case: Case) -> str:
        """The run that prints the report."""
        lead = leader[0].report if (leader := case.replays.leader) else case.assessment and case.assessment.lead
        return next((r.identity.run for r in self.ranks if r.identity.rank == getattr(lead, "rank", None)), self.run)

    def is_gone(self, rank: Rank, now: float) -> bool:
        return not rank.streams and now - rank.seen > GONE_AFTER_SECONDS

    def endings(self) -> list[EndingReport]:
        return [rank.ending for rank in self.ranks if rank.ending]

    def has_ended(self, now: float) -> bool:
        awaited = (rank for rank in self.ranks if self.end is None or rank.identity.run in self._ends)
        return all(rank.ending or self.is_gone(rank, now) for rank in awaited)

    def is_over(self, now: float) -> bool:
        """Whether no rank of this job is left, and none will be restarted."""
        launcher_gone = all(rank.state.job_over or self.is_gone(rank, now) for rank in self.ranks)
        return self.has_ended(now) and (self.end is not None or (launcher_gone and self._is_complete(now)))

    def _is_complete(self, now: float) -> bool:
        """Whether all ranks have been heard, or have had their time. A relay may still be starting."""
        expected = max((rank.identity.local_ranks or rank.identity.world_size for rank in self.ranks), default=0)
        return len(self.ranks) >= expected or now - (self.first_ending or now) > SETTLE_SECONDS

    def rank_of(self, fault_id: str) -> Rank | None:
        return next((rank for rank in self.ranks if fault_id in rank.reports), None)

    def case_of(self, report: FaultReport) -> Case | None:
        if isinstance(report, EndingReport):
            return next((case for case in self.cases if case.takes_endings), None)
        if isinstance(report, SpikeReport):
            return next((case for case in self.cases if report in case.spikes), None)
        if isinstance(report, StallReport):
            return next((case for case in self.cases if case.assessment and report in case.assessment.suspects), None)
        return next((case for case in self.cases if report in case.non_finite), None)

    def open_case(self, fault_ids: list[str], now: float) -> Case:
        claims = [rank.earlier_claims[name] for name in fault_ids for rank in self.ranks if name in rank.earlier_claims]
        self.cases.append(Case(new_id(time.time()), self.owner, now, [*claims, *fault_ids]))
        return self.cases[-1]

    def update(self, now: float) -> None:
        """Sorts new reports into cases, and assesses each open case again."""
        reports = [report for rank in self.ranks for report in rank.reports.values()]
        for spike in (each for each in reports if isinstance(each, SpikeReport) and self.case_of(each) is None):
            (spikes.case_for(spike, self.cases) or self.open_case([spike.id], now)).spikes.append(spike)
        for case in (each for each in self.cases if each.spikes and each.stage is Stage.GATHERING):
            spikes.follow(case, self.ranks, self.endings() if self.has_ended(now) else None)
        for report in reports:
            if isinstance(report, NonFiniteReport) and self.case_of(report) is None:
                near = next((case for case in self.cases if joining.joins(report, case.non_finite)), None)
                near = near or spikes.case_ended_by(assessment.assess([report], [], JobEnd()), self.cases, now)
                (near or self.open_case([report.id], now)).non_finite.append(report)
        self._join_ends(now)
        endings, end = self.endings(), self.end or JobEnd()
        if endings and self.first_ending is None:
            self.first_ending = now
        self.is_settled = self.has_ended(now) and bool(self.ranks) and (self.end is not None or self._is_complete(now))
        self._place_endings(endings, end, now)
        if self.is_settled:
            self.weighed.update(report.id for report in endings)
        self._update_stall(now)
        for case in self.cases:
            case.end, case.archive = end, self.ranks[0].identity.archive if self.ranks else ""
            lead = min(case.non_finite, key=assessment.likeliest_first, default=None)
            if lead and (drop := lead.drop) and drop.outcome != "stopped":
                counts = [rank.drops[drop.key] for rank in self.ranks]  # all ranks drop an update together
                case.repeats = sum(counts) if drop.outcome == "evaluation" else max(counts)
                case.suspects = max((rank.suspects.get(drop.key, []) for rank in self.ranks), key=len)
            if case.stage is Stage.GATHERING:
                self._assess(case, endings if case.takes_endings else [], end, now)

    def _place_endings(self, endings: list[EndingReport], end: JobEnd, now: float) -> None:
        current = (case for case in self.cases if not case.stage.is_done or case.is_recurrence)
        follows = [case for case in current if joining.follow_from(endings, case.non_finite)]
        if taker := next((case for case in self.cases if case.takes_endings), None):
            if follows and taker.stage is Stage.GATHERING and not (taker.non_finite or taker.spikes):
                taker.takes_endings = False  # the bad step was slow to seal, so the other ranks' endings came first
                taker.move(Stage.DISMISSED)
                follows[-1].takes_endings = True
            return
        if not endings:
            return
        if not self.is_settled and now - (self.first_ending or now) <= SETTLE_SECONDS:
            return
        found = assessment.assess([], endings, end, len(self.ranks))
        if follows:
            follows[-1].takes_endings = True
        elif found and not self._stalls.explains(found):
            lead_first = sorted(endings, key=lambda report: report is not found.lead)
            case = spikes.case_ended_by(found, self.cases, now)
            (case or self.open_case([report.id for report in lead_first], now)).takes_endings = True

    def _assess(self, case: Case, endings: list[EndingReport], end: JobEnd, now: float) -> None:
        everyone = len(case.non_finite or case.spikes) >= len(self.ranks) and self._is_complete(now)
        crashing = bool(self.endings()) and not self.is_settled  # it may yet turn out to have caused an assert
        if not (
            case.takes_endings
            or (everyone and not crashing and now - case.opened > 0.5)
            or self.is_over(now)
            or now - case.opened > SETTLE_SECONDS
        ):
            return
        found = assessment.assess(case.non_finite, endings, end, len(self.ranks))
        if case.spikes and found is None:
            case.assessment, case.statistics = (
                assessment.assess_spike(case.spikes[0]),
                spikes.statistics(case, self.ranks),
            )
            return
        case.assessment = found or case.assessment
        if found is None and self.is_over(now):
            case.move(Stage.DISMISSED)  # it was the aftermath of something harmless
        lead = found and found.lead
        is_mute = isinstance(lead, EndingReport) and (deaths.is_abort(lead) or lead.ending.how == Exit.KILLED)
        is_due = now - case.opened < _LOG_SECONDS if is_mute else case.may_be_caught
        case.awaits_log = is_due and bool(self.run) and self.end is None
        reports: list[FaultReport] = [*case.non_finite, *endings]
        for rank in self.ranks:
            ids = [r.id for r in reports if r.id in rank.fault_steps]
            if ids or rank.identity.rank not in case.statistics:
                case.statistics[rank.identity.rank] = rank.fault_steps[ids[0]] if ids else list(rank.steps)

    def _update_stall(self, now: float) -> None:
        # A dead rank counts until its ending is in, since only that says whether it went on.
        alive = [rank for rank in self.ranks if not (rank.ending or self.is_gone(rank, now))]
        self._stalls.follow([] if self.end else alive, self.endings(), len(self.ranks))
        if not self.endings() and (case := self._stalls.begin(alive, now)):
            self.cases.append(case)

    def advance(self, case: Case, now: float, busy_gpus: set[str]) -> None:
        """Starts, follows or gives up a case's replays."""
        if running := case.replays.running:
            case.replays.collect(self.is_gone(running.rank, now))
        if running and running.replay.gpu in busy_gpus:
            case.replays.stop("another rank started on its GPU")
        if case.assessment is None or not case.stage.is_open or case.replays.running or not self.is_over(now):
            return
        suspects = [r for r in case.assessment.suspects if (rank := self.rank_of(r.id)) and not self.is_gone(rank, now)]
        gpus = [rank.identity.gpu_uuid for rank in self.ranks if rank.identity.gpu_uuid not in ("", *busy_gpus)]
        gpus = [] if case.assessment.family == Family.HOST_ERROR else gpus
        replay = replays.next_replay(
            suspects, [*case.replays.early_answers, *case.replays.finished], gpus, case.doubted_gpus
        )
        if case.end.cancelled:
            case.move(Stage.CLOSED, "the job was cancelled")
        elif replay is None:
            case.move(Stage.CLOSED, "the rank's relay went away" if case.assessment.suspects and not suspects else "")
        elif not replay.report.replays:
            case.move(Stage.CLOSED, "replays are switched off")
        elif replay.gpu in busy_gpus:
            case.move(Stage.CLOSED, "another rank is using its GPU")
        elif not any(other.replays.running for other in self.cases) and (rank := self.rank_of(replay.report.id)):
            case.move(Stage.REPLAYING)
            case.replays.start(replay, rank, case.assessment.family, case.id)
