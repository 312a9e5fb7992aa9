from lastgood_daemon.incidents.attempt import Attempt
from lastgood_daemon.incidents.case import Case
from lastgood_daemon.incidents.orders import orders_for
from lastgood_daemon.incidents.ranks import Rank
from lastgood_daemon.incidents.stages import Stage
from lastgood_protos import v1
from tests.daemon.fakes import error, typed_report


def ended(attempt, number, ending):
    rank, made = Rank("user", v1.RankIdentity(rank=number, local_ranks=2)), typed_report(number, ending)
    rank.reports[made.id], rank.streams = made, 1
    attempt.ranks.append(rank)
    return rank


def test_a_culprit_whose_relay_is_late_keeps_its_evidence():
    attempt = Attempt("user", "run")
    victim = ended(attempt, 0, {"how": "terminated"})
    attempt.update(100)
    attempt.update(110)
    assert len(orders_for(attempt, victim).release) == 1

    culprit = ended(attempt, 1, error("class_target", on_device=True))
    assert list(orders_for(attempt, culprit).release) == []
    attempt.update(111)
    assert [case.assessment.rank for case in attempt.cases] == [1]
    assert list(orders_for(attempt, culprit).release) == []


def test_endings_join_the_bad_step_that_a_slow_relay_reports_after_them():
    attempt = Attempt("user", "run")
    ended(attempt, 0, {"how": "killed"})
    culprit = ended(attempt, 1, {"how": "exited"})
    culprit.reports.clear()
    attempt.update(100)
    attempt.update(110)
    (early,) = attempt.cases

    step = typed_report(1)
    ending = typed_report(1, error("non_finite"), continues=step.id)
    culprit.reports |= {step.id: step, ending.id: ending}
    attempt.update(111)
    (kept,) = (case for case in attempt.cases if not case.stage.is_dismissed)
    assert early.stage.is_dismissed and (kept.non_finite, kept.assessment.rank) == ([step], 1)
    assert attempt.case_of(ending) is kept


def test_a_loaders_error_is_not_filed_under_another_ranks_nan():
    attempt, step, unreadable = Attempt("user", "run"), typed_report(0), error("host_error")
    unreadable["error"]["in_loader"] = True
    ending = typed_report(0, {"how": "terminated"}, continues=step.id)
    ended(attempt, 0, {"how": "terminated"}).reports = {step.id: step, ending.id: ending}
    ended(attempt, 1, unreadable)
    attempt.update(100)
    attempt.update(110)
    found = {(case.assessment.family, case.assessment.rank) for case in attempt.cases}
    assert found == {("non_finite", 0), ("host_error", 1)}
    assert {case.assessment.family: case.incident([0, 1]).victims for case in attempt.cases} == {
        "non_finite": [],
        "host_error": [0],
    }


def test_a_move_that_comes_too_late_changes_nothing():
    case = Case("id", "user", 0.0)
    case.move(Stage.CLOSED, "the job was cancelled")
    case.move(Stage.CLOSED, "the replay was cancelled")
    case.move(Stage.REPLAYING)
    assert (case.stage, case.why_closed) == (Stage.CLOSED, "the job was cancelled")
    case.move(Stage.DISMISSED)
    case.move(Stage.STORED)
    assert case.stage is Stage.DISMISSED
