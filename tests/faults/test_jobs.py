"""Killed ranks, restarts, crash loops, neighbours and cancelled jobs."""

import os
import signal
import sys

import pytest

from benchmarks import kills
from tests.faults.training import SCRIPT, Training
from tests.support.jobs import LASTGOOD, launcher, signal_all, wait_for

pytestmark = pytest.mark.whole_job

faults = pytest.mark.faults

# Six ranks, one after the other, that all meet the same bad label.
CRASH_LOOP = """
    import os, torch, lastgood
    lastgood.watch()
    for _ in range(6):
        if not os.fork():
            try:
                for x, y in torch.utils.data.DataLoader([(torch.randn(20_000), label) for label in (0, 1, 9)]):
                    torch.nn.functional.cross_entropy(torch.nn.Linear(20_000, 2)(x), y)
            except IndexError:
                os._exit(1)
        assert os.wait()[1]
    raise SystemExit(1)
"""


@faults
def test_seeded_kills(capsys):
    assert kills.main(["--count", "8", "--seed", "7", "--jobs", "1"]) == 0
    assert "rank, SIG" in capsys.readouterr().out


@faults
def test_an_abort_is_told_from_a_kill_when_the_script_has_its_own_faulthandler(space):
    job = Training(space, "pause=3", "watch=1", env={"PYTHONFAULTHANDLER": "1"}).wait_for_steps()
    job.process.send_signal(signal.SIGABRT)
    wait_for(lambda: not space.processes(), "the relay to seal and leave")  # the rank stays a zombie until then
    assert job.finish() == -signal.SIGABRT and "Fatal Python error: Aborted" in job.stderr
    assert (space.incident()["family"], space.incident()["ending"]["signal"]) == ("crash", "Aborted")


@faults
def test_restarts_give_one_incident_and_a_replay_that_fails_beside_a_rank_is_made_up_for(space):
    note = """
    with open("starts", "a") as file:
        print(os.environ["TORCHELASTIC_RESTART_COUNT"], file=file)
    assert "CUDA_LAUNCH_BLOCKING" not in os.environ or not os.path.exists(f"/proc/{open('agent').read()}/fd/0")
    if "CUDA_LAUNCH_BLOCKING" not in os.environ:
        open("agent", "w").write(str(os.getppid()))
    torch.manual_seed(0)"""
    script = space.write(SCRIPT.replace("\n    torch.manual_seed(0)", note))
    result = space.lastgood("run", "--", *launcher(1, "--max-restarts=1"), script, "bad=5")
    assert (result.returncode, (space.cwd / "starts").read_text()) == (1, "0\n1\n")
    found = space.incident()
    assert (found["restart"], found["step"], found["verdict"], found["restarts"]["count"]) == (0, 5, "reproduced", 2)
    space.assert_nothing_left()


@faults
@pytest.mark.parametrize("watcher", ["run", "no daemon"])
def test_a_crash_loop_stays_within_the_stores_limit(space, watcher):
    command = [*([*LASTGOOD, "run", "--no-replay", "--"] if watcher == "run" else []), sys.executable]
    script = space.write(CRASH_LOOP)
    for _ in range(1 if watcher == "run" else 2):  # captures stay while their relays wait for a daemon
        assert space.call(*command, script, env={"LASTGOOD_STORE_LIMIT": "1M"}).returncode == 1
        space.assert_nothing_left()
    assert 1 <= len(space.ask("list")) <= (3 if watcher == "run" else 9)


@faults
def test_all_ranks_failing_at_once_and_a_neighbour(space):
    script = space.write(SCRIPT)
    with space.daemon() as daemon:
        run = [*LASTGOOD, "run", "--no-replay", "--daemon", daemon.address, "--job"]
        jobs = [
            space.start(*run, "pair", "--", *launcher(2, "--monitor-interval=5"), script, "bad=5"),
            space.start(*run, "single", "--", sys.executable, script, "nan=7"),
        ]
        reports = [job.communicate()[1] for job in jobs]
    incidents = {entry["job"]: space.ask("show", entry["id"]) for entry in space.ask("list")}
    pair, single = incidents["pair"], incidents["single"]
    assert len(space.ask("list")) == 2 and [job.returncode for job in jobs] == [1, 0]
    assert (pair["family"], pair["step"], pair["failed_ranks"]) == ("class_target", 5, [0, 1])
    assert (single["family"], single["step"]) == ("non_finite", 7)
    assert [[found["id"] in report for found in (pair, single)] for report in reports] == [[True, False], [False, True]]


@faults
def test_a_replay_that_hangs_forks_and_deletes_ends_at_its_limit(space):
    mischief = """
    if "CUDA_LAUNCH_BLOCKING" in os.environ:
        os.remove("precious")
        os.fork() or os.setsid()
        print("hanging", flush=True)
        time.sleep(3600)
    import hashlib"""
    space.write("results", "precious")
    script = space.write("    import os, time" + mischief + SCRIPT)
    assert space.run(script, "bad=5", flags=["--replay-time-limit", "4"]).returncode == 1
    incident = space.incident()
    assert incident["verdict"] == "not_replayed" and "hanging" in incident["replay"]["output"]
    assert (space.cwd / "precious").read_text() == "results"
    space.assert_nothing_left()


@faults
def test_sigterm_to_every_process_of_the_job(space):
    """As a scheduler sends it."""
    job = Training(space, "pause=3", "workers=1").wait_for_steps()
    job.find("relay")
    wait_for(lambda: list(space.state.glob("sockets/*/*.sock")), "the daemon")
    signal_all(space.processes(), signal.SIGTERM)
    assert job.finish() == -signal.SIGTERM
    assert (job.warnings, space.ask("list")) == ([], [])
    space.assert_nothing_left()


@faults
def test_a_stale_spool_is_cleared_at_the_next_start(space):
    job = Training(space, "pause=3").wait_for_steps()
    job.find("relay")
    everything = space.processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in everything:
            os.kill(process.pid, number)
    assert job.finish() == -signal.SIGKILL and len(list(space.spools.iterdir())) == 1
    assert space.lastgood("run", "--", "true").returncode == 0
    space.assert_nothing_left()
