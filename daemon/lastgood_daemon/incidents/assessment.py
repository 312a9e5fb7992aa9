"""Tells the culprit from its victims, from the reports of one attempt's local ranks."""

from dataclasses import dataclass, field

from lastgood.records.captures import (
    EndingReport,
    ErrorReport,
    FaultReport,
    JobEnd,
    NonFiniteReport,
    SpikeReport,
    StallReport,
)
from lastgood.records.kinds import CameFrom, Exit, Family, NonFinite, Role
from lastgood.records.positions import Position, departure
from lastgood_daemon.incidents.deaths import Death, read_deaths, was_cancelled

_OWN = (NonFinite.LOSS, None)  # a rank's own loss, or its own guard


@dataclass(kw_only=True)
class Circumstances:
    """Stands in for a report where no relay made one."""

    time: float
    job: str
    host: str
    restart: int = 0
    world_size: int | None = None
    epoch: int | None = None
    step: int | None = None
    gpu_uuid: str | None = None


@dataclass(kw_only=True)
class StalledRank(Circumstances):
    rank: int
    world_size: int
    step: int
    stack: str
    in_pass: bool
    position: Position
    report: StallReport | None = None


@dataclass(frozen=True)
class Assessment:
    family: Family
    role: Role
    lead: FaultReport | Circumstances  # what the incident is told from
    rank: int | None  # without a replay
    suspects: list[FaultReport] = field(default_factory=list)  # to replay, likeliest first
    failed: list[int] = field(default_factory=list)  # ranks with an error of their own
    error: ErrorReport | None = None
    reason: str | None = None  # why there is nothing to replay
    positions: list[Position] = field(default_factory=list)  # where the job hung


def likeliest_first(report: NonFiniteReport) -> tuple[int, bool, int, bool, bool, bool, int]:
    """A sort key for suspects: by the tap, or else by batch and loss. The all-reduce gives all the same gradient."""
    is_peers, is_own = report.came_from == CameFrom.PEER, report.came_from == CameFrom.OWN
    return report.updates, is_peers, report.step, not is_own, not report.bad_input, report.what not in _OWN, report.rank


def assess(
    non_finite: list[NonFiniteReport], endings: list[EndingReport], end: JobEnd, ranks_seen: int = 0
) -> Assessment | None:
    """Assesses the reports of one fault. None if nothing happened that is lastgood's business."""
    reports: list[FaultReport] = [*non_finite, *endings]
    ranks_seen = max(ranks_seen, len({report.rank for report in reports}))
    all_here = all(report.world_size <= (report.local_ranks or ranks_seen) for report in reports)
    deaths = read_deaths(endings, end, all_here)
    own = [death for death in deaths if death.family not in (None, Family.COLLECTIVE_TIMEOUT, Family.HOST_ERROR)]
    in_output = end.finding.rank if end.finding else None
    own.sort(
        key=lambda one: (
            one.is_doubtful,
            not one.is_replayed,
            one.report.rank != in_output,
            one.report.step,
            one.report.rank,
        )
    )
    if non_finite:
        return _assess_non_finite(sorted(non_finite, key=likeliest_first), endings, own, all_here)
    if own:
        return _assess_own(own)
    if raised := [death.report for death in deaths if death.family == Family.HOST_ERROR]:
        lead = min(raised, key=lambda report: report.time)  # one replay tells if it is an ordinary bug
        ranks = sorted(report.rank for report in raised)
        return Assessment(Family.HOST_ERROR, Role.CULPRIT, lead, lead.rank, [lead], ranks, lead.ending.error)
    return None if was_cancelled(end) else _assess_victims(deaths, all_here)


def _assess_own(own: list[Death]) -> Assessment:
    lead, family = own[0].report, own[0].family
    assert family
    failed = [death.report for death in own if death.is_replayed or death.family == family]
    suspects: list[FaultReport] = [report for report in failed if report.captured and family.is_replayed]
    reason = lead.problem or "a replay of one step cannot show this kind of fault"
    role = Role.SUSPECT if own[0].is_doubtful else Role.CULPRIT
    return Assessment(
        family, role, lead, lead.rank, suspects, sorted(r.rank for r in failed), lead.ending.error, reason
    )


def _points_at_lead(reports: list[NonFiniteReport], all_here: bool) -> bool:
    lead, others = reports[0], reports[1:]
    if any(likeliest_first(other)[:-1] == likeliest_first(lead)[:-1] for other in others):
        return False
    if lead.came_from == CameFrom.MIXED and not others:  # its loss may hold another rank's NaN
        return lead.bad_input
    is_the_last_one = all_here and len(reports) == lead.world_size
    is_the_last_one &= all(other.came_from == CameFrom.PEER for other in others)
    is_own = lead.came_from == CameFrom.OWN or lead.bad_input or lead.what in _OWN or is_the_last_one
    return is_own and lead.came_from != CameFrom.PEER


def _assess_non_finite(
    reports: list[NonFiniteReport], endings: list[EndingReport], own: list[Death], all_here: bool
) -> Assessment:
    lead, replayed = reports[0], [death for death in own if death.is_replayed]
    error, family = (own[0].report.ending.error, own[0].family) if own and own[0].is_replayed else (None, None)
    if lead.drop:
        error, family = lead.error or error, lead.drop.family
    family = family or Family.NON_FINITE
    if lead.came_from == CameFrom.PEER and not all_here:
        reason = "its ranks sent finite values only, so the NaN came from another node"
        return Assessment(family, Role.VICTIM, lead, None, error=error, reason=reason)
    points_at_lead = lead.world_size == 1 or _points_at_lead(reports, all_here)
    fuller: dict[str | None, FaultReport] = {report.continues: report for report in endings if report.captured}
    cleared = [report for report in reports if report.came_from == CameFrom.PEER != lead.came_from]
    suspects = [fuller.get(report.id, report) for report in reports if report not in cleared]
    suspects += [death.report for death in replayed if death.report not in suspects]
    role, rank = (Role.CULPRIT, lead.rank) if points_at_lead else (Role.SUSPECT, None)
    captured = [report for report in suspects if report.captured]
    return Assessment(family, role, lead, rank, captured, error=error, reason=lead.problem)


def _assess_victims(deaths: list[Death], all_here: bool) -> Assessment | None:
    timed_out = [death.report for death in deaths if death.family == Family.COLLECTIVE_TIMEOUT]
    lost = [death.report for death in deaths if death.lost_peer]
    others = [death.report for death in deaths if death.report not in (*timed_out, *lost)]
    if not (timed_out or lost) or any(report.ending.how in (Exit.ERROR, Exit.INTERRUPTED) for report in others):
        return None
    lead = min(timed_out or lost, key=lambda report: report.time)
    positions = [death.report.position for death in deaths if death.report.position]
    holders = left.ranks if (left := departure(positions)) else []
    if timed_out and not holders:
        holders = [report.rank for report in others if report.steps_begun < lead.steps_begun or all_here]
    if all_here and not (timed_out or holders):
        return None
    family = Family.COLLECTIVE_TIMEOUT if timed_out else Family.PEER_LOST
    role = Role.SUSPECT if holders or all_here else Role.VICTIM
    rank = holders[0] if len(holders) == 1 else None
    own = next((death.report for death in deaths if death.report.rank == rank), lead)
    error, reason = own.ending.error or lead.ending.error, "no rank on this node failed by itself"
    lead = own
    return Assessment(
        family, role, lead, rank, error=error, reason=reason, positions=positions if timed_out or holders else []
    )


def first_to_rise(report: SpikeReport) -> tuple[int, float]:
    """A sort key. All ranks get the same large gradient, but only one has the batch with the high loss."""
    return report.step, report.spike.limit - report.spike.first


def assess_spike(lead: SpikeReport) -> Assessment:
    role = Role.CULPRIT if lead.world_size == 1 else Role.SUSPECT
    return Assessment(Family.LOSS_SPIKE, role, lead, lead.rank, [lead] if lead.captured else [], reason=lead.problem)


def assess_stall(ranks: list[StalledRank]) -> Assessment | None:
    """The rank that waits for nobody holds the others up. Failing that, the one that has begun the fewest steps."""
    positions = [rank.position for rank in ranks]
    holders = [rank for rank in ranks if not rank.position.waits_in]
    if len(holders) == len(ranks) and not any(rank.in_pass or rank.position.fetching for rank in ranks):
        return None  # training is over, and the script does something else
    steps = [rank.step for rank in ranks]
    left = departure(positions)
    holders = holders or [rank for rank in ranks if left and rank.rank in left.ranks]
    holders = holders or [rank for rank in ranks if rank.step == min(steps) < max(steps)]
    lead = (holders or ranks)[0]
    is_elsewhere = not holders and len(ranks) < lead.world_size
    role = Role.CULPRIT if len(holders) == 1 else Role.VICTIM if is_elsewhere else Role.SUSPECT
    rank = lead.rank if len(holders) == 1 or len(ranks) == lead.world_size == 1 else None
    hung = (each.report for each in holders if each.report)
    suspects: list[FaultReport] = [report for report in hung if report.captured and report.replays_beside_job]
    reason = "it waits for a replay of its data loader" if suspects else "a replay of one rank cannot show this stall"
    return Assessment(Family.STALL, role, lead, rank, suspects[:1], reason=reason, positions=positions)


def assess_log(lead: Circumstances, end: JobEnd) -> Assessment | None:
    """Assesses an assert that no rank's hook saw, such as one before the first step."""
    if not (end.finding and end.finding.is_assert) or end.cancelled or not end.exit_code:
        return None
    reason = "no step was recorded around the fault"
    return Assessment(end.finding.family, Role.CULPRIT, lead, end.finding.rank, reason=reason)
