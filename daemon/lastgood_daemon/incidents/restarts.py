"""Makes one incident of a fault that ends one attempt of a job after the other."""

from lastgood.records.captures import Reporter
from lastgood.records.kinds import Family, Role
from lastgood_daemon.incidents.assessment import Assessment
from lastgood_daemon.incidents.attempt import Attempt
from lastgood_daemon.incidents.case import Case, Recurrence
from lastgood_daemon.incidents.stages import Stage

_SECONDS_APART = 1800  # of two faults that no sample ties together


def _recurrence(found: Assessment) -> Recurrence:
    return Recurrence(found.lead.time, {index for report in found.suspects for index in report.samples or ()})


def _kind(found: Assessment) -> object:
    """What two faults must have in common. An error on the device may be raised at any line."""
    error = found.error if found.error and found.family.is_replayed and not found.error.on_device else None
    return found.family, found.role == Role.VICTIM, error and (error.type, error.place and error.place.short)


def _is_fatal(found: Assessment) -> bool:
    drop = getattr(found.lead, "drop", None)
    goes_on = found.family == Family.LOSS_SPIKE or (drop is not None and drop.outcome != "stopped")
    return isinstance(found.lead, Reporter) and not goes_on


def _is_repeated_by(first: Case, later: Assessment) -> bool:
    if not (first.assessment and first.stage.is_open and _is_fatal(first.assessment)):
        return False
    own, again = _recurrence(first.assessment), _recurrence(later)
    if _kind(first.assessment) != _kind(later):
        return False
    if own.samples and again.samples:
        return not own.samples.isdisjoint(again.samples)
    is_soon = again.time - (own, *first.recurrences)[-1].time < _SECONDS_APART
    return is_soon and first.assessment.rank == later.rank


def join(case: Case, attempt: Attempt, job: list[Attempt]) -> None:
    """Counts the case in an earlier attempt's, if it is the same fault. `job` is all attempts on this node."""
    if not (attempt.restart and case.stage is Stage.GATHERING and case.assessment and _is_fatal(case.assessment)):
        return
    earlier = (other for each in job if each.restart < attempt.restart for other in each.cases)
    if first := next((other for other in earlier if _is_repeated_by(other, case.assessment)), None):
        first.recurrences.append(_recurrence(case.assessment))
        case.is_recurrence = True
        case.move(Stage.DISMISSED)
