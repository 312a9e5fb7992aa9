"""Which endings of a training script are incidents."""

import signal
import sys

import pytest

from tests.faults.training import SCRIPT, Training, warnings_in
from tests.support.jobs import LASTGOOD, wait_for


def test_an_ordinary_bug_is_no_incident(space):
    result = space.run(space.write(SCRIPT + "    len(5)\n"))
    assert result.returncode == 1
    assert result.stderr.endswith("TypeError: object of type 'int' has no len()\n")
    assert space.ask("list") == []
    space.assert_nothing_left()


def test_a_non_finite_last_step_is_reported_though_the_job_exits_0_at_once(space):
    result = space.run(space.write(SCRIPT + "    os._exit(0)\n"), "steps=5", "nan=5", flags=["--no-replay"])
    incident = space.incident()
    assert result.returncode == 0
    assert warnings_in(result.stderr)[-1].startswith("lastgood: rank 0 went non-finite")
    assert (incident["family"], incident["step"], incident["lacks"]) == ("non_finite", 5, [])
    space.assert_nothing_left()


@pytest.mark.faults
@pytest.mark.whole_job
def test_a_fault_is_still_sealed_after_a_sigkill_of_run(space):
    job = Training(space, "pause=3", "bad=9").wait_for_steps()
    job.process.kill()
    job.wait_for_steps()
    assert job.finish() == -signal.SIGKILL
    space.assert_nothing_left()
    assert space.incident()["family"] == "class_target"


@pytest.mark.faults
@pytest.mark.whole_job
def test_a_rank_that_outlives_the_command_is_neither_waited_for_nor_blocked(space):
    script = f"{sys.executable} {space.write(SCRIPT)} pause=3 bad=9 & until [ -e paused ]; do sleep 0.1; done"
    run = space.start(*LASTGOOD, "run", "--", "sh", "-c", script)
    assert run.wait() == 0
    (space.cwd / "go").touch()
    stderr = run.stderr.read()
    assert "its ranks go on" in warnings_in(stderr)[0] and "Target 9 is out of bounds" in stderr
    wait_for(lambda: not space.processes(), "the rank and its relay to end")
    assert space.incident()["family"] == "class_target"
