"""The gate against a device that runs behind the host, where no flag can be read without waiting."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lastgood.errors import BadBatchError
from lastgood.guards import kernels
from lastgood.guards.flags import Flags
from lastgood.hook.protection.buffers import SavedBuffers
from lastgood.hook.state.exact_state import ExactState
from lastgood.intercept.boundary import boundary
from lastgood.records.spool import FrozenReason
from lastgood.spool import layout
from lastgood.steps.observer import Observer
from lastgood.system import documents
from tests.preconditions import calls

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


class Job:
    def __init__(self, rig=None):
        torch.manual_seed(0)
        self.rig, self.model = rig, nn.Sequential(nn.Embedding(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
        with rig.device.excusing_waits() if rig else contextlib.nullcontext():
            self.model.cuda()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        boundary.run(boundary.tracker.optimizer_created, self.optimizer)

    def forward(self, shift=0, scale=1.0):
        ids = torch.tensor([1, 2, 5])
        if self.rig:
            self.rig.fetch([ids])
        ids = ids.cuda(non_blocking=True)
        boundary.run(boundary.tracker.forward_starting, self.model, ((ids,), {}))
        loss = F.cross_entropy(self.model(ids + shift), ids % 3) * scale
        if loss.requires_grad:
            boundary.run(boundary.tracker.backward_starting, loss)
            loss.backward()
            boundary.run(boundary.tracker.backward_done)
        if self.rig:
            self.rig.device.next_step(lag=5)

    def update(self, *micro_batches):
        for options in micro_batches or [{}]:
            self.forward(**options)
        boundary.tell(Observer.optimizer_stepping, self.optimizer)
        self.optimizer.step()
        boundary.run(boundary.tracker.optimizer_stepped, self.optimizer)
        self.optimizer.zero_grad()

    def frozen(self):
        folders = sorted(self.rig.spool.glob(f"{layout.FROZEN_PREFIX}*"))
        return [documents.load(FrozenReason, folder / layout.FROZEN_REASON) for folder in folders]

    def assert_has_made(self, updates, micro_batches=1):
        boundary.watch()
        assert self.rig.device.other_waits == 0
        bare = Job()
        for _ in range(updates):
            bare.update(*[{}] * micro_batches)
        torch.testing.assert_close(self.model.state_dict(), bare.model.state_dict(), rtol=0, atol=0)


@pytest.fixture
def job(rig, device, monkeypatch):
    def start(policy):
        made = rig(device, on_fault=policy, is_gated=True)
        for owner, name in ((ExactState, "before"), (SavedBuffers, "restore")):  # after a fault, these may wait
            monkeypatch.setattr(owner, name, device.excusing_waits()(getattr(owner, name)))
        return Job(made)

    return start


def test_healthy_steps_wait_once_for_each_update(job):
    job = job("skip")
    for _ in range(6):
        job.update({}, {}, {})
    assert (job.rig.device.waits, job.frozen()) == (6, [])
    job.assert_has_made(6, micro_batches=3)


@pytest.mark.parametrize(("fault", "cause"), [({"shift": 7}, "embedding was"), ({"scale": float("nan")}, "the loss")])
def test_a_bad_micro_batch_is_found_out_and_its_whole_update_is_dropped(job, fault, cause):
    job = job("skip")
    for update in range(5):
        job.update({}, fault if update in (1, 3) else {}, {})
    (reason,) = job.frozen()
    assert (reason.step, reason.drop.cause[: len(cause)], reason.state.step, reason.state.problem) == (
        5,
        cause,
        5,
        None,
    )
    job.assert_has_made(3, micro_batches=3)


def test_an_evaluation_is_reported_without_a_wait_and_drops_nothing(job, capsys):
    job = job("skip")
    job.update()
    job.model.eval()
    with torch.no_grad():
        for number in range(12):
            job.forward(shift=7 * (number == 2))
    assert (job.rig.device.waits, [(each.step, each.drop.outcome) for each in job.frozen()]) == (1, [(4, "evaluation")])
    assert "step 4 went on, but its metrics are off" in capsys.readouterr().err
    job.model.train()
    job.update()
    job.assert_has_made(2)


def test_stop_raises_before_the_update_of_the_very_step(job):
    job = job("stop")
    job.update()
    with pytest.raises(BadBatchError, match="before the update: embedding was given"):
        job.update({"shift": 7})
    assert [(each.step, each.drop.outcome) for each in job.frozen()] == [(2, "stopped")]
    job.assert_has_made(1)


def test_a_model_that_fails_on_every_batch_stops_the_job(job):
    job = job("skip")
    job.update()
    for _ in range(4):
        job.update({"scale": float("inf")})
    with pytest.raises(BadBatchError, match="The last 5 steps have all failed: the model has diverged"):
        job.update({"scale": float("inf")})
    assert [each.step for each in job.frozen()] == [2]
    job.assert_has_made(1)


def test_gradients_that_the_script_throws_away_do_not_cost_the_next_update(job):
    job = job("skip")
    job.model.eval()
    job.forward(scale=float("nan"))
    job.optimizer.zero_grad()
    job.model.train()
    job.update()
    job.assert_has_made(1)


@pytest.mark.parametrize("has_waited", [False, True])
def test_by_default_the_state_is_written_only_if_the_device_has_finished(job, has_waited):
    job = job("record")
    job.update()
    job.forward(scale=float("nan"))
    if has_waited:
        job.rig.device.finish()
    boundary.tell(Observer.optimizer_stepping, job.optimizer)
    boundary.run(boundary.tracker.optimizer_stepped, job.optimizer)
    for _ in range(7):
        job.forward()
    (reason,) = job.frozen()
    assert (reason.state is not None, job.rig.device.waits, job.rig.device.other_waits) == (has_waited, has_waited, 0)


@pytest.mark.own_error
def test_the_gate_goes_on_when_the_recorder_fails(job, monkeypatch, capsys):
    job = job("skip")
    job.update()
    monkeypatch.setattr(job.rig.recorder.spool.steps, "put", None)
    for update in range(4):
        job.update({"shift": 7 * (update == 2)})
    assert "--on-fault skip goes on, but no further fault will be diagnosed" in capsys.readouterr().err
    job.assert_has_made(4)


def test_a_gate_that_fails_stops_the_job_and_takes_its_guards_away(job, monkeypatch):
    job = job("skip")
    job.update()
    monkeypatch.setattr(job.rig.device, "read", None)
    with pytest.raises(BadBatchError, match=r"since --on-fault skip cannot go on: .*TypeError"):
        job.update()
    job.rig = None
    job.forward(shift=7)
    with pytest.raises(RuntimeError, match="device-side assert"):
        torch.cuda.synchronize()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_guard_adds_a_wait(device, monkeypatch):
    monkeypatch.setattr(calls, "OFFSETS", calls.OFFSETS.cuda())

    def waits_of_each():
        for name, call in (calls.INDEXED | calls.VALUED).items():
            with torch.device("cuda"):
                x, operand = calls.weights(), torch.tensor([0.5] * 4 if name in calls.VALUED else [2, 0, 2, 0])
                before = device.other_waits
                if "sparse" not in name:
                    call(x, operand)
            yield name, device.other_waits - before

    bare = dict(waits_of_each())
    guards = kernels.Guards(flags := Flags(device.holds), lambda: True)
    try:
        assert dict(waits_of_each()) == bare and flags.take() == 0
    finally:
        guards.remove()
