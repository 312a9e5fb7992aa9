"""The hook against a device that runs behind the host and then faults."""

import math
import shutil

import pytest
import torch

from lastgood.hook.device.exchanges import Exchanges
from lastgood.intercept.boundary import boundary
from lastgood.intercept.collectives import Exchange
from lastgood.records.captures import Ending
from lastgood.records.codec import from_json, to_json
from lastgood.relay.fault_log import step_at_fault
from lastgood.replay.standins.gathers import Gathers
from lastgood.spool.reader import SpoolReader
from lastgood.steps.observer import Observer
from tests.support.held_device import ERROR

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


def test_a_wait_is_noticed(device):
    torch.ones(1, device="cuda").item()
    assert device.other_waits == 1


@pytest.mark.parametrize("lag", [1, 3, 20, 50])
def test_the_failing_step_survives_however_far_the_host_ran_ahead(rig, device, lag):
    job = rig(device)
    for number in range(1, 31 + lag):
        job.step(fault=number == 30, lag=lag)
    device.finish()
    launched = device.runtime.launched.value
    boundary.tell_ending(Observer.failed, RuntimeError(ERROR))
    boundary.tell_ending(Observer.exiting)
    assert (device.other_waits, device.runtime.launched.value) == (0, launched)

    bundle = job.seal()
    steps = {step["step"]: step for step in bundle.manifest["recording"]["steps"]}
    assert [number for number, step in steps.items() if not step["good"]] == list(range(30, 31 + lag))
    assert steps[29]["good"]
    for number in (29, 30):
        assert torch.equal(
            job.tensors(bundle, steps[number]["batches"][0])["batch[1]"], torch.full((3,), float(number))
        )
    snapshots = bundle.manifest["recording"]["weights"]["snapshots"]
    assert snapshots[-1]["step"] == 30
    for snapshot in snapshots:
        kept = job.tensors(bundle, snapshot)
        assert all(
            torch.equal(kept[f"Sequential#0.{name}"], value) for name, value in job.weights[snapshot["step"]].items()
        )


@pytest.mark.parametrize(
    ("ending", "step"),
    [
        ({"how": "fatal_signal"}, 10),
        ({"how": "error", "error": {"on_device": True, "family": None, "peer_lost": False}}, 10),
        ({"how": "error", "error": {"on_device": False, "family": None, "peer_lost": False}}, 40),
        ({"how": "killed"}, 40),
        ({"how": "out_of_memory"}, 40),
    ],
)
def test_a_fault_is_put_in_the_step_of_the_side_that_had_it(rig, device, ending, step):
    job = rig(device)
    for number in range(1, 41):
        job.step(fault=number == 10, lag=2)
    assert step_at_fault(from_json(Ending, ending, "it"), SpoolReader(job.spool).recent_statistics(100)).step == step


def test_a_value_is_taken_when_it_is_given_and_a_non_finite_one_stays(rig, device):
    def track(_loss):
        value = torch.ones(1, requires_grad=True, device="cuda") * 1
        for name, factor in (("later", 2), ("later", 3), ("sticks", math.inf), ("sticks", 1)):
            boundary.tell(Observer.tracked, name, given := value * factor)
            given.zero_()

    job = rig(device)
    for _ in range(6):
        job.step(extra=track)
    fields = SpoolReader(job.spool).statistics(1).fields[-2:]
    assert [(field.name, field.non_finite) for field in fields] == [("later", 0), ("sticks", 1)]
    assert fields[0].max == 3


@pytest.mark.parametrize(("device", "shares"), [(True, True), (False, False)], indirect=["device"])
def test_statistics_arrive_late_and_right(rig, device, shares):
    job = rig(device)
    losses = [
        job.step(extra=lambda loss: boundary.tell(Observer.tracked, "twice", 2 * loss)).detach() for _ in range(10)
    ]
    assert device.other_waits == 0
    steps = to_json(SpoolReader(job.spool).recent_statistics(10))
    assert [step["confirmed"] for step in steps[:5]] == [True] * 5 and not any(s["confirmed"] for s in steps[6:])
    assert [step["loss"] for step in steps[:5]] == [device.peek(loss).item() for loss in losses[:5]]
    assert steps[0]["fields"][-1] == {
        "name": "twice",
        "dtype": "",
        "shape": [],
        "min": 2 * steps[0]["loss"],
        "max": 2 * steps[0]["loss"],
        "non_finite": 0,
    }
    assert steps[7]["loss"] is None and steps[0]["gradient_norm"] > 0
    assert bool(job.seal().manifest["recording"]["weights"]["snapshots"]) == shares


def test_a_nan_that_lands_late_still_freezes_its_own_batch(rig, device):
    job = rig(device)
    for number in range(1, 60):
        job.step(poison=number == 12, lag=6)
    assert device.other_waits == 0
    (frozen,) = job.spool.glob("frozen-*")
    bundle = job.seal(frozen, "non_finite")
    failing = next(step for step in bundle.manifest["recording"]["steps"] if not step["good"])
    assert failing["step"] == 12
    assert torch.equal(job.tensors(bundle, failing["batches"][0])["batch[1]"], torch.full((3,), 12.0))


def test_inputs_that_are_already_on_the_device_are_copied_without_waiting(rig, device):
    job = rig(device)
    for number in range(1, 13):
        job.step(fault=number == 10, lag=2, from_loader=False)
    assert device.other_waits == 0
    bundle = job.seal()
    batches = {step["step"]: step["batches"][0] for step in bundle.manifest["recording"]["steps"]}
    assert torch.equal(job.tensors(bundle, batches[10])['batch["args"][1]'], torch.full((3,), 10.0))
    assert "the device failed before it was copied" in batches[11]["lacks"][0]


def test_a_check_is_read_only_once_its_step_has_landed(rig, device):
    job = rig(device)
    notices = lambda: [SpoolReader(job.spool).events.record(1)]  # noqa: E731
    job.step(extra=lambda loss: boundary.run(boundary.tracker.check, loss >= 0, "never fails"))
    job.step(extra=lambda loss: boundary.run(boundary.tracker.check, loss < 0, "the loss is negative"))
    assert notices() == [None]
    for _ in range(6):
        job.step()
    assert device.other_waits == 0
    assert [(event.kind, event.step, event.message) for event in notices()] == [("check", 2, "the loss is negative")]


def test_meeting_the_fault_first_is_silent_and_is_the_last_use_of_the_device(rig, device, capsys):
    job = rig(device)
    job.step(fault=True)
    device.finish()
    launched = []
    for _ in range(2):
        job.fetch([torch.ones(3, 4), torch.ones(3)])
        job.forward(job.model)
        launched.append(device.runtime.launched.value)
    assert launched[0] == launched[1] and not boundary.tracker.observers
    assert job.recorder.spool.ending.error.family == "unknown_assert"
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("from_loader", [True, False])
def test_a_spool_that_is_deleted_under_queued_copies_is_made_again(rig, device, from_loader):
    job = rig(device)
    for number in range(1, 17):
        job.step(fault=number == 13, from_loader=from_loader)
        if number == 10:
            shutil.rmtree(job.spool)
    device.finish()
    boundary.tell_ending(Observer.failed, RuntimeError(ERROR))

    bundle = job.seal()
    steps = {step["step"]: step for step in bundle.manifest["recording"]["steps"]}
    assert [number for number, step in steps.items() if not step["good"]] == [13, 14, 15, 16]
    for number in (10, 13):
        assert any(tensor.eq(number).all() for tensor in job.tensors(bundle, steps[number]["batches"][0]).values())
    assert bundle.manifest["recording"]["weights"]["snapshots"][-1]["step"] == 13


def test_the_tap_never_waits_for_the_device(device):
    exchanges = Exchanges(device)
    exchanges.pass_starting(None, is_backward=True)
    for value in (1.0, -math.inf, -math.inf):
        exchanges.exchanging(Exchange.REDUCE, [torch.full((16,), value, device="cuda")])
    assert (device.read(exchanges.first_bad()), device.other_waits) == (2, 0)


def test_a_replay_fills_in_shards_after_their_gather_and_before_their_use(device):
    gathers, owner, rows, seen = Gathers(), torch.nn.Module(), torch.zeros(2, 4, device="cuda"), []
    shard = torch.ones(4, device="cuda")
    gathers.recorded[id(owner)] = lambda _: (seen.append(device.is_idle()), shard)[1]
    gathers._fill(owner, rows, 0)
    assert (seen, device.is_idle(), rows.sum(1).tolist()) == ([True], True, [0, 4])
