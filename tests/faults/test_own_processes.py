"""The daemon or a relay is absent, killed, frozen or restarted."""

import random
import signal
import sys

import pytest

from lastgood.system.documents import read_if_there
from tests.faults.training import SCRIPT, Training
from tests.support.jobs import LASTGOOD, wait_for

pytestmark = pytest.mark.whole_job

faults = pytest.mark.faults


def pause(*seed):
    return f"pause={random.Random(str(seed)).randint(3, 20)}"


def ranks_seen(space, daemon):
    result = space.lastgood("status", "--json", "--daemon", daemon.address)
    return '"running"' in result.stdout


@pytest.mark.parametrize(
    ("part", "how"),
    [
        ("relay", "SIGKILL"),
        pytest.param("relay", "SIGSTOP", marks=faults),
        pytest.param("daemon", "SIGKILL", marks=faults),
        pytest.param("daemon", "SIGSTOP", marks=faults),
    ],
)
def test_a_part_is_replaced_with_one_warning(space, unwatched, part, how):
    job = Training(space, pause(part, how)).wait_for_steps()
    victim = job.find(part)
    victim.send_signal(signal.Signals[how])
    job.find(part, other_than=victim)
    job.wait_for_steps()
    assert (job.finish(), job.weights) == (0, unwatched())
    (warning,) = job.warnings
    assert f"{part} died or froze" in warning
    assert space.ask("list") == []
    space.assert_nothing_left()


@faults
@pytest.mark.parametrize(("part", "how"), [("relay", "SIGSTOP"), ("relay", "SIGKILL"), ("daemon", "SIGKILL")])
def test_a_part_that_fails_with_the_rank_loses_nothing(space, part, how):
    job = Training(space, pause(part, how)).wait_for_steps()
    rank = job.find("rank")
    rank.suspend()  # so that it cannot replace its relay
    job.find(part).send_signal(signal.Signals[how])
    rank.kill()
    assert job.finish() == -signal.SIGKILL
    incident = space.incident()
    assert incident["family"] == "killed" and incident["id"] in job.stderr
    assert (space.pull(incident["id"]) / "batches/failing/batch-0.safetensors").exists()
    space.assert_nothing_left()


def test_a_new_daemon_learns_that_a_rank_with_an_open_incident_has_exited(space):
    script = space.write(SCRIPT.replace("weight.data -= 0.1 * weight.grad", "pass"))  # so the NaN does not last
    then_waits = ["sh", "-c", '"$@"; until [ -e go ]; do sleep 0.1; done', "sh"]
    run = space.start(*LASTGOOD, "run", "--no-replay", "--", *then_waits, sys.executable, script, "nan=7")
    states = lambda: map(read_if_there, space.spools.glob("*/relay.json"))  # noqa: E731
    wait_for(lambda: any(state.get("released") for state in states()), "the daemon to let go of the exit")
    (daemon,) = space.processes("server.embedded")
    daemon.kill()
    (space.cwd / "go").touch()
    assert "died or froze" in run.communicate(timeout=120)[1]
    incident = space.incident()
    assert (run.returncode, incident["family"], incident["final"]) == (0, "non_finite", True)
    space.assert_nothing_left()


@faults
@pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP"])
def test_a_standing_daemon_that_is_down_for_good(space, unwatched, how):
    with space.daemon() as daemon:
        job = Training(space, pause(how), flags=["--daemon", daemon.address]).wait_for_steps()
        wait_for(lambda: ranks_seen(space, daemon), "the stream")
        daemon.send_signal(signal.Signals[how])
        wait_for(lambda: job.warnings, "the warning")
        job.wait_for_steps()
        assert (job.finish(), job.weights) == (0, unwatched())
        daemon.kill()
    (warning,) = job.warnings
    assert warning.startswith(f"lastgood: no daemon at {daemon.address}")
    space.assert_nothing_left()


@faults
def test_the_stream_finds_a_restarted_daemon(space):
    with space.daemon() as first:
        job = Training(space, "pause=4", "bad=20", "watch=1", env={"LASTGOOD_REPLAY": "0"}).wait_for_steps()
        wait_for(lambda: ranks_seen(space, first), "the stream")
        first.kill()
    with space.daemon() as second:
        wait_for(lambda: ranks_seen(space, second), "the new stream")
        assert job.finish() == 1
        wait_for(lambda: not space.processes("lastgood.relay"), "the relay to leave")
        incident = space.incident("--daemon", second.address)
    assert (incident["family"], incident["replay"]["reason"]) == ("class_target", "replays are switched off")


def test_with_no_daemon_the_bundle_is_sealed_listed_and_delivered_once(space):
    job = Training(space, "bad=12", flags=["--daemon", f"unix:{space.root}/absent.sock"])
    assert job.finish() == 1
    warning, headline = job.warnings
    assert "no daemon at" in warning and "step 12" in headline
    sealed = space.incident()
    assert (sealed["family"], sealed["step"], sealed["verdict"]) == ("class_target", 12, "not_replayed")
    assert not list((space.state / "incidents").iterdir())
    space.assert_nothing_left()
    with space.daemon() as daemon:
        wait_for(lambda: not list((space.state / "captures").iterdir()), "the delivery")
        assert [entry["id"] for entry in space.ask("list", "--daemon", daemon.address)] == [sealed["id"]]
    assert (space.pull(sealed["id"]) / "batches/last_good/batch-0.safetensors").exists()


@faults
@pytest.mark.parametrize("part", ["relay", "daemon"])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_death_at_the_commit_of_a_bundle(space, part, moment):
    """The first such process kills itself around the rename that makes a bundle visible."""
    place = "/captures/" if part == "relay" else "/incidents/2"
    trap = f"""
        import os, sys
        rename = os.rename
        def dying(source, target):
            if {place!r} not in str(target) or os.path.exists("{space.root}/fired"):
                return rename(source, target)
            open("{space.root}/fired", "w").close()
            if {moment == "after"}:
                rename(source, target)
            os.kill(os.getpid(), 9)
        os.rename = dying
    """
    folder = space.write(trap, "trap/sitecustomize.py").parent
    job = Training(space, "bad=6", env={"PYTHONPATH": f"{folder}:{space.env['PYTHONPATH']}"})
    assert job.finish() == 1 and (space.root / "fired").exists()
    incident = space.incident()
    assert (incident["family"], incident["step"], incident["final"]) == ("class_target", 6, True)
    assert (space.pull(incident["id"]) / "batches/failing/batch-0.safetensors").exists()
    assert not list((space.state / "captures").glob("2*"))
    space.assert_nothing_left()
