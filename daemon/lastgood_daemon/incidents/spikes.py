"""Which reports tell of one loss spike, which fault it has ended in, and what has become of it."""

from dataclasses import replace

from lastgood.records.captures import EndingReport, SpikeReport
from lastgood.records.kinds import Exit, Family
from lastgood_daemon.incidents import assessment, joining
from lastgood_daemon.incidents.case import Case
from lastgood_daemon.incidents.ranks import RECENT_STEPS, Rank
from lastgood_daemon.incidents.stages import Stage

# What weights that have gone wrong can lead to. A bad index or label comes of the data.
_AFTER_A_RISE = (Family.NON_FINITE, Family.PROBABILITY_RANGE, Family.SAMPLING_PROBABILITY, Family.UNKNOWN_ASSERT)


def case_for(report: SpikeReport, cases: list[Case]) -> Case | None:
    """The case of another rank's report of it, or of the NaN that it has ended in, if that was heard of first."""
    for case in (each for each in reversed(cases) if all(other.rank != report.rank for other in each.spikes)):
        is_shared = case.spike and case.spike.is_up and report.spike.onset <= case.spike.until + RECENT_STEPS
        if case.spikes and (is_shared or joining.is_same_spike(report, case.spikes[0])):
            return case
        if not case.spikes and any(0 <= other.step - report.spike.until <= RECENT_STEPS for other in case.non_finite):
            return case
    return None


def case_ended_by(found: assessment.Assessment | None, cases: list[Case], now: float) -> Case | None:
    """Hands the case of a loss that is still up to the fault that follows from it."""
    for case in reversed(cases) if found and found.family in _AFTER_A_RISE else ():
        if case.is_only_spike and case.stage is Stage.GATHERING and case.spike and case.spike.is_up:
            case.opened, case.early_report = now, ""
            return case
    return None


def follow(case: Case, ranks: list[Rank], endings: list[EndingReport] | None) -> None:
    """Brings a case's spike up to date. `endings` are those of all ranks, once the job is over."""
    if not (case.replays.running or case.replays.early):  # which is of the first report
        case.spikes.sort(key=assessment.first_to_rise)
    lead = case.spikes[0]
    courses = (spike for rank in ranks if lead.id in rank.reports for spike in rank.spikes)
    spike = next((each for each in courses if each.onset == lead.spike.onset), lead.spike)
    has_finished = bool(endings) and all(report.ending.how == Exit.EXITED for report in endings or ())
    case.spike = replace(spike, outcome="ended") if has_finished and spike.is_up and case.is_only_spike else spike


def statistics(case: Case, ranks: list[Rank]) -> dict[int, list[bytes]]:
    """Each rank's newest steps, for as long as they also show those before the onset."""
    found, onset = dict(case.statistics), case.spikes[0].step
    for rank in ranks:
        if (own := next((each for each in case.spikes if each.id in rank.fault_steps), None)) is not None:
            found.setdefault(rank.identity.rank, rank.fault_steps[own.id])
        if case.spikes[0].spike.until <= (rank.latest.step or 0) < onset + RECENT_STEPS * 3 // 4:
            found[rank.identity.rank] = list(rank.steps)
    return found
