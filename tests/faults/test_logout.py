"""systemd's RemoveIPC deletes a user's files and folders in /dev/shm, all the way down, when they log out."""

import shutil

import pytest

from lastgood.spool import layout
from tests.faults.training import Training
from tests.support.jobs import wait_for

pytestmark = pytest.mark.whole_job


def log_out(space):
    (spool,) = space.spools.iterdir()
    shutil.rmtree(spool, ignore_errors=True)


def test_a_fault_after_a_logout_has_its_batch_and_weights(space):
    job = Training(space, "pause=8", "bad=9").wait_for_steps()
    log_out(space)
    job.wait_for_steps()
    wait_for(lambda: any(space.spools.glob(f"*/{layout.LIMITS}")), "the limits")
    assert job.finish() == 1
    incident = space.incident()
    assert (incident["family"], incident["lacks"], incident["weights"]["state"]) == ("class_target", [], "exact")
    assert (space.pull(incident["id"]) / "batches/last_good/batch-0.safetensors").exists()
    assert "the spool was deleted" in job.warnings[0] and len(job.warnings) == 2
    space.assert_nothing_left()


@pytest.mark.faults
def test_a_healthy_job_is_unchanged_by_two_logouts(space, unwatched):
    job = Training(space, "pause=8")
    for _ in range(2):
        job.wait_for_steps(4)
        log_out(space)
    assert (job.finish(), job.weights, len(job.warnings)) == (0, unwatched(), 1)
    assert space.ask("list") == []
    space.assert_nothing_left()


@pytest.mark.faults
def test_an_incident_that_is_open_at_the_logout_is_still_replayed(space):
    job = Training(space, "nan=3", "pause=8", flags=[]).wait_for_steps()
    wait_for(lambda: any(space.state.glob("incidents/2*/record.json")), "the incident")
    log_out(space)
    job.wait_for_steps()
    assert job.finish() == 0
    incident = space.incident()
    assert (incident["verdict"], incident["samples"][0]["index"]) == ("reproduced", 10)
