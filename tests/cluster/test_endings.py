"""How jobs end under NCCL and the launchers, from their logs and the ranks' reports."""

import pytest

from lastgood.faults.logs.scanner import LogScanner
from lastgood.records.captures import JobEnd
from lastgood.system import slurm
from lastgood_daemon.incidents.assessment import assess
from tests.cluster.nccl import last_words
from tests.daemon.fakes import error, typed_report

ABORTED, SEGFAULT = ({"how": "fatal_signal", "signal": name} for name in ("Aborted", "Segmentation fault"))
KILLED, TERMINATED = {"how": "killed"}, {"how": "terminated"}
PEER_MEMORY = error("hardware", on_device=True)
PEER_MEMORY["error"]["message"] = "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
SIGNALLED = "torch.distributed.elastic.multiprocessing.api.SignalException: Process 41 got signal: 15\n"
TOLD = "[rank1]:[E1230 ProcessGroupNCCL.cpp:1858] Received a dump signal due to a collective timeout from rank 0\n"


def finding(log):
    scanner = LogScanner()
    scanner.feed(log.encode())
    return scanner.finding()


def weigh(endings, log, world_size=4, apart=2.0, **changes):
    reports = [
        typed_report(rank, ending, time=apart * rank, world_size=world_size, **changes)
        for rank, ending in enumerate(endings)
    ]
    found = assess([], reports, JobEnd() if log is None else JobEnd(exit_code=1, finding=finding(log)))
    return found and (found.family, found.role, found.rank, [report.rank for report in found.suspects])


@pytest.mark.parametrize(
    ("endings", "log", "expected"),
    [
        ([ABORTED] * 2, last_words(0, "lost") + last_words(1, "lost"), ("peer_lost", "victim", None, [])),
        ([ABORTED, TERMINATED], last_words(0, "lost"), ("peer_lost", "victim", None, [])),
        ([ABORTED, KILLED], last_words(0, "lost"), ("peer_lost", "victim", None, [])),
        ([ABORTED] * 2, last_words(0, "timeout") + TOLD, ("collective_timeout", "victim", None, [])),
        ([ABORTED, KILLED], last_words(0, "timeout"), ("collective_timeout", "victim", None, [])),
        ([ABORTED] * 2, last_words(0, "lost") + last_words(1, "assert"), ("unknown_assert", "culprit", 1, [1])),
        ([ABORTED, SEGFAULT], last_words(0, "lost"), ("crash", "culprit", 1, [1])),
        ([SEGFAULT, ABORTED], last_words(1, "timeout"), ("crash", "culprit", 0, [0])),
        ([ABORTED, TERMINATED], "free(): invalid pointer\n", ("crash", "culprit", 0, [0])),
        ([ABORTED, TERMINATED], None, ("crash", "suspect", 0, [0])),
        ([KILLED, ABORTED], None, ("killed", "culprit", 0, [])),
        ([error("out_of_memory"), PEER_MEMORY], "", ("out_of_memory", "culprit", 0, [0])),
        ([PEER_MEMORY, error("out_of_memory")], "", ("out_of_memory", "culprit", 1, [1, 0])),
        ([{"how": "out_of_memory"}, ABORTED], last_words(1, "peer memory"), ("out_of_memory", "culprit", 0, [0])),
        ([error(), PEER_MEMORY], "", None),
        ([PEER_MEMORY, TERMINATED], "", ("hardware", "suspect", 0, [0])),
        ([KILLED, KILLED], SIGNALLED, None),
        ([KILLED, ABORTED], SIGNALLED + last_words(1, "lost"), None),
    ],
)
def test_only_a_rank_that_failed_by_itself_is_a_culprit(endings, log, expected):
    assert weigh(endings, log) == expected


def test_a_launcher_that_does_not_count_its_ranks_still_has_victims():
    log = last_words(0, "lost") + last_words(1, "lost")
    assert weigh([ABORTED] * 2, log, local_ranks=None)[:2] == ("peer_lost", "victim")


def test_a_victims_log_names_no_culprit():
    summary = "Root Cause (first observed failure):\n  rank : 3 (local_rank: 1)\n  exitcode : -6 (pid: 7)\n"
    found = finding(last_words(3, "lost") + summary)
    assert (found.family, found.rank) == ("peer_lost", None)


def test_a_log_puts_running_out_of_memory_before_a_peers_bad_access():
    log = (
        last_words(0, "peer memory") + "[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n"
    )
    assert (finding(log).family, finding(log).rank) == ("out_of_memory", 1)


def non_finite(*reports, world_size=4):
    typed = [
        typed_report(rank, **{"what": "gradient", "world_size": world_size, **report})
        for rank, report in enumerate(reports)
    ]
    found = assess(typed, [], JobEnd())
    return found.role, found.rank, [report.rank for report in found.suspects]


OWN, PEER, MIXED = ({"came_from": whose} for whose in ("own", "peer", "mixed"))


def test_the_tap_names_the_rank_and_clears_the_others():
    assert non_finite(PEER, OWN) == ("culprit", 1, [1])
    assert non_finite(PEER, PEER) == ("victim", None, [])
    assert non_finite(PEER, PEER, world_size=2) == ("suspect", None, [0, 1])
    assert non_finite(OWN, OWN) == ("suspect", None, [0, 1])
    assert non_finite(MIXED, PEER) == ("suspect", None, [0])
    assert non_finite(MIXED, PEER, world_size=2) == ("culprit", 0, [0])


def test_a_loss_does_not_point_at_a_rank_that_computed_with_its_peers_values():
    assert non_finite({**MIXED, "what": "loss"})[0] == "suspect"
    assert non_finite({**OWN, "step": 9}, {**PEER, "what": "loss", "step": 2})[:2] == ("culprit", 0)


def test_a_rank_whose_weights_a_peer_has_spoiled_is_no_culprit():
    assert non_finite({**PEER, "updates": 4}, {**OWN, "what": "loss", "step": 6, "updates": 5})[0] == "victim"


@pytest.mark.parametrize(("node", "expected"), [("0", 8), ("2", 8), ("3", 4), ("4", 1), ("5", None)])
def test_slurms_list_of_tasks(node, expected):
    variables = {
        "SLURM_STEP_TASKS_PER_NODE": "8(x3),4,1",
        "SLURM_NODEID": node,
        "SLURM_JOB_ID": "7/..",
        "SLURM_STEP_ID": "0",
    }
    assert slurm.tasks_here(variables) == expected
    assert slurm.shared_step(variables) == (f"slurm-7.0.{node}" if (expected or 0) > 1 else None)
