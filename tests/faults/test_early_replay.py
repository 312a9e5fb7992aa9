"""A replay that runs beside its job is killed at a seeded moment, or its relay is, or the job."""

import random
import signal
import time

import pytest

from tests.running.jobs import Machine, Running
from tests.support.jobs import signal_all
from tests.support.scripts import summary

pytestmark = [pytest.mark.faults, pytest.mark.whole_job]

_VICTIMS = {
    "replay": lambda job: job.replays(),
    "relay": lambda job: job.space.processes("lastgood.relay.main"),
    "daemon": lambda job: job.space.processes("server.embedded"),
    "job": lambda job: [each for each in job.space.processes("train.py") if "RANK" in each.environ()][:1],
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("victim", _VICTIMS)
def test_no_run_is_harmed_and_no_incident_is_lost(space, victim, seed):
    draw = random.Random(f"{victim} {seed}")
    job = Running(space, "epochs=4", "hold=2", machine=Machine(1 + seed), launch=["--max-restarts=0"])
    job.wait(job.replays, "the replay")
    time.sleep(draw.uniform(0, 2.5))
    victims = [each for each in _VICTIMS[victim](job) if victim == "replay" or each not in job.replays()]
    assert victims or "lastgood show" in job.log
    signal_all(victims, signal.SIGKILL)
    assert job.finish() == (victim == "job")
    shown = [space.ask("show", entry["id"]) for entry in space.ask("list")]
    (incident,) = (each for each in shown if each["family"] == "non_finite")
    assert (summary(incident), incident["final"]) == (("reproduced", "data", [41]), True)
    space.assert_nothing_left()
    assert victim == "job" or job.output == job.bare_output()
