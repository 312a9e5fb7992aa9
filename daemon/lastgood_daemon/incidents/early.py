"""Replays a fault while its job still runs, where that takes nothing from the job.

Only one that finds the cause counts. Any other shows nothing, and the usual replay follows the job's end.
"""

from typing import NamedTuple

from lastgood.records.captures import FaultReport
from lastgood.records.kinds import Exit
from lastgood_daemon.gpu.state import GpuState
from lastgood_daemon.incidents.attempt import Attempt
from lastgood_daemon.incidents.case import Case
from lastgood_daemon.incidents.deaths import VAGUE
from lastgood_daemon.incidents.replays import Replay
from lastgood_daemon.incidents.stages import Stage

_DRIVERS_OWN_BYTES = 1 << 30  # a container's NVML may not list the processes of others, but it shows their memory


class GpuUse(NamedTuple):
    idle: list[str]
    shared: list[str]  # by several processes

    @classmethod
    def of(cls, gpus: list[GpuState]) -> "GpuUse":
        known = {gpu.uuid: gpu for gpu in gpus if gpu.uuid}
        return cls(
            [uuid for uuid, gpu in known.items() if _is_idle(gpu)],
            [uuid for uuid, gpu in known.items() if (gpu.readings.processes or 0) > 1],
        )


def _is_idle(gpu: GpuState) -> bool:
    used, is_sound = gpu.readings.memory_used, not (gpu.lost or gpu.symptoms or gpu.mig_uuids)
    return is_sound and gpu.readings.processes == 0 and used is not None and used < _DRIVERS_OWN_BYTES


def _trains_on(attempt: Attempt, now: float) -> bool:
    has_failed = any(report.ending.how != Exit.EXITED for report in attempt.endings())
    return not has_failed and any(rank.is_alive and not attempt.is_gone(rank, now) for rank in attempt.ranks)


def _spare_gpu(report: FaultReport, job: list[Attempt], gpus: GpuUse) -> str | None:
    """An idle GPU that the job was given, and that none of its ranks has used."""
    own = {rank.identity.gpu_uuid for attempt in job for rank in attempt.ranks}
    return next((gpu for gpu in report.other_gpus or () if gpu in gpus.idle and gpu not in own), None)


def advance(case: Case, attempt: Attempt, job: list[Attempt], gpus: GpuUse, now: float) -> None:
    """Starts, follows or ends a case's early replays. `job` is all of its job's attempts on this node."""
    replays, found = case.replays, case.assessment
    if found is None or case.stage not in (Stage.GATHERING, Stage.STALLED):
        return
    if running := replays.running:
        replays.collect(attempt.is_gone(running.rank, now))
    if running and running.replay.gpu in gpus.shared:
        replays.stop("another process started on its GPU")
    replays.keep_early_for(found.family, *VAGUE)  # a NaN may yet lead to an assert
    if attempt.is_over(now):
        return replays.stop("the job ended")
    is_busy = any(other.replays.running for each in job for other in each.cases)
    if is_busy or case.may_be_caught or replays.has_reproduced_early or not any(_trains_on(each, now) for each in job):
        return
    tried = {replay.report.id for replay, _ in replays.early}
    for report in (each for each in found.suspects if each.replays_beside_job and each.id not in tried):
        if (rank := attempt.rank_of(report.id)) and not attempt.is_gone(rank, now):
            gpu = None if case.stage is Stage.STALLED else _spare_gpu(report, job, gpus)
            return replays.start(Replay(report, gpu, early_for=found.family), rank, found.family, case.id)
