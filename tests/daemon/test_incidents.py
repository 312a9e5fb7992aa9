import threading
import time

import pytest

from lastgood import state
from lastgood.records.codec import from_json
from lastgood.records.incidents import Incident
from lastgood.settings import Settings
from lastgood_daemon.readers.local import LocalReader
from lastgood_daemon.report.text import render
from lastgood_daemon.store.assembly import BundleParts
from tests.archive import stored as ready_made
from tests.daemon.fakes import PASSES, FakeRank, Node, capture, error, fails, listed, report
from tests.support.jobs import wait_for
from tests.support.nvml import FakeNvml

ID = "20260101-000000-abcdef"
ASSERT = error("class_target", on_device=True)


def test_one_incident_names_the_culprit_and_only_it_replays(node):
    job = node.job(gpus=[""] * 4)
    job.die(ASSERT, rank=2)
    (found,) = job.end()
    assert (found["rank"], found["victims"], found["verdict"], found["final"]) == (2, [0, 1, 3], "reproduced", True)
    assert [len(rank.replays) for rank in job.ranks] == [0, 0, 1, 0]
    assert [len(rank.obey().release) for rank in job.ranks] == [1] * 4


def test_a_replay_turns_a_suspect_into_the_culprit_in_the_alert_too(node):
    job = node.job()
    job.ranks[0].on_replay = lambda _: PASSES
    for rank in job.ranks:
        rank.fault(what="gradient")
    raised = job.until(lambda: node.metric("incident_timestamp_seconds"))
    assert list(raised) == [(node.address, "non_finite", "train", "suspect")]
    job.die({"how": "exited"})
    (found,) = job.end(exit_code=0)
    assert (found["rank"], found["replay"]["tried_ranks"]) == (1, [0, 1])
    assert node.metric("incident_timestamp_seconds") == {
        (node.address, "non_finite", "train", "culprit"): max(raised.values()) + 0.001
    }


def test_an_index_error_in_plain_python_pages_nobody(node):
    job = node.job()
    job.ranks[0].on_replay = lambda _: fails("index_range", diagnosis={"no_violation": True})
    job.die(error("index_range"))
    assert (job.end(), listed(node.stub)) == ([], [])
    assert node.metric("incident_timestamp_seconds") == {}


@pytest.mark.parametrize("how", [{"exit_code": 0}, {"cancelled": True}])
def test_a_killed_attempt_stays_an_incident_however_the_restarted_job_ends(node, how):
    job = node.job(gpus=[""])
    job.die({"how": "killed"})
    job.ranks.append(FakeRank(node.stub, node.folder, run=job.run, attempt="second", restart=1, world_size=1))
    job.die({"how": "killed"}, rank=1)
    assert [found["family"] for found in job.end(**how)] == ["killed"]


def test_a_cancelled_job_is_not_replayed(node):
    job = node.job()
    job.die(ASSERT)
    (found,) = job.end(cancelled=True)
    assert (found["verdict"], found["replay"]["reason"]) == ("not_replayed", "the job was cancelled")


@pytest.mark.parametrize(
    ("ending", "family", "words"),
    [
        (error("out_of_memory"), "out_of_memory", "RuntimeError: it broke"),
        ({"how": "out_of_memory"}, "out_of_memory", "the kernel's out-of-memory killer"),
        ({"how": "killed"}, "killed", "SIGKILL"),
    ],
)
def test_out_of_memory_a_kernel_kill_and_a_kill_are_told_apart(node, ending, family, words):
    job = node.job()
    job.die(ending)
    (found,) = job.end()
    assert (found["family"], found["verdict"]) == (family, "not_replayed" if family == "killed" else "reproduced")
    assert words in render(from_json(Incident, found | {"failure": None}, "the incident"), [])


def test_a_node_that_waits_for_another_alerts_only_once_it_gives_up(node):
    job = node.job(world_size=4)
    for rank in job.ranks:
        rank.state.stalled, rank.state.stack = True, '  File "/torch/distributed/c10d.py", line 9 in barrier'
    (stall,) = job.until(lambda: listed(node.stub))
    assert (stall["family"], stall["role"], node.metric("incident_timestamp_seconds")) == ("stall", "victim", {})
    job.die(error("collective_timeout"))
    job.end()
    assert list(node.metric("incident_timestamp_seconds")) == [(node.address, "collective_timeout", "train", "victim")]


@pytest.fixture
def gpu_node(tmp_path):
    with FakeNvml(tmp_path / "nvml").loaded() as nvml, Node(tmp_path) as node:
        yield node, nvml


@pytest.mark.parametrize(
    ("harm", "origin", "replayed_on"),
    [
        (lambda nvml: nvml.xid(0, 48), "hardware", [0, 1]),
        (lambda nvml: nvml.set(0, ecc_uncorrected=2), "hardware", [0, 1]),
        (lambda nvml: nvml.lose(0), "hardware", [0, 1]),
        (lambda nvml: nvml.xid(0, 43), "unknown", [0]),
        (lambda nvml: nvml.xid(1, 48), "unknown", [0]),
    ],
    ids=["hardware Xid", "ECC", "lost", "application Xid", "another rank's GPU"],
)
def test_only_a_fault_of_the_ranks_own_gpu_gives_origin_hardware(gpu_node, harm, origin, replayed_on):
    node, nvml = gpu_node
    job = node.job(gpus=nvml.uuids)
    harm(nvml)
    job.die(ASSERT)
    (found,) = job.end()
    assert (found["origin"], "Drain node" in " ".join(found["advice"])) == (origin, origin == "hardware")
    assert [order.gpu_uuid for order in job.ranks[0].replays] == [nvml.uuids[gpu] for gpu in replayed_on]
    telemetry = node.daemon.store.open(found["id"], None).document("gpu.json")
    assert [gpu["samples"][0]["temperature"] for gpu in telemetry["gpus"]] == [61, 61]


def test_a_step_that_passes_on_a_second_gpu_blames_the_first(gpu_node):
    node, nvml = gpu_node
    job = node.job(gpus=nvml.uuids)
    job.ranks[0].on_replay = lambda order: fails() if order.gpu_uuid == nvml.uuids[0] else PASSES
    nvml.xid(0, 144)
    job.die(ASSERT)
    (found,) = job.end()
    assert (found["origin"], found["hardware"]["failed"]) == ("hardware", False)
    assert found["hardware"]["second_gpu"] == {
        "gpu": nvml.uuids[1],
        "verdict": "not_reproduced",
        "fails_only_on_own_gpu": True,
    }


def test_a_gpu_that_fails_long_after_a_fault_is_not_its_origin(gpu_node):
    node, nvml = gpu_node
    job = node.job(gpus=nvml.uuids[:1])
    job.ranks[0].fault()
    job.until(lambda: listed(node.stub))
    (attempt,) = node.daemon.coordinator.attempts.values()
    attempt.cases[0].opened -= 3600
    nvml.xid(0, 48)
    node.daemon.gpus.refresh(30)
    job.die({"how": "exited"})
    assert [found["origin"] for found in job.end()] == ["unknown"]


def test_no_replay_starts_beside_a_live_rank(node):
    node.job("neighbour", gpus=["GPU-a"])
    found = node.failed_job(gpus=["GPU-a"])
    assert (found["verdict"], found["replay"]["reason"]) == ("not_replayed", "another rank is using its GPU")


def test_a_rank_does_not_keep_its_own_replay_off_its_gpu(node):
    job = node.job(gpus=["GPU-a"])
    job.die(ASSERT)
    job.ranks[0].state.alive = True  # as its relay read it just before the ending was sealed
    (found,) = job.end()
    assert (found["verdict"], [order.gpu_uuid for order in job.ranks[0].replays]) == ("reproduced", ["GPU-a"])


def test_a_replay_gives_way_to_a_rank_that_starts_on_its_gpu(node):
    job = node.job(gpus=["GPU-a"])
    job.ranks[0].on_replay = lambda _: node.job("next", gpus=["GPU-a"]) and None
    job.die(ASSERT)
    (found,) = job.end()
    assert (found["verdict"], found["replay"]["reason"]) == ("not_replayed", "another rank started on its GPU")


def test_64_ranks_that_fail_at_once_lose_no_incident(node):
    jobs = [node.job(f"job-{number}", gpus=[""] * 8) for number in range(8)]
    for number, job in enumerate(jobs):
        job.die(ASSERT, rank=number)
    assert [[found["rank"] for found in job.end()] for job in jobs] == [[number] for number in range(8)]


def test_batches_that_a_dead_relay_never_sent_are_found_on_the_node(node):
    (rank,) = node.job(gpus=[""]).ranks
    rank.fault()
    (stored,) = wait_for(lambda: rank.send() and listed(node.stub), "the incident")
    sealed = capture(state.captures(node.state), {"id": stored["id"], "report": report(id=stored["id"])}, b"rows")
    sealed.folder.rename(sealed.folder.with_name(stored["id"]))
    source = LocalReader(Settings(state_dir=node.state))
    assert [entry.id for entry in source.summaries()] == [stored["id"]]
    assert any(name.startswith("batches/") for name in source.open(stored["id"]).files)


def test_a_slow_disk_holds_up_no_relay_while_an_id_is_chosen(node, monkeypatch):
    asked, released, record = threading.Event(), threading.Event(), node.daemon.store.record

    def slow_record(name):
        asked.set()
        released.wait(60)
        return record(name)

    monkeypatch.setattr(node.daemon.store, "record", slow_record)
    (rank,) = node.job(gpus=[""]).ranks
    rank.fault(id=ID)
    try:
        assert asked.wait(30)
        assert node.daemon.coordinator.lock.acquire(timeout=5)
        node.daemon.coordinator.lock.release()
    finally:
        released.set()
    assert [entry["id"] for entry in wait_for(lambda: listed(node.stub), "the incident")] == [ID]


def test_a_case_never_takes_the_id_of_another_owners_stored_incident(node):
    node.daemon.store.publish("uid:60001", Incident(id=ID, job="theirs"), BundleParts())
    job = node.job(gpus=[""])
    job.ranks[0].fault(ASSERT, id=ID)
    (found,) = job.end()
    assert found["id"] != ID
    assert node.daemon.store.open(ID, "uid:60001").incident.job == "theirs"


def test_an_incident_that_holds_nan_is_not_stored_again_and_again(node, monkeypatch):
    job, stored, publish = node.job(gpus=[""]), [], node.daemon.store.publish
    monkeypatch.setattr(node.daemon.store, "publish", lambda *what: (publish(*what), stored.append(what)))
    job.ranks[0].fault(time=float("nan"), captured=False)
    wait_for(lambda: stored, "the incident")
    time.sleep(1)
    assert len(stored) == 1


def test_a_malformed_result_ends_the_replay_and_names_its_key(node):
    job = node.job(gpus=[""])
    job.ranks[0].on_replay = lambda _: fails(step="five")
    job.die(ASSERT)
    (found,) = job.end()
    assert (found["verdict"], found["replay"]["reason"]) == ("not_replayed", "the replay's result has no valid step")


def test_a_replay_that_dies_of_a_signal_reproduces_a_crash(node):
    death = {"type": "Signal", "message": "the process died of SIGSEGV", "family": "crash", "on_device": True}
    job = node.job(gpus=[""])
    job.ranks[0].on_replay = lambda _: fails("crash", error=death)
    job.die({"how": "fatal_signal", "signal": "SIGSEGV"})
    (found,) = job.end()
    assert (found["verdict"], found["failure"]["message"]) == ("reproduced", "Signal: the process died of SIGSEGV")


def test_what_a_dead_daemon_began_under_another_ranks_id_does_not_stay_beside_the_incident(node):
    settings, job = Settings(state_dir=node.state), node.job()
    begun = ready_made.publish(settings, ready_made.incident(final=False))
    job.ranks[1].fault()
    job.until(lambda: len(listed(node.stub)) == 2)
    job.ranks[0].fault(id=begun.id, what="gradient")
    job.die({"how": "exited"})
    (found,) = job.end(exit_code=0)
    assert [entry["id"] for entry in listed(node.stub)] == [found["id"]]
