"""Reads how each rank ended: by a fault of its own, or through what another rank's end did to it."""

from dataclasses import dataclass, replace

from lastgood.faults.error_texts import PEER_ACCESS
from lastgood.records.captures import EndingReport, Finding, JobEnd
from lastgood.records.kinds import Exit, Family

VAGUE = (Family.UNKNOWN_ASSERT, Family.DEVICE_ERROR, Family.CRASH)  # the output or a replay may tell more
_BY_EXIT = {Exit.FATAL_SIGNAL: Family.CRASH, Exit.KILLED: Family.KILLED, Exit.OUT_OF_MEMORY: Family.OUT_OF_MEMORY}
# What output may show beside a rank's fault, without being its cause.
_BESIDE = (
    *(Family.NONE, Family.OUT_OF_MEMORY, Family.KILLED, Family.CRASH, Family.NON_FINITE, Family.SETUP),
    *(Family.PEER_LOST, Family.COLLECTIVE_TIMEOUT, Family.WRITE_FAILED),
)
_SIGNAL_SLACK_SECONDS = 5  # relays may notice two signals in the wrong order
_LAUNCHER_SECONDS = 1


@dataclass(frozen=True)
class Death:
    report: EndingReport
    family: Family | None  # None for a clean exit, an ordinary bug, and what a peer's death causes
    lost_peer: bool = False
    is_doubtful: bool = False  # a peer's death can cause the same

    @property
    def how(self) -> Exit:
        return self.report.ending.how

    @property
    def is_replayed(self) -> bool:
        return self.family is not None and self.family.is_replayed


def is_abort(report: EndingReport) -> bool:
    """Whether the rank aborted. NCCL's watchdog does that when its GPU or a peer fails, or a collective is late."""
    return report.ending.how == Exit.FATAL_SIGNAL and "Abort" in (report.ending.signal or "")


def _aborted(report: EndingReport, finding: Finding | None) -> Death | None:
    """Explains an abort by the log, which alone says why."""
    if finding is None:
        return Death(report, Family.CRASH, is_doubtful=report.world_size > 1)
    is_blamed = finding.is_assert and finding.rank == report.rank
    reasons = {abort.why for abort in finding.aborts if abort.rank == report.rank and not is_blamed}
    reasons = reasons or {abort.why for abort in finding.aborts if abort.rank is None and not finding.is_assert}
    if "timeout" in reasons:
        return Death(report, Family.COLLECTIVE_TIMEOUT)
    if "lost_peer" in reasons:
        return Death(report, None, lost_peer=True)
    return Death(report, Family.HARDWARE, is_doubtful=True) if reasons else None


def _is_bad_alloc(report: EndingReport, finding: Finding | None) -> bool:
    """Whether native code aborted for want of memory, which only the log says."""
    is_own = finding is not None and (report.world_size == 1 or finding.rank == report.rank)
    return bool(finding and is_own and is_abort(report) and "bad_alloc" in (finding.error or ""))


def _is_pools_own_doing(report: EndingReport, end: JobEnd) -> bool:
    """A script may catch a task's error, and a pool then kills its workers. It complains if somebody else does."""
    if error := report.ending.error:
        return end.exit_code == 0 and not error.on_device
    is_told = end.finding is not None and end.finding.family in (Family.KILLED, Family.OUT_OF_MEMORY)
    return report.ending.how == Exit.KILLED and not is_told


def _death(report: EndingReport, end: JobEnd) -> Death:
    finding, error = report.finding or end.finding, report.ending.error
    if report.ending.out_of or _is_bad_alloc(report, finding):
        return Death(report, Family.OUT_OF_MEMORY)
    if is_abort(report) and (death := _aborted(report, finding)):
        return death
    family = _BY_EXIT.get(report.ending.how)
    if report.ending.how == Exit.ERROR and error:
        family = error.family or (Family.DEVICE_ERROR if error.on_device and not error.peer_lost else None)
    if family == Family.HOST_ERROR and (not (report.captured or report.continues) or (finding and finding.is_assert)):
        family = None
    if family in VAGUE and finding and finding.family not in _BESIDE:
        family = finding.family if finding.is_assert or not finding.family.is_assert else family
    if report.in_pool and _is_pools_own_doing(report, end):
        family = None
    met_peers_memory = bool(error and any(text in error.message for text in PEER_ACCESS.texts))
    return Death(report, family, bool(error and error.peer_lost), met_peers_memory)


def _follows(death: Death, other: Death, all_here: bool) -> bool:
    later = death.report.time - other.report.time
    if other.how == Exit.EXITED or other is death:
        return False
    if other.lost_peer:  # on one node, the peer that it lost is this rank
        return death.family == Family.KILLED and not all_here and later > _LAUNCHER_SECONDS
    if death.is_doubtful and not other.is_doubtful and other.how in (Exit.ERROR, Exit.OUT_OF_MEMORY, Exit.KILLED):
        return later > 0
    is_clear = other.how == Exit.ERROR or (death.how == Exit.KILLED and other.how not in (Exit.TERMINATED, Exit.KILLED))
    return later > (0 if is_clear else _SIGNAL_SLACK_SECONDS)


def was_cancelled(end: JobEnd) -> bool:
    """Whether the job was cancelled. The signal may have gone to the launcher alone, which only the log shows."""
    return (end.cancelled or bool(end.finding and end.finding.was_cancelled)) and not end.restarted


def read_deaths(endings: list[EndingReport], end: JobEnd, all_here: bool) -> list[Death]:
    """Launchers kill the survivors of any failure, and of a cancelled job. Such a death has no family."""
    deaths = [_death(report, end) for report in endings]

    def is_aftermath(death: Death) -> bool:
        is_kill = death.family in (Family.KILLED, Family.CRASH)
        if is_kill and (was_cancelled(end) or (end.exit_code == 0 and not end.restarted)):
            return True
        return (is_kill or death.is_doubtful) and any(_follows(death, other, all_here) for other in deaths)

    return [replace(death, family=None) if is_aftermath(death) else death for death in deaths]
