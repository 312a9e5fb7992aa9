"""Real jobs, whose node then loses its disk."""

import shutil
import signal
import subprocess
import sys

import pytest

from lastgood.system import processes
from tests.cluster.test_two_nodes import SCRIPT as TWO_NODES
from tests.faults.training import SCRIPT, Training
from tests.support.jobs import LASTGOOD, free_port, launcher, signal_all, wait_for
from tests.support.monitoring import webhook


@pytest.fixture
def archive(space):
    return ["--archive", str(space.root / "archive")]


def is_archived(space):
    return any(space.root.glob("archive/*/*/index/[0-9]*"))


def kill_whole(space):
    """As the kernel does with a cgroup: no process outlives another long enough to notice."""
    everyone = space.processes()
    signal_all(everyone, signal.SIGSTOP)
    signal_all(everyone, signal.SIGKILL)
    wait_for(lambda: not space.processes(), "the job to die")


@pytest.mark.answers
def test_two_nodes_are_one_incident_and_one_message_after_their_disks_are_gone(space, archive):
    script, torchrun = space.write(TWO_NODES), launcher(1, "--nnodes=2", f"--master-port={free_port()}")
    with webhook() as hook:
        nodes = [
            space.start(
                *(*LASTGOOD, "run", *archive, "--notify", hook.url, "--", *torchrun, f"--node-rank={node}", script),
                env={"LASTGOOD_STATE_DIR": str(space.root / f"node-{node}"), "GLOO_SOCKET_IFNAME": "lo"},
                stdout=subprocess.DEVNULL,
            )
            for node in (0, 1)
        ]
        errors = [node.communicate()[1] for node in nodes]
        assert [node.returncode for node in nodes] == [1, 1], errors
        for node in (0, 1):
            shutil.rmtree(space.root / f"node-{node}")
        shown = space.ask("show", "last", *archive)
        assert (shown["rank"], shown["samples"][0]["index"]) == (1, 41)
        assert sorted(node["role"] for node in shown["nodes"]) == ["culprit", "victim"]
        assert space.lastgood("replay", "last", *archive, "--yes").returncode == 1
        (message,) = hook.received
    assert "[41]" in message["text"] and message["text"].endswith(f"lastgood pull {shown['id']} {' '.join(archive)}")
    space.assert_nothing_left()


@pytest.mark.faults
def test_an_open_incident_is_archived_from_a_standing_daemon_while_the_job_goes_on(space, archive):
    with space.daemon(env={"LASTGOOD_STATE_DIR": str(space.root / "daemon")}) as daemon:
        job = Training(space, "nan=4", "pause=20", flags=["--no-replay", "--daemon", daemon.address, *archive])
        wait_for(lambda: is_archived(space), "the first copy")
        assert (space.incident(*archive)["final"], job.process.poll()) == (False, None)
        assert job.finish() == 0
    incident = space.incident(*archive)
    assert (incident["family"], incident["final"], incident["lacks"]) == ("non_finite", True, [])


@pytest.mark.faults
@pytest.mark.whole_job
def test_a_sigterm_ends_the_replay_and_the_incident_is_archived(space, archive):
    hangs_in_a_replay = "    import os, time\n    '_LASTGOOD_REPLAY' in os.environ and time.sleep(600)\n"
    script, log = space.write(hangs_in_a_replay + SCRIPT), space.root / "termination-log"
    log.write_text("the script's own word")
    run = space.start(
        *LASTGOOD, "run", *archive, "--", sys.executable, script, "bad=5", env={"LASTGOOD_TERMINATION_LOG": str(log)}
    )
    wait_for(lambda: space.processes("train.py", of_replay=True), "the replay")
    signal_all(space.processes(of_replay=False), signal.SIGTERM)  # as Slurm does
    run.communicate(timeout=30)
    shutil.rmtree(space.state)
    incident = space.incident(*archive)
    assert (run.returncode, incident["family"], incident["final"]) == (1, "class_target", True)
    assert (space.pull(incident["id"], *archive) / "batches/failing/batch-0.safetensors").exists()
    assert log.read_text().startswith("the script's own word\nlastgood: rank 0 failed in epoch 1, step 5.")


SLOW_TO_LEAVE = """
import os, sys, time

if "lastgood.relay.main" in " ".join(sys.orig_argv):
    leave, spool = os._exit, sys.orig_argv[-1]
    os._exit = lambda code: (os.path.exists(spool) or time.sleep(3), leave(code))
"""


def test_a_printed_incident_is_sent_though_its_capture_is_still_locked(space, archive):
    """A relay holds the lock until it has left, and so does a daemon that is taking the capture."""
    site = space.write(SLOW_TO_LEAVE, "site/sitecustomize.py").parent
    with webhook() as hook:
        flags = [*archive, "--notify", hook.url, "--daemon", f"unix:{space.root}/absent.sock"]
        job = Training(space, "bad=5", flags=flags, env={"PYTHONPATH": f"{site}:{space.env['PYTHONPATH']}"})
        assert job.finish() == 1
        (message,) = hook.received
    wait_for(lambda: not space.processes(), "the relay to leave")
    shutil.rmtree(space.state)
    incident = space.incident(*archive)
    assert incident["id"] in message["text"]
    assert (space.pull(incident["id"], *archive) / "batches/failing/batch-0.safetensors").exists()


def test_a_run_in_another_container_is_not_taken_for_this_one_with_its_pid():
    run = processes.new_run_id()
    assert processes.is_run_alive(run) and processes.is_run_alive("x".join(run.split("x")[:2]))
    assert not processes.is_run_alive(f"{run[:-4]}{int(run[-4:], 16) ^ 1:04x}")


def test_a_job_that_was_killed_whole_is_sealed_and_archived_by_the_next_run(space, archive):
    Training(space, "pause=6", flags=archive).wait_for_steps()
    kill_whole(space)
    result = space.lastgood("run", *archive, "--", "true")
    space.assert_nothing_left()
    shutil.rmtree(space.state)
    incident = space.incident(*archive)
    assert (result.returncode, incident["family"], incident["rank"]) == (0, "killed", 0)
    assert "killed with the job" in incident["replay"]["reason"]
    assert (space.pull(incident["id"], *archive) / "batches/failing/batch-0.safetensors").exists()


@pytest.mark.faults
def test_a_daemon_seals_ranks_that_died_at_once_and_blames_none_of_them(space, archive):
    script = space.write("    import torch.distributed as dist\n    dist.init_process_group('gloo')\n" + SCRIPT)
    space.start(*LASTGOOD, "run", "--", *launcher(2), script, "pause=6", env={"GLOO_SOCKET_IFNAME": "lo"})
    wait_for(lambda: len(list(space.spools.glob("*/loaders.json"))) == 2 and (space.cwd / "paused").exists(), "both")
    kill_whole(space)
    with space.daemon(*archive):
        wait_for(lambda: is_archived(space), "the copy")
    incident = space.incident(*archive)
    assert (incident["family"], incident["rank"], incident["local_ranks"]) == ("killed", None, [0, 1])


@pytest.mark.faults
def test_a_kill_that_follows_a_cancellation_is_no_incident(space):
    script = space.write("    import signal\n    signal.signal(signal.SIGTERM, signal.SIG_IGN)\n" + SCRIPT)
    run = space.start(*LASTGOOD, "run", "--", sys.executable, script, "pause=6")
    wait_for((space.cwd / "paused").exists, "the pause")
    run.terminate()
    wait_for(lambda: any(space.spools.glob("*/cancelled")), "the note")
    kill_whole(space)
    assert space.lastgood("run", "--", "true").stderr == ""
    assert space.ask("list") == []
    space.assert_nothing_left()


@pytest.mark.faults
def test_an_ordinary_bug_leaves_nothing_in_the_archive_and_posts_nothing(space, archive):
    with webhook() as hook:
        script = space.write(SCRIPT.replace("# fails", "; step == 5 and len(5)"))
        assert space.run(script, flags=[*archive, "--notify", hook.url]).returncode == 1
        assert not is_archived(space) and hook.received == []
