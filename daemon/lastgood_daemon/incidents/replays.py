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
    is_beside_job: bool = False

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


class Running(NamedTuple):
    replay: Replay
    rank: Rank
    order: Any
    since: float


@dataclass
class Replays:
    """One incident's replays, of which at most one runs."""

    finished: Done = field(default_factory=list)
    running: Running | None = None
    interim: ReplayResult | None = None  # the running replay's verdict, before its trials
    progress: str = ""
    seconds: float = 0.0  # of the finished ones, with their trials

    @property
    def leader(self) -> tuple[Replay, ReplayResult] | None:
        if self.running and self.interim and self.interim.verdict == Verdict.REPRODUCED:
            return best([*self.finished, (self.running.replay, self.interim)])
        return best(self.finished)

    def start(self, replay: Replay, rank: Rank, family: Family) -> None:
        order = v1.ReplayOrder(
            order_id=os.urandom(8).hex(),
            fault_id=replay.report.id,
            family=family,
            gpu_uuid=replay.gpu,
            rerun=replay.rerun,
            diagnose=replay.diagnose,
            beside_job=replay.is_beside_job,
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
            self.finished.append((self.running.replay, result))
            self.seconds += time.monotonic() - self.running.since
        self.running = self.interim = None


def _parse_result(text: str) -> ReplayResult:
    result = documents.parse(ReplayResult, text, "the replay's result")
    if result.verdict == Verdict.PENDING:
        raise LastgoodError("the replay's result has no valid verdict")
    return result
