"""Small, full and read-only file systems, each in a mount namespace of its own; and few file descriptors."""

import errno
import os
from pathlib import Path

import pytest

from tests.faults.training import Training, mounted
from tests.support.jobs import wait_for

pytestmark = pytest.mark.whole_job

faults = pytest.mark.faults


def inside(job, path):
    return Path(f"/proc/{job.process.pid}/root{path}")


def fill(folder):
    with pytest.raises(OSError) as caught, open(folder / "filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))
    assert caught.value.errno == errno.ENOSPC


@faults
def test_a_small_dev_shm_is_left_to_the_loaders_workers(space, unwatched):
    options = ("steps=8", "width=400000", "workers=2")  # the workers hold up to five batches of 6.4 MB
    job = Training(space, *options, "pause=3", wrap=mounted("/dev/shm", "size=64m"), env={"LASTGOOD_SPOOL_DIR": ""})
    job.wait_for_steps()
    assert os.statvfs(shared := inside(job, "/dev/shm")).f_blocks * os.statvfs(shared).f_frsize == 64 << 20
    assert not list(shared.glob("lastgood*"))
    wait_for(lambda: space.processes("lastgood.relay.main"), "the relay")
    assert (job.finish(), job.weights, job.warnings) == (0, unwatched(*options), [])


@faults
def test_no_room_for_a_spool(space, unwatched):
    job = Training(space, wrap=mounted(space.spools, "size=1m"))
    assert (job.finish(), job.weights) == (0, unwatched())
    (warning,) = job.warnings
    assert "training goes on" in warning and "No space left" in warning


@faults
def test_a_spool_that_fills_up_still_tells_of_the_fault(space):
    job = Training(space, "pause=3", "bad=4", "width=4000", wrap=mounted(space.spools, "size=64m")).wait_for_steps(0)
    rank = job.find("rank")
    rank.suspend()
    fill(inside(job, space.spools))
    (space.cwd / "go").touch()
    rank.resume()
    assert job.finish() == 1
    incident = space.incident()
    assert (incident["family"], incident["error"]["type"]) == ("class_target", "IndexError")
    assert "No space left" in " ".join(job.warnings)


@faults
def test_a_batch_over_the_budget_keeps_its_labels(space):
    job = Training(space, "steps=6", "bad=6", "width=500000", flags=["--no-replay", "--spool-budget", "16M"])
    assert job.finish() == 1
    incident = space.incident()
    assert "over the spool's budget" in job.warnings[0]
    assert (incident["lacks"], incident["weights"]["state"]) == (["batch[0]: it is over the spool's budget"], "absent")


@faults
def test_a_read_only_state_folder(space, unwatched):
    job = Training(space, wrap=mounted(space.state, "ro"))
    assert (job.finish(), job.weights) == (0, unwatched())
    (warning,) = job.warnings
    assert warning.endswith("Read-only file system; the job runs unwatched")


@faults
def test_a_state_folder_that_fills_up(space):
    job = Training(space, "pause=3", "bad=9", wrap=mounted(space.state, "size=1m")).wait_for_steps()
    wait_for(lambda: list(inside(job, space.state).glob("sockets/*/*.sock")), "the daemon")
    fill(inside(job, space.state))
    assert job.finish() == 1 and "Target 9 is out of bounds" in job.stderr
    (warning,) = job.warnings
    assert "rank 0 failed" in warning and warning.endswith("could not be sealed: No space left on device")
    space.assert_nothing_left()


@faults
@pytest.mark.parametrize("limit", [12, 24])
def test_few_file_descriptors(space, unwatched, limit):
    job = Training(space, "pause=3", wrap=["sh", "-c", f'ulimit -n {limit} && exec "$@"', "sh"]).wait_for_steps()
    assert f"Max open files {limit} " in " ".join(Path(f"/proc/{job.process.pid}/limits").read_text().split())
    wait_for(lambda: job.warnings or list(space.spools.glob("*/relay.pid")), "a relay or a warning")
    assert (job.finish(), job.weights) == (0, unwatched())
    assert job.stderr.splitlines() == job.warnings and len(job.warnings) <= 2  # the rank's, and that of `run`
    space.assert_nothing_left()
