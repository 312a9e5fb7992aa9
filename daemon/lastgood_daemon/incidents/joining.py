"""Which reports tell of the same fault: those of one node's ranks, and those of one job's nodes. Pure functions."""

import math
from collections.abc import Iterable

from lastgood.records.captures import EndingReport, FaultReport, NonFiniteReport, SpikeReport, StallReport
from lastgood.records.kinds import Family, Role, Verdict
from lastgood.records.summaries import ListEntry, Node, Summary

_RANKS_STEPS_APART, _RANKS_SECONDS_APART = 16, 30
_NODES_SECONDS_APART = 1800  # a victim may wait for a collective's timeout
_GRAVITY = {role: place for place, role in enumerate(Role)}

Sighted = tuple[Summary, str | None]  # with the daemon that has it


def _share_a_nan(one: NonFiniteReport, other: NonFiniteReport) -> bool:
    """Where a script reduces gradients by hand, one rank's bad loss is its peers' bad gradient in the same update."""
    are_alike = all(each.what and each.drop and each.drop.outcome != "evaluation" for each in (one, other))
    return are_alike and (one.step == other.step or 0 < one.updates == other.updates)


def is_same_spike(report: SpikeReport, other: SpikeReport) -> bool:
    return report.rank != other.rank and abs(report.step - other.step) <= 2 * _RANKS_STEPS_APART


def _is_same_fault(report: FaultReport, other: FaultReport) -> bool:
    if isinstance(report, SpikeReport) and isinstance(other, SpikeReport):
        return is_same_spike(report, other)
    if isinstance(report, StallReport | SpikeReport) or isinstance(other, StallReport | SpikeReport):
        return False
    if isinstance(report, EndingReport):
        return isinstance(other, EndingReport) or report.continues == other.id
    if isinstance(other, NonFiniteReport) and (report.drop or other.drop):
        return report.drop == other.drop or _share_a_nan(report, other)  # repeats join, of any rank and step
    return abs(report.step - other.step) <= _RANKS_STEPS_APART


def joins(report: NonFiniteReport, group: list[NonFiniteReport]) -> bool:
    """Whether a new report belongs to this group. A rank's second report is another fault."""
    if not group or any(other.rank == report.rank for other in group):
        return False
    is_near = abs(report.time - group[0].time) <= _RANKS_SECONDS_APART and not (report.drop or group[0].drop)
    return _is_same_fault(report, group[0]) or is_near


def follow_from(endings: list[EndingReport], group: list[NonFiniteReport]) -> bool:
    """Whether the ranks ended of this NaN. Not if the loader of a rank that saw none has failed, and ended the rest."""
    if any((error := report.ending.error) and error.in_loader and not report.continues for report in endings):
        return False
    return any(_is_same_fault(ending, report) for ending in endings for report in group)


def join_ranks(reports: Iterable[FaultReport]) -> list[list[FaultReport]]:
    """Sorts the reports of any number of attempts into one group for each fault."""
    groups: list[list[FaultReport]] = []
    for report in sorted(reports, key=lambda report: isinstance(report, EndingReport)):
        of_attempt = (group for group in groups if group[0].attempt == report.attempt)
        group = next((group for group in of_attempt if any(_is_same_fault(report, other) for other in group)), None)
        if group is None:
            groups.append(group := [])
        group.append(report)
    return groups


def join_nodes(sighted: Iterable[Sighted]) -> list[ListEntry]:
    """One entry for each failure, newest first."""
    groups: list[list[Sighted]] = []
    latest: dict[tuple[str, int | None], list[Sighted]] = {}
    for summary, daemon in sorted({pair[0].id: pair for pair in sighted}.values(), key=lambda pair: pair[0].time):
        group = latest.get((summary.job, summary.restart))
        if (
            not group
            or summary.time - group[0][0].time > _NODES_SECONDS_APART
            or any(_is_same_node((summary, daemon), other) for other in group)
        ):
            group = latest[summary.job, summary.restart] = []
            groups.append(group)
        group.append((summary, daemon))
    return [_entry(group) for group in reversed(groups)]


def _is_same_node(one: Sighted, other: Sighted) -> bool:
    """Containers and tests give several nodes one host name."""
    firsts = one[0].first_rank, other[0].first_rank
    return (one[0].host, one[1]) == (other[0].host, other[1]) and (None in firsts or firsts[0] == firsts[1])


def _likeliest_first(summary: Summary) -> tuple[bool, int, float, float]:
    """A NaN reaches the other nodes a step later, and an error some seconds later."""
    step = summary.step if summary.family in (Family.NON_FINITE, Family.LOSS_SPIKE) and summary.step else math.inf
    return summary.verdict != Verdict.REPRODUCED, _GRAVITY[summary.role], step, summary.time


def _entry(group: list[Sighted]) -> ListEntry:
    nodes = [Node(id=summary.id, host=summary.host, daemon=daemon, role=summary.role) for summary, daemon in group]
    lead, daemon = min(group, key=lambda pair: _likeliest_first(pair[0]))
    return ListEntry(summary=lead, daemon=daemon, nodes=nodes)


def named(entries: list[ListEntry], wanted: str) -> list[tuple[Node, ListEntry]]:
    """The entries that a name means. `last` is the newest failure's leading node; anything else ends an id."""
    if wanted == "last":
        entries, wanted = entries[:1], entries[0].summary.id if entries else ""
    return [(node, entry) for entry in entries for node in entry.nodes if len(wanted) >= 4 and node.id.endswith(wanted)]
