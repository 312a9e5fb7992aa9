"""What the daemon wants of one rank's relay now."""

from typing import Any

from lastgood.records.captures import EndingReport, StallReport
from lastgood.records.kinds import Exit
from lastgood_daemon.incidents.attempt import Attempt
from lastgood_daemon.incidents.ranks import Rank
from lastgood_protos import v1


def orders_for(attempt: Attempt, rank: Rank) -> Any:
    orders = v1.Orders()
    for fault_id, report in rank.reports.items():
        case = attempt.case_of(report)
        if case is None:
            is_over = isinstance(report, StallReport) and (report.step <= rank.state.steps_begun or not rank.is_alive)
            if is_over or (isinstance(report, EndingReport) and _is_harmless(attempt, report)):
                orders.release.append(fault_id)
        elif case.stage.is_done:
            orders.release.append(fault_id)
        elif case.publication.version:
            orders.incident_ids[fault_id] = case.id
            if case.lacks_capture and case.wanted_capture == fault_id:
                orders.upload.append(fault_id)
            if case.early_report and (leader := case.replays.leader) and leader[0].report.id == fault_id:
                orders.early_reports[case.id] = case.early_report
            if (running := case.replays.running) and running.replay.report.id == fault_id:
                orders.replay.CopyFrom(running.order)
    return orders


def _is_harmless(attempt: Attempt, report: EndingReport) -> bool:
    """Endings stay until they are all known to make no incident, as a restarted daemon needs to hear them again."""
    plain = report.ending.how == Exit.EXITED and not report.continues
    return plain or report.id in attempt.weighed
