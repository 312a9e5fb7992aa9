import json
import re
import subprocess
import sys
import time
from pathlib import Path

from lastgood import state
from lastgood_protos import v1
from tests.daemon.fakes import FakeJob, Node, error, scrape, stub_for
from tests.support.jobs import ROOT, free_port, wait_for
from tests.support.monitoring import program

GOLDEN = Path(__file__).with_name("metrics.txt")
_VARIES = r"^(lastgood_(?:incident_timestamp_seconds|store_bytes)\S*) .*"


def test_the_metrics_match_the_golden_file_and_the_manual(tmp_path):
    with Node(tmp_path, advertise="node:19711") as node:
        job = node.job(gpus=["GPU-a"])
        (rank,) = job.ranks
        figures = {"epoch": 3, "time": 1000, "gradient_norm": 1.5, "learning_rate": 0.01, "hook_seconds": 0.25}
        rank.steps(1, **figures, loss=float("nan"), fields=[v1.FieldStatistics(non_finite=2)])
        rank.steps(4, **figures, step_seconds=0.5, data_wait_seconds=0.125)
        rank.state.pools.add(name="gpu", used=1024, limit=4096, seconds_left=60)
        rank.state.pools.add(name="host", used=512, limit=2048)
        rank.state.pools.add(name="no pool that lastgood knows", used=1, limit=1)
        rank.state.dropped_steps, rank.state.skipped_samples = 7, 2
        rank.send(asserts=[v1.Assert(number=1, kind="limit", time=1001, skipped=2)])
        job.die(error("class_target"))
        job.end()
        text = scrape(node.daemon.metrics_address)
    ours = "".join(line for line in text.splitlines(True) if not re.search("lastgood_(gpu|nvml|build)_", line))
    ours = re.sub(_VARIES, r"\1 ANY", ours, flags=re.MULTILINE)
    (tmp_path / GOLDEN.name).write_text(ours)
    assert ours == GOLDEN.read_text(), f"if the change is meant, copy {tmp_path / GOLDEN.name}"
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    assert [name for name in re.findall(r"# TYPE lastgood_(\w+)", ours) if f"`{name}`" not in manual] == []
    subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, check=True)


def test_finished_jobs_expire_and_live_ones_stay(node):
    node.job("live", gpus=[""])
    job = node.job(gpus=[""])
    job.die(error("class_target"))
    job.end()
    job.close()
    wait_for(
        lambda: node.daemon.coordinator.tick(time.monotonic() + 301) or len(node.metric("steps_total")) == 1, "expiry"
    )
    assert list(node.metric("steps_total")) == [("live", "0")]
    assert len(node.metric("incident_timestamp_seconds")) == 1
    node.daemon.coordinator.tick(time.monotonic() + 3601)
    assert node.metric("incident_timestamp_seconds") == {}
    assert node.metric("incidents_total")["class_target",] == 1


def test_a_rank_is_slow_only_if_it_keeps_being_so(node, cli):
    ranks = node.job(gpus=[""] * 3).ranks
    for rank, waits in zip(ranks, ([0.01, 0.01], [0.01, 0.3], [0.3, 0.3]), strict=True):
        for count, wait in zip((25, 5), waits, strict=True):
            rank.steps(count, forward_seconds=0.1, data_wait_seconds=wait, step_seconds=0.6 - wait)
    assert node.metric("rank_slow") == {("train", "0"): 0, ("train", "1"): 0, ("train", "2"): 1}
    (status,) = json.loads(cli("status", "--json").stdout)
    assert [rank["state"] for rank in status["ranks"]] == ["running", "running", "slow"]


def test_a_step_that_never_ended_is_not_said_to_take_no_time(node, cli):
    timed, untimed = node.job(gpus=[""] * 2).ranks
    timed.steps(3, step_seconds=0.5)
    for rank in (timed, untimed):
        rank.steps(1)
    assert node.metric("step_duration_seconds") == {("train", "0"): 0.5}
    (status,) = json.loads(cli("status", "--json").stdout)
    assert [rank.get("step_seconds") for rank in status["ranks"]] == [0.5, None]


def test_an_embedded_daemon_stays_until_its_incident_is_scraped(space, cli):
    address, socket = f"127.0.0.1:{free_port()}", state.daemon_socket(space.state, "r")
    code = "from lastgood_daemon.server.embedded import main; main('r')"
    daemon = space.start(sys.executable, "-c", code, env={"LASTGOOD_METRICS": address}, stdin=subprocess.PIPE)
    wait_for(socket.exists, "the daemon")
    job = FakeJob(stub_for(f"unix:{socket}"), space.root / "captures", "train", [""], None)
    job.die(error("class_target"))
    (found,) = job.end()
    job.close()
    daemon.stdin.close()
    time.sleep(1)
    labels = 'daemon="local",family="class_target",job_name="train",role="culprit"'
    assert f"lastgood_incident_timestamp_seconds{{{labels}}}" in scrape(address)
    assert daemon.wait(60) == 0
    assert json.loads(cli("pull", "--job", "train", "--daemon", "local", "--json").stdout)["id"] == found["id"]
    assert cli("status", "--job", "train", "--daemon", "local").returncode == 0
