"""Which replay comes next, on which GPU, and what the finished ones add up to."""

import os
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lastgood.errors import LastgoodError
from lastgood.records.captures import FaultReport
from lastgood.records.conclusions import Diagnosis, ReplayResult
from lastgood.records.incidents import GpuComparison
from lastgood.records.kinds import Family, Verdict
from lastgood.system import documents
from lastgood_daemon.incidents.ranks import Rank
from lastgood_protos import v1

_BEST_FIRST = (Verdict.REPRODUCED, Verdict.DIFFERENT_FAILURE, Verdict.NOT_REPRODUCED, Verdict.NOT_REPLAYED)


@dataclass(frozen=True)
class Replay:
    report: FaultReport
    gpu: str | None
    rerun: bool = False
    second_gpu: bool = False
    diagnose: bool = True
    early_for: Family | None = None  # if it runs beside its job: the fault, as it was known then

    @property
    def key(self) -> tuple[str, str | None, bool]:
        return self.report.id, self.gpu, self.rerun


Done = list[tuple[Replay, ReplayResult]]


def best(done: Done) -> tuple[Replay, ReplayResult] | None:
    return min(
        done, key=lambda pair: (_BEST_FIRST.index(pair[1].verdict), pair[0].second_gpu, not pair[0].rerun), default=None
    )


def next_replay(suspects: list[FaultReport], done: Done, spare_gpus: list[str], doubted: set[str]) -> Replay | None:
    """The next replay: each suspect until one fails, then a rerun, then a second GPU if the first is in doubt."""
    tried = {replay.key for replay, _ in done}
    report, outcome = (leader[0].report, leader[1].verdict) if (leader := best(done)) else (None, None)
    candidates = []
    if outcome != Verdict.REPRODUCED:
        candidates += [Replay(suspect, suspect.gpu_uuid, rerun=len(suspects) == 1) for suspect in suspects]
    if outcome == Verdict.NOT_REPRODUCED and suspects:
        candidates.append(Replay(suspects[0], suspects[0].gpu_uuid, rerun=True))
    if report and (gpu := report.gpu_uuid) and not any(replay.second_gpu for replay, _ in done):
        others = [other for other in spare_gpus if other != gpu and other not in doubted]
        if others and (outcome == Verdict.NOT_REPRODUCED or gpu in doubted) and report in suspects:
            candidates.append(Replay(report, others[0], second_gpu=True, diagnose=outcome != Verdict.REPRODUCED))
    return next((replay for replay in candidates if replay.key not in tried), None)


def gpu_comparison(done: Done) -> GpuComparison | None:
    for second, there in done:
        if second.second_gpu:
            here = next(result for replay, result in done if replay.report.id == second.report.id)
            differs = here.verdict == Verdict.REPRODUCED and there.verdict == Verdict.NOT_REPRODUCED
            return GpuComparison(gpu=second.gpu, verdict=there.verdict, fails_only_on_own_gpu=differs)
    return None


def _has_found_all(result: ReplayResult) -> bool:
    return result.verdict == Verdict.REPRODUCED and result.diagnosis is not None and result.diagnosis.is_complete


class Running(NamedTuple):
    replay: Replay
    rank: Rank
    order: Any
    since: float


@dataclass
class Replays:
    """One incident's replays, of which at most one runs."""

    finished: Done = field(default_factory=list)
    early: Done = field(default_factory=list)  # those that ran beside the job
    running: Running | None = None
    interim: ReplayResult | None = None  # the running replay's verdict, before its trials
    progress: str = ""
    seconds: float = 0.0  # of the finished ones, with their trials

    @property
    def leader(self) -> tuple[Replay, ReplayResult] | None:
        interim = [(self.running.replay, self.interim)] if self.running and self.interim else []
        return best(
            [*self.finished, *(pair for pair in (*interim, *self.early) if pair[1].verdict == Verdict.REPRODUCED)]
        )

    @property
    def early_answers(self) -> Done:
        """The early replays that leave nothing for a later one to find."""
        return [pair for pair in self.early if _has_found_all(pair[1])]

    @property
    def has_reproduced_early(self) -> bool:
        return any(result.verdict == Verdict.REPRODUCED for _, result in self.early)

    @property
    def why_none_early(self) -> str | None:
        """What came of the last early replay, if it has shown nothing."""
        if self.running or not self.early:
            return None
        result = self.early[-1][1]
        where = f"on {'a spare GPU' if result.device == 'cuda' else 'the CPU'}"
        return f"a replay beside the job, {where}, showed nothing: {result.reason}" if result.device else result.reason

    def keep_early_for(self, *families: Family) -> None:
        """Forgets the early replays that looked for another kind of fault."""
        if self.running and self.running.replay.early_for not in families:
            self.stop(None)
        self.early = [pair for pair in self.early if pair[0].early_for in families]

    def start(self, replay: Replay, rank: Rank, family: Family, incident_id: str) -> None:
        order = v1.ReplayOrder(
            order_id=os.urandom(8).hex(),
            fault_id=replay.report.id,
            family=family,
            gpu_uuid=replay.gpu,
            rerun=replay.rerun,
            diagnose=replay.diagnose,
            beside_job=replay.early_for is not None,
            rank_bytes=rank.most_memory,
            incident_id=incident_id,
        )
        self.running, self.progress = Running(replay, rank, order, time.monotonic()), "replaying"

    def collect(self, relay_is_gone: bool) -> None:
        """Takes in what the running replay has said."""
        assert self.running
        rank, order = self.running.rank, self.running.order
        answer, problem = rank.replay if rank.replay.order_id == order.order_id else v1.ReplayResult(), None
        try:
            self.interim = _parse_result(answer.result_json) if answer.result_json else self.interim
        except LastgoodError as error:
            problem = str(error)
        if answer.progress:
            known = "reproduced; " if self.interim and self.interim.verdict == Verdict.REPRODUCED else ""
            self.progress = f"{known}{answer.progress[:200]}"
        if answer.final or relay_is_gone:
            self.stop(problem if answer.final else "the rank's relay went away")

    def stop(self, reason: str | None) -> None:
        if self.running:
            result = self.interim
            if result is None:
                result = ReplayResult(verdict=Verdict.NOT_REPLAYED, reason=reason or "the relay gave no result")
            elif reason:
                result.diagnosis = result.diagnosis or Diagnosis()
                result.diagnosis.unknown.append(f"the rest: {reason}")
            replay = self.running.replay
            (self.early if replay.early_for else self.finished).append((replay, result))
            if not replay.early_for or _has_found_all(result):
                self.seconds += time.monotonic() - self.running.since
        self.running = self.interim = None


def _parse_result(text: str) -> ReplayResult:
    result = documents.parse(ReplayResult, text, "the replay's result")
    if result.verdict == Verdict.PENDING:
        raise LastgoodError("the replay's result has no valid verdict")
    return result
