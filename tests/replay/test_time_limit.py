"""The user's time limit is for all of a replay's processes together."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from lastgood.bundle.manifest import Bundle
from lastgood.isolation.process import Outcome
from lastgood.records.conclusions import ReplayResult
from lastgood.records.kinds import Family, Verdict
from lastgood.records.replays import ConfirmPlan, ConfirmResult, TrialsResult
from lastgood.replay import driver, exchange, launch
from lastgood.settings import Settings
from lastgood.system import documents


@pytest.fixture
def replay(monkeypatch, tmp_path):
    """Each process takes 250 s of a made-up clock, and gets no further than its start or one more trial."""
    limits, clock = [], SimpleNamespace(now=0.0)

    def run(time_limit, _tick):
        limits.append(time_limit)
        clock.now += min(250, time_limit)
        is_trial = documents.read(tmp_path / exchange.PLAN)["kind"] == "trials"
        result = TrialsResult(outcomes=[True] * len(limits)) if is_trial else ConfirmResult(started=1.0)
        documents.write(tmp_path / exchange.RESULT, result)
        return Outcome(0, "exit", "overlay") if time_limit > 250 else Outcome(None, "time", "overlay")

    sandbox = SimpleNamespace(run=run, close=lambda: None, can_run_again=False)
    monkeypatch.setattr(launch, "Sandbox", lambda *_, **__: sandbox)
    monkeypatch.setattr(driver, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now))

    def make(**settings):
        bundle = Bundle(Path(), {"incident": {"id": "slow"}, "recording": {"steps": [{"step": 1}]}, "files": {}})
        launcher = launch.Launcher(["python"], tmp_path, {}, Settings(**settings), tmp_path)
        return driver.Driver(bundle, launcher, ConfirmPlan(family=Family.NON_FINITE)), limits

    return make


def test_each_process_gets_what_the_earlier_ones_have_left(replay):
    running, limits = replay(replay_time_limit=400)
    found = running.confirm()
    assert limits == [400, 150]
    assert "the time limit of 400 s was reached" in found.reason


def test_the_trials_get_no_limit_of_their_own(replay):
    running, limits = replay(replay_time_limit=1100)
    running.confirm(rerun=False)
    diagnosis = running.diagnose(ReplayResult(verdict=Verdict.REPRODUCED, step=1, last_step=1))
    assert limits == [1100, 850, 600, 350, 100]
    assert "the time limit of 1100 s was reached" in diagnosis.unknown[0]
