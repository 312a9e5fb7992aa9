import pytest

from lastgood.records.captures import Finding, JobEnd
from lastgood.records.codec import from_json, to_json
from lastgood.records.conclusions import ReplayResult
from lastgood.records.kinds import Family, Role
from lastgood.records.summaries import Summary
from lastgood_daemon.incidents.assessment import assess
from lastgood_daemon.incidents.joining import join_nodes, join_ranks
from lastgood_daemon.incidents.replays import Replay, gpu_comparison, next_replay
from tests.daemon.fakes import PASSES, error, fails, typed_report

FAILED, CANCELLED = JobEnd(exit_code=1), JobEnd(exit_code=143, cancelled=True)
ASSERT, LOST, TIMEOUT = error("unknown_assert", on_device=True), error(peer_lost=True), error("collective_timeout")
TERMINATED, KILLED = {"how": "terminated"}, {"how": "killed"}


def weigh(endings, end=FAILED, non_finite=(), **changes):
    """Rank N ends 30 s after rank N - 1."""
    reports = [typed_report(rank, ending, time=30.0 * rank, **changes) for rank, ending in enumerate(endings)]
    found = assess(list(non_finite), reports, end)
    return found and (found.family, found.role, found.rank)


@pytest.mark.parametrize(
    ("endings", "expected"),
    [
        ([LOST, ASSERT], ("unknown_assert", "culprit", 1)),
        ([ASSERT, KILLED], ("unknown_assert", "culprit", 0)),
        ([TIMEOUT, {"how": "fatal_signal"}], ("collective_timeout", "suspect", 1)),
        ([{"how": "fatal_signal"}, LOST], ("crash", "culprit", 0)),
        ([error("out_of_memory"), TERMINATED], ("out_of_memory", "culprit", 0)),
        ([{"how": "out_of_memory"}, KILLED], ("out_of_memory", "culprit", 0)),
        ([KILLED, LOST], ("killed", "culprit", 0)),
        ([LOST, KILLED], ("killed", "culprit", 1)),
    ],
)
def test_the_culprit_is_told_from_its_victims(endings, expected):
    assert weigh(endings) == expected


@pytest.mark.parametrize(
    ("endings", "end"),
    [
        ([{"how": "exited"}] * 2, JobEnd(exit_code=0)),
        ([error(), LOST], FAILED),
        ([error(), KILLED], FAILED),
        ([error(), TIMEOUT], FAILED),
        ([error(how="interrupted"), LOST], FAILED),
        ([TERMINATED, KILLED], FAILED),
        ([KILLED, KILLED], CANCELLED),
        ([TERMINATED, LOST], CANCELLED),
    ],
)
def test_bugs_interrupts_and_cancelled_jobs_make_no_incident(endings, end):
    assert weigh(endings, end) is None


def test_a_node_whose_ranks_all_wait_for_another_holds_only_victims():
    assert weigh([LOST, LOST], world_size=4) == ("peer_lost", "victim", None)
    assert weigh([TIMEOUT, TIMEOUT], world_size=4) == ("collective_timeout", "victim", None)


def test_the_output_names_an_assert_that_the_error_does_not():
    end = JobEnd(exit_code=1, finding=Finding(family=Family.INDEX_RANGE, is_assert=True, rank=1))
    assert weigh([ASSERT, ASSERT], end) == ("index_range", "culprit", 1)


def test_only_a_ranks_own_loss_points_at_it():
    gradients = [typed_report(rank, what="gradient") for rank in (0, 1)]
    assert weigh([], non_finite=gradients) == ("non_finite", "suspect", None)
    assert weigh([], non_finite=[gradients[0], typed_report(1)]) == ("non_finite", "culprit", 1)


def typed(result):
    return from_json(ReplayResult, result, "the result")


def play(results, doubted=()):
    suspects, done = [typed_report(rank, gpu_uuid=f"GPU-{rank}") for rank in (0, 1)], []
    while replay := next_replay(suspects, done, ["GPU-0", "GPU-1"], set(doubted)):
        done.append((replay, typed(results(replay))))
    return [(replay.report.rank, replay.gpu, replay.rerun) for replay, _ in done], to_json(gpu_comparison(done))


def test_replays_stop_at_the_first_suspect_that_fails():
    assert play(lambda _: fails()) == ([(0, "GPU-0", False)], None)


def test_a_fault_that_does_not_reproduce_gets_each_suspect_a_rerun_and_a_second_gpu():
    order, comparison = play(lambda _: PASSES)
    assert order == [(0, "GPU-0", False), (1, "GPU-1", False), (0, "GPU-0", True), (0, "GPU-1", False)]
    assert comparison == {"gpu": "GPU-1", "verdict": "not_reproduced", "fails_only_on_own_gpu": False}


def test_a_doubted_gpu_is_never_the_second_one():
    assert play(lambda _: fails(), doubted=["GPU-0", "GPU-1"]) == ([(0, "GPU-0", False)], None)


def test_a_second_gpu_that_could_not_replay_shows_nothing():
    own = typed_report(gpu_uuid="GPU-0")
    done = [(Replay(own, "GPU-0"), fails()), (Replay(own, "GPU-1", second_gpu=True), {"verdict": "not_replayed"})]
    assert not gpu_comparison([(replay, typed(result)) for replay, result in done]).fails_only_on_own_gpu


def test_nodes_merge_by_job_restart_and_time():
    def entry(name, host, time, role=Role.VICTIM, restart=0):
        return Summary(id=name, host=host, time=time, role=role, restart=restart, job="j", verdict="pending"), None

    entries = [
        entry("a", "x", 0),
        entry("b", "y", 5, Role.CULPRIT),
        entry("c", "z", 9, restart=1),
        entry("d", "z", 9000),
    ]
    assert [(e.summary.id, len(e.nodes)) for e in join_nodes(entries)] == [("d", 1), ("c", 1), ("b", 2)]


def test_sealed_reports_join_by_attempt_step_and_what_an_ending_continues():
    first, peer, later = typed_report(0), typed_report(1, step=21), typed_report(0, step=500)
    ending, stranger = typed_report(0, KILLED, continues=later.id), typed_report(1, attempt="b")
    assert join_ranks([ending, first, peer, later, stranger]) == [[first, peer], [later, ending], [stranger]]


@pytest.mark.parametrize(
    ("step", "updates", "outcome", "groups"),
    [(4, 0, "dropped", 1), (6, 1, "dropped", 1), (7, 2, "dropped", 2), (4, 1, "evaluation", 2)],
)
def test_a_dropped_gradient_joins_a_peers_dropped_loss_of_the_same_update_only(step, updates, outcome, groups):
    of_loss = {"family": "non_finite", "cause": "loss", "outcome": outcome}
    loss = typed_report(1, step=4, updates=1, what="loss", drop=of_loss)
    gradient = typed_report(0, step=step, updates=updates, what="gradient", drop={"family": "non_finite", "cause": "g"})
    assert len(join_ranks([loss, gradient])) == len(join_ranks([gradient, loss])) == groups
