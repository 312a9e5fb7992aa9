"""A fault is explained while its job still runs, and the job comes first."""

import os
import sys
from pathlib import Path

import psutil
import pytest

from lastgood.system import memory
from tests.running.jobs import EVERYWHERE, Machine, Running, on
from tests.support.cgroups import memory_group
from tests.support.jobs import launcher, line_of, wait_for
from tests.support.monitoring import webhook
from tests.support.scripts import summary

HELD = ("epochs=4", "hold=2")


@pytest.mark.parametrize("machine", EVERYWHERE)
def test_the_sample_is_named_while_the_job_runs_and_its_bits_stay(space, machine):
    job = Running(space, *HELD, machine=machine)
    job.wait_for_report()
    early, has_spare = space.incident(), machine.gpus > machine.ranks
    assert (summary(early), early["final"]) == (("reproduced", "data", [41]), False)
    assert (early["first_non_finite"]["op"], early["first_non_finite"]["line"]) == ("sqrt", line_of(job.script))
    assert early["replay"]["gpu"] == (job.nvml.uuids[-1] if has_spare else None)
    assert early["replay"]["device"] == ("cuda" if has_spare else "cpu") and not early["replay"]["notes"]
    assert "Readings[41] (41.npy)" in job.log
    assert job.finish() == 0 and job.output == job.bare_output()
    final = space.incident()
    assert final["final"] and final["replay"]["seconds"] == early["replay"]["seconds"]  # it was not replayed again
    space.assert_nothing_left()


def test_the_diagnosis_reaches_archive_chat_and_metrics_and_a_cancel_keeps_it(space):
    archive = space.root / "archive"
    with webhook() as hook, space.daemon() as daemon:
        where = ("--daemon", daemon.address)
        job = Running(space, *HELD, flags=(*where, "--archive", archive, "--notify", hook.url))
        job.wait_for_report()
        assert f"--daemon {daemon.address}" in job.log
        (message,) = job.wait(lambda: hook.received, "the message")
        assert "Readings[41]" in message["text"]
        job.wait(lambda: "Readings[41]" in space.lastgood("show", "last", "--archive", archive).stdout, "the archive")
        scraped = space.call(sys.executable, "-c", FETCH, daemon.metrics).stdout
        assert f'finding="origin data, sqrt at train.py:{line_of(job.script)}, sample 41"' in scraped
        job.process.terminate()
        job.process.wait()
        incident = space.incident(*where)
        assert (summary(incident), incident["final"], len(hook.received)) == (("reproduced", "data", [41]), True, 1)
        assert space.ask("replay", incident["id"], *where, "--yes")["verdict"] == "reproduced"


FETCH = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())"


def test_a_script_that_calls_watch_prints_the_report_itself(space):
    with space.daemon() as daemon:
        source = Running.SOURCE.read_text().replace("\nmain()", "\nimport lastgood\nlastgood.watch()\nmain()")
        with open(log := space.root / "log", "w") as output:
            command = [*launcher(), space.write(source), "until=1", "epochs=1000000"]
            space.start(*command, env={"LASTGOOD_DAEMON": daemon.address}, stderr=output)
        wait_for(lambda: "  sample    Readings[41]" in log.read_text(), "the report", 300)


def test_one_setting_leaves_the_replay_to_the_jobs_end(space):
    job = Running(space, *HELD, flags=["--no-replay-beside-job"])
    job.wait(lambda: "The replay waits for the job to end" in space.lastgood("show", "last").stdout, "the incident")
    assert "replay" not in space.lastgood("show", "last").stdout.split("  next")[0].partition("\n")[2]
    assert job.finish() == 0 and summary(space.incident()) == ("reproduced", "data", [41])
    assert "is_early" not in space.incident()["replay"]


def stuck_beside_the_job(space, **how):
    """A job whose early replay waits for ever, under the name `waiting`."""
    waits = """    torch.ones(1, device=DEVICE).item()
    while "CUDA_LAUNCH_BLOCKING" in os.environ and os.sched_getscheduler(0) == os.SCHED_IDLE:
        __import__("ctypes").CDLL(None).prctl(15, b"waiting")
        time.sleep(1)
"""
    job = Running(space, *HELD, edit=("    torch.manual_seed(0)\n", f"{waits}    torch.manual_seed(0)\n"), **how)
    return job, job.wait(lambda: [each for each in job.replays() if each.name() == "waiting"], "the replay")[0]


@pytest.mark.whole_job
def test_the_replay_has_the_lowest_priorities_and_gives_way_to_the_usual_one(space):
    job, replay = stuck_beside_the_job(space)
    assert (os.sched_getscheduler(replay.pid), replay.nice()) == (os.SCHED_IDLE, 19)
    assert Path(f"/proc/{replay.pid}/oom_score_adj").read_text() == "1000\n"
    assert replay.rlimit(psutil.RLIMIT_DATA)[0] < memory.memory_limit()
    assert "A replay is running" in space.lastgood("show", "last").stdout
    assert job.finish() == 0 and summary(space.incident()) == ("reproduced", "data", [41])


@pytest.mark.parametrize("machine", [on(1, 2)])
def test_a_spare_gpu_is_given_up_to_another_process(space, machine):
    job, replay = stuck_beside_the_job(space, machine=machine)
    Path(space.env["SIMULATED_GPU_MACHINE"], "gpu1", f"process.{replay.pid}").write_text("1")  # it cannot write there
    space.start(sys.executable, "-c", "import time, torch; kept = torch.ones(1, device='cuda:1'); time.sleep(300)")
    job.wait(lambda: "another process started on its GPU" in space.lastgood("show", "last").stdout, "its end")
    assert job.finish() == 0 and space.incident()["replay"]["gpu"] == job.nvml.uuids[0]


@pytest.mark.parametrize("machine", [on(1, 1)])
def test_a_fault_that_the_cpu_does_not_show_is_still_replayed_on_the_gpu(space, machine):
    rows = "(rows if 'GPU' in os.environ.get('CUDA_VISIBLE_DEVICES', 'GPU') else rows.abs())"
    job = Running(space, *HELD, machine=machine, edit=("(rows * self", f"({rows} * self"))
    shown = job.wait(lambda: "showed nothing" in (text := space.lastgood("show", "last").stdout) and text, "the replay")
    assert "The replay waits for the job to end" in shown and space.incident()["verdict"] == "pending"
    assert job.finish() == 0
    assert (summary(space.incident()), space.incident()["replay"]["device"]) == (("reproduced", "data", [41]), "cuda")


@pytest.mark.whole_job
def test_a_job_that_has_nearly_all_of_its_memory_survives_its_faults_handling(space):
    with memory_group(1536 << 20) as (enters, kills):
        space.env["LASTGOOD_REPLAY_MEMORY_LIMIT"] = "1450M"  # for the one after the job, which has its ballast too
        job = Running(space, *HELD, "ballast=1000", machine=Machine(), wrap=enters)
        job.wait(lambda: "no room beside the job" in space.lastgood("show", "last").stdout, "the incident's word")
        waiting = space.incident()
        assert (waiting["verdict"], waiting["non_finite"], waiting["rank"]) == ("pending", "loss", 0)
        assert (job.finish(), kills()) == (0, 0)
        assert summary(space.incident()) == ("reproduced", "data", [41])
        space.assert_nothing_left()


@pytest.mark.whole_job
def test_a_replay_is_ended_when_its_job_grows(space):
    with memory_group(2560 << 20) as (enters, kills):
        job, _ = stuck_beside_the_job(space, wrap=enters)
        grows = "import time; kept = [b'x' * (10 << 20) for _ in range(175) if not time.sleep(0.01)]; time.sleep(300)"
        other = space.start(*enters, sys.executable, "-c", grows)
        job.wait(lambda: "to leave the running job its memory" in space.lastgood("show", "last").stdout, "its end")
        other.kill()
        assert (job.finish(), kills()) == (0, 0)
        space.assert_nothing_left()
