"""`lastgood doctor --self-test`: the real jobs on the CPU, and its verdicts on jobs that went wrong."""

import contextlib
import json
import os
import signal
import time
from dataclasses import replace

import psutil
import pytest

from lastgood.errors import LastgoodError
from lastgood.records.conclusions import Sample
from lastgood.records.drops import Drop
from lastgood.records.incidents import Incident, ReplaySummary
from lastgood.records.kinds import CameFrom, Family, Verdict
from lastgood.settings import Settings
from lastgood.spool import layout
from lastgood_daemon.selftest import checks
from lastgood_daemon.selftest.jobs import JobResult, Jobs, Machine, RankResult, own_variables
from tests.support.jobs import LASTGOOD, free_port, wait_for

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
HELD = ("healthy run", "assert", "NaN", "tap", "skip", "overhead")


def listening_addresses(space):
    found = set()
    for process in space.processes():
        with contextlib.suppress(psutil.Error):
            found |= {each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
    return found


@pytest.mark.answers
@pytest.mark.whole_job
@pytest.mark.timeout(1500)
def test_all_holds_on_the_cpu_and_nothing_of_the_users_is_touched(space, tmp_path):
    left = space.spools / f"{layout.FOLDER_PREFIX}of-a-killed-job"
    (scratch := tmp_path / "tmp").mkdir()
    (told := tmp_path / "termination-log").touch()
    with space.daemon("--state-dir", tmp_path / "standing") as daemon:
        config = space.write(f'archive = "{tmp_path}/archive"\ntermination_log = "{told}"\n', "config.toml")
        users = {"LASTGOOD_CONFIG": str(config), "LASTGOOD_DAEMON": daemon.address, "LASTGOOD_ON_FAULT": "stop"}
        users |= {"LASTGOOD_NOTIFY": f"http://127.0.0.1:{free_port()}/", "TMPDIR": str(scratch)}
        daemon.send_signal(signal.SIGSTOP)  # a job that called it, or the closed webhook, would warn
        left.mkdir()
        os.utime(left, (0, 0))
        test, listened = space.start(*LASTGOOD, "doctor", "--self-test", "--json", env=users | NO_GPU), set()
        while test.poll() is None:
            listened |= listening_addresses(space)
            time.sleep(0.5)
        assert left.exists()
    output, errors = test.communicate()
    rows = {row["check"]: row for row in json.loads(output)}
    assert {name: row["status"] for name, row in rows.items()} == {"device": "limited", **dict.fromkeys(HELD, "ok")}
    assert test.returncode == 0 and "the CPU" in rows["device"]["detail"], errors
    assert set(rows["overhead"]["step_ms"]) == {"bare", "watched", "skip"}
    assert listened <= {"127.0.0.1", "::1"}
    assert not (space.state.exists() or (tmp_path / "archive").exists() or told.read_text() or space.processes())
    assert [*scratch.iterdir(), *space.spools.glob("lastgood-self-test-*")] == []


@pytest.mark.answers
@pytest.mark.whole_job
def test_sigterm_ends_the_job_and_removes_its_folders(space, tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    test = space.start(*LASTGOOD, "doctor", "--self-test", env={"TMPDIR": str(scratch), **NO_GPU})
    wait_for(lambda: space.processes("self_test.py"), "the first job")
    test.terminate()
    assert test.wait(60) == 128 + signal.SIGTERM and list(scratch.glob("lastgood-*")) == []
    space.assert_nothing_left()


def test_a_job_is_ended_at_its_time_limit(space, monkeypatch):
    for name, value in space.env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(LastgoodError, match=r"the job 'slow' did not end within 0\.5 s"):
        Jobs(Machine(0), Settings(spool_dir=space.spools), space.cwd, seconds=0.5).watched("slow")
    space.assert_nothing_left()


def test_the_jobs_belong_to_no_job_around_them_and_stay_on_loopback():
    outer = ("LASTGOOD_NOTIFY", "_LASTGOOD_RUN", "SLURM_JOB_ID", "RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    given = {**dict.fromkeys(outer, "1"), "CUDA_VISIBLE_DEVICES": "3", "NCCL_SOCKET_IFNAME": "eth0", "PYTHONPATH": "a"}
    kept = own_variables(given)
    assert set(outer).isdisjoint(kept)
    assert (kept["CUDA_VISIBLE_DEVICES"], kept["NCCL_SOCKET_IFNAME"]) == ("3", "lo")
    assert kept["PYTHONPATH"] == os.path.abspath("a")


def ended(digest="same", step_ms=2.0, ranks=2, **changes):
    results = [RankResult(rank, digest, True, [step_ms] * 10) for rank in range(ranks)]
    return replace(JobResult(0, results, "", []), **changes)


def incident(family, sample, **changes):
    found = Incident(id="i", family=family, rank=1, verdict=Verdict.REPRODUCED, samples=[Sample(index=sample)])
    return replace(found, **{"replay": ReplaySummary(device="cuda"), "came_from": CameFrom.OWN, **changes})


def asserted(**changes):
    found = incident(Family.CLASS_TARGET, checks.BAD_LABEL, **changes)
    return JobResult(1, [], "RuntimeError: CUDA error: device-side assert triggered", [found])


def with_nan(**changes):
    return ended(incidents=[incident(Family.NON_FINITE, checks.BAD_GRADIENT, **changes)])


def skipped(*families, **changes):
    drops = [incident(family, 0, drop=Drop(family=family, cause="")) for family in families]
    return ended(incidents=drops, **changes)


class CannedJobs:
    def __init__(self, machine, outcomes):
        self.machine, self._outcomes = machine, outcomes

    def bare(self, name, *_arguments, flags=()):
        if isinstance(outcome := self._outcomes.get(name) or ended(ranks=self.machine.ranks), Exception):
            raise outcome
        return outcome

    watched = bare


def verdicts(changes, machine=None):
    good = {"healthy": ended(step_ms=2.5), "assert": asserted(), "nan": with_nan()}
    good["skip"] = skipped(Family.NON_FINITE, Family.INDEX_RANGE, step_ms=3.0)
    return {row.check: row for row in checks.SelfTest(CannedJobs(machine or Machine(8), good | changes)).run()}


def test_the_overhead_is_the_difference_of_the_runs():
    rows = verdicts({})
    assert {name: row.status for name, row in rows.items()} == dict.fromkeys(HELD, "ok")
    assert rows["overhead"].detail.startswith("+0.50 ms on a step of 2.00 ms, and +1.00 ms under skip")


@pytest.mark.parametrize(
    ("changes", "broken", "seen"),
    [
        ({"bare": JobResult(1, [], "OSError: no NCCL\nbye", [])}, ["healthy run"], "without lastgood, the job failed"),
        ({"healthy": ended("other")}, ["healthy run"], "other bits than two runs without lastgood"),
        ({"healthy": ended("other"), "bare-again": ended("third")}, ["healthy run"], "could not tell"),
        ({"healthy": ended(log="lastgood: cannot attach")}, ["healthy run"], "cannot attach"),
        ({"assert": asserted(rank=0)}, ["assert"], "rank 0 was blamed"),
        ({"assert": asserted(samples=[])}, ["assert"], "the samples [] were named"),
        ({"assert": asserted(verdict=Verdict.NOT_REPLAYED)}, ["assert"], "verdict is not_replayed"),
        ({"assert": asserted(replay=ReplaySummary(device="cpu"))}, ["assert"], "did not run on cuda"),
        ({"assert": replace(asserted(), log="")}, ["assert"], "printed no assert"),
        ({"nan": with_nan(came_from=None)}, ["tap"], "came_from None"),
        ({"nan": ended()}, ["NaN", "tap"], "0 incidents"),
        ({"nan": LastgoodError("it did not end")}, ["NaN", "tap"], "did not end"),
        ({"skip": skipped(Family.NON_FINITE)}, ["skip"], "steps were dropped for ['non_finite']"),
        ({"skip": skipped(Family.NON_FINITE, Family.INDEX_RANGE, digest="other")}, ["skip"], "other bits"),
    ],
)
def test_what_did_not_hold_is_told(changes, broken, seen):
    rows = verdicts(changes)
    assert [name for name, row in rows.items() if row.status == "broken"] == broken
    assert all(seen in rows[name].detail for name in broken)


def test_one_gpu_and_an_old_torch_limit_what_is_tried():
    changes = {"healthy": ended(ranks=1), "assert": asserted(rank=0), "nan": with_nan(rank=0, came_from=None)}
    rows = verdicts(changes | {"skip": skipped(Family.NON_FINITE, ranks=1)}, Machine(1, has_guards=False))
    assert {name: row.status for name, row in rows.items() if row.status != "ok"} == dict.fromkeys(
        ("tap", "skip"), "limited"
    )
