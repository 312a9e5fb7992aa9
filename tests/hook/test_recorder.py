import collections
import dataclasses
import functools
import json
import os
import random
import signal

import numpy
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader

from lastgood.batches import structure
from lastgood.bundle.writer import BundleWriter
from lastgood.hook.health.episodes import Episodes
from lastgood.hook.state import weights
from lastgood.hook.state.window import MIN_STEPS
from lastgood.intercept.boundary import boundary
from lastgood.records.codec import to_json
from lastgood.records.faults import StepValues
from lastgood.redaction.redactor import Redactor
from lastgood.relay.batch_sealing import add_batch
from lastgood.relay.tail import Tail
from lastgood.replay.runtime.recorded import Recorded
from lastgood.spool import layout
from lastgood.spool.reader import SpoolReader
from lastgood.system.warnings import warn_once
from lastgood.tensors import rng

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Scene:
    image: torch.Tensor
    names: list


class Slotted:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values


def recorded(job, batch):
    job.fetch(batch)
    bundle = job.seal()
    return bundle, bundle.manifest["recording"]["steps"][-1]["batches"][0]


BATCHES = {
    "nested": {"x": (torch.arange(6).view(2, 3), [torch.ones(2, dtype=torch.bfloat16), "é\n"]), 3: float("inf")},
    "named tuple": Pair(torch.tensor([True, False]), numpy.arange(4.0)[::2]),
    "dataclass": Scene(torch.arange(12.0).view(3, 4).t(), ["a", None]),
    "slots": Slotted(torch.tensor([1 + 2j])),
    "empty": [torch.zeros(0, 3), (), {}, torch.tensor(7)],
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_comes_back_with_its_classes_and_values(rig, name):
    bundle, entry = recorded(rig(), BATCHES[name])
    assert entry["lacks"] == []
    again = Recorded(bundle, "cpu").batch(bundle.recording.steps[-1].batches[0], fetch_again=None)
    before, after = structure.take_apart(BATCHES[name]), structure.take_apart(again)
    assert type(again) is type(BATCHES[name]) and after.tree == before.tree
    for path, leaf in before.leaves.items():
        assert type(after.leaves[path]) is type(leaf) and after.leaves[path].dtype == leaf.dtype
        assert after.leaves[path].tolist() == leaf.tolist()


def test_a_batch_is_kept_as_it_was_before_the_script_changed_it(rig):
    job, labels = rig(), torch.tensor([1, 2, 3])
    job.fetch([labels])
    labels.zero_().resize_(100)
    bundle = job.seal()
    assert job.tensors(bundle, bundle.manifest["recording"]["steps"][0]["batches"][0])["batch[0]"].tolist() == [1, 2, 3]


def test_what_is_over_the_budget_goes_largest_first_and_is_named(rig, capsys):
    job = rig(spool_budget=layout.FIXED_BYTES + (1 << 20))
    bundle, entry = recorded(job, {"image": torch.ones(1 << 20), "label": torch.tensor([5])})
    assert entry["lacks"] == ['batch["image"]: it is over the spool\'s budget']
    assert job.tensors(bundle, entry)['batch["label"]'].tolist() == [5]
    assert capsys.readouterr().err.count("lastgood:") == 1


def test_weights_over_the_budget_are_absent_and_the_batches_stay(rig):
    job = rig(width=100_000, spool_budget=layout.FIXED_BYTES + (1 << 20))
    job.step()
    recording = job.seal().manifest["recording"]
    assert recording["weights"] == {"snapshots": [], "absent": "they are over the spool's budget", "note": None}
    assert recording["steps"][0]["batches"][0]["lacks"] == []


def test_large_weights_are_exact_when_a_step_turns_non_finite(rig, monkeypatch):
    monkeypatch.setattr(weights, "SHARE_OF_TIME", 0)
    monkeypatch.setattr(weights, "_FIRST_CREDIT_SECONDS", 0)
    job = rig(width=100_000)
    for number in range(1, 7):
        job.step(poison=number == 5)
    bundle = job.seal(next(job.spool.glob("frozen-*")), "non_finite")
    (snapshot,) = bundle.manifest["recording"]["weights"]["snapshots"]
    assert (snapshot["step"], snapshot["at_fault"]) == (5, True)
    assert torch.equal(job.tensors(bundle, snapshot)["Sequential#0.0.weight"], job.weights[5]["0.weight"])


def test_large_weights_are_those_that_the_step_began_with(rig, monkeypatch):
    monkeypatch.setattr(weights, "SHARE_OF_TIME", 1000)
    job = rig(width=100_000)
    for _ in range(8):
        job.step()
    bundle = job.seal()
    assert bundle.manifest["recording"]["weights"]["snapshots"][-1]["step"] == 8
    for snapshot in bundle.manifest["recording"]["weights"]["snapshots"]:
        kept = job.tensors(bundle, snapshot)
        assert all(
            torch.equal(kept[f"Sequential#0.{name}"], value) for name, value in job.weights[snapshot["step"]].items()
        )


def test_the_spool_stops_growing_and_keeps_the_recent_steps(rig):
    job = rig()
    for _ in range(1200):
        job.step()
    pinned = 2 * MIN_STEPS  # the rig's loss rises, and the onsets of a slow and a sudden rise may both be held
    assert len(os.listdir(job.spool / layout.BATCHES)) <= 10 + pinned
    bundle = job.seal()
    steps = bundle.manifest["recording"]["steps"]
    assert len(steps) >= 8 and steps[-1]["step"] == 1200
    assert all(job.tensors(bundle, step["batches"][0])["batch[1]"][0] == step["step"] for step in steps)


def test_a_reused_file_never_passes_for_the_batch_that_it_held_before(rig, tmp_path):
    job = rig()
    for _ in range(30):
        job.step()
    reader = SpoolReader(job.spool)
    with BundleWriter(tmp_path) as writer:
        entries = [
            add_batch(writer, job.spool, reader.fetches.record(at), f"batches/{at}", Redactor([], {})) for at in (1, 30)
        ]
    assert [entry.lacks for entry in entries] == [["all of it: it had left the spool"], []]


def test_batches_of_one_shape_are_each_recorded_as_they_are(rig):
    job, square = rig(), torch.arange(4.0).view(2, 2)
    for tensor in (square, square.t(), square.int(), square.to_sparse(), torch._neg_view(square), square + 1):
        bundle, entry = recorded(job, {"x": tensor})
        kept = job.tensors(bundle, entry)
        assert not kept if tensor.is_sparse else torch.equal(kept['batch["x"]'], tensor)


@pytest.mark.parametrize("change", ["new data", "new parameter", "transposed", "new type", "moved"])
def test_weights_that_the_script_replaced_are_the_ones_kept(rig, change):
    job = rig()
    job.step(), job.step()
    layer = job.model[0]
    if change == "new parameter":
        layer.weight = torch.nn.Parameter(torch.rand(4, 4))
    elif change == "moved":
        job.model.share_memory()
        layer.weight.data += 1
    elif change == "new type":
        job.model[1].num_batches_tracked = torch.tensor(5, dtype=torch.int32)
    else:
        layer.weight.data = torch.rand(4, 4) if change == "new data" else layer.weight.data.t()
    job.step()
    bundle = job.seal()
    kept = job.tensors(bundle, bundle.manifest["recording"]["weights"]["snapshots"][-1])
    assert all(torch.equal(kept[f"Sequential#0.{name}"], value) for name, value in job.weights[3].items())


def test_the_script_can_free_its_model(rig):
    job = rig()
    job.step()
    storage = StorageWeakRef(job.model[0].weight.untyped_storage())
    job.model = None
    assert storage.expired()


def test_statistics_are_the_steps_own(rig):
    job = rig()
    loss = job.step()
    norm = torch.cat([parameter.grad.flatten() for parameter in job.model.parameters()]).norm()
    job.fetch([torch.tensor([1.0, float("inf"), float("-inf")])])
    step = to_json(SpoolReader(job.spool).statistics(1))
    assert (step["loss"], step["gradient_norm"]) == (loss.item(), pytest.approx(norm.item()))
    assert step["fields"][1] == {
        "name": "batch[1]",
        "dtype": "float32",
        "shape": [3],
        "min": 1,
        "max": 1,
        "non_finite": 0,
    }
    assert list(vars(SpoolReader(job.spool).fetches.record(2).fields[0]).values())[3:] == [
        float("-inf"),
        float("inf"),
        2,
    ]


@pytest.mark.own_error
def test_an_error_in_the_hook_gives_one_warning_and_ends_the_recording(rig, monkeypatch, capsys):
    job = rig()
    job.step()
    monkeypatch.setattr(rng.StateReader, "read", lambda *_: 1 / 0)
    boundary.run(boundary.tracker.fetch_starting, job._pass)
    assert job.forward(job.model) is None and not boundary.tracker.observers
    assert (
        capsys.readouterr().err
        == "lastgood: stopped recording; training goes on: ZeroDivisionError: division by zero\n"
    )


class Alarm:
    def __call__(self, *_):
        raise TimeoutError


@pytest.mark.parametrize("wrap", [lambda function: function, functools.partial, lambda _: Alarm()])
def test_what_the_scripts_signal_handler_raises_inside_the_hook_reaches_the_script(rig, wrap):
    rig()

    def handler(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, wrap(handler))
    try:
        with pytest.raises(TimeoutError):
            boundary.run(signal.raise_signal, signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_rng_states_give_the_same_numbers_again():
    def draw():
        return random.random(), random.gauss(0, 1), numpy.random.rand(), numpy.random.randn(), torch.rand(()).item()

    numpy.random.seed(0)
    for _ in range(3):  # with and without a spare Gaussian
        state = rng.read()
        first = draw()
        rng.restore(state)
        assert rng.read() == state and draw() == first


def test_a_reading_shows_each_generator_alone():
    draws = [random.random, lambda: random.gauss(0, 1), numpy.random.rand, numpy.random.randn, lambda: torch.randn(())]
    for draw in (draw for draw in draws for _ in range(3)):
        before = rng.StateReader().read(b"gpu")
        draw()
        assert before != rng.StateReader().read(b"gpu")
    assert rng.StateReader().read(b"other")["cuda"] == b"other"


@pytest.mark.parametrize(
    "change",
    [
        lambda: random.getrandbits(32 * 624),  # a whole turn, which leaves the position as it was
        lambda: numpy.random.bytes(4 * 624),
        lambda: torch.empty(624, dtype=torch.int32).random_(),
        lambda: random.seed(2),
        lambda: numpy.random.seed(2),
        lambda: torch.manual_seed(2),
        lambda: numpy.random.set_bit_generator(numpy.random.MT19937(2)),
    ],
)
def test_a_reading_shows_a_new_state_at_the_old_position(change):
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
    before = rng.read()
    change()
    assert before != rng.read()


def test_skipped_steps_are_routine_until_the_scale_has_collapsed():
    episodes = Episodes()

    def judged(scale, norm=float("nan")):
        fault = episodes.judge(StepValues(loss=1.0, gradient_norm=norm, loss_scale=scale))
        return fault and fault.non_finite

    assert [judged(2.0**-power) for power in range(30)] == [None] * 30
    assert judged(1.0, norm=1.0) is None
    assert [judged(2.0**-power) for power in range(40)] == [None] * 39 + ["overflow"]
    assert judged(None) == "gradient"


@pytest.mark.parametrize("draw", [random.random, numpy.random.rand])
def test_a_generator_that_wakes_is_read_right_up_to_its_first_draw_and_always_once_it_is_noticed(draw):
    reader = rng.StateReader()
    assert all(reader.read() == rng.read() for _ in range(200))
    draw()
    assert rng.read() in [reader.read() for _ in range(48)]
    for pause in (1, 500, 70):
        assert all(reader.read() == rng.read() for _ in range(pause))
        draw()


def test_a_pass_reads_what_was_seeded_before_it(rig):
    job = rig()
    for _ in range(40):
        job.step()
    numpy.random.seed(7)
    job.open_pass(DataLoader(range(9)))
    job.step()
    bundle = job.seal()
    assert Recorded(bundle, "cpu").rng(bundle.recording.steps[-1].rng)["numpy"] == rng.read()["numpy"]


def test_repeats_of_a_nan_are_rate_limited():
    health = Episodes()
    moments = [(10, 0), (11, 1), (500, 60), (900, 601), (2000, 1300), (3000, 1900)]
    assert [health.note(step, seconds) for step, seconds in moments] == [10, None, None, 900, None, 3000]


def test_a_graver_nan_is_kept_at_once():
    health = Episodes()
    assert health.note(5, 0, trained=False) == 5
    health.streak = None
    assert health.note(50, 1, trained=False) is None
    health.streak = None
    assert health.note(52, 2) == 52
    health.streak = None
    assert [health.note(step, 3) for step in (90, 91, 92)] == [None, 90, None], "it lasts, so the weights are ruined"


def test_a_huge_expanded_view_is_left_out_and_never_made_real(rig):
    _, entry = recorded(rig(), [torch.zeros(1).expand(1 << 40)])
    assert entry["lacks"] == ["batch[0]: it is over the spool's budget"]


@pytest.mark.own_error
def test_a_flood_of_warnings_does_not_hide_that_the_recording_stopped(rig, capsys):
    rig().step()
    for line in range(500):
        warn_once("check", "it failed", about=line)
    boundary.run(lambda: 1 / 0)
    assert capsys.readouterr().err.splitlines()[99:] == [
        "lastgood: it failed",
        "lastgood: stopped recording; training goes on: ZeroDivisionError: division by zero",
    ]


@pytest.mark.parametrize("groups", [13, layout.MAX_RATES + 1])
def test_each_parameter_groups_rate_is_recorded_or_the_user_is_told(rig, capsys, groups):
    job = rig()
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": 1 + at} for at in range(groups)])
    boundary.run(boundary.tracker.optimizer_created, optimizer)
    job.step()
    optimizer.param_groups[12]["lr"] = 0.5
    job.step()
    first, second = (step.rates for step in job.seal().recording.steps)
    assert first == list(range(1, min(groups, layout.MAX_RATES) + 1)) and second[11:13] == [12, 0.5]
    assert ("parameter groups only" in capsys.readouterr().err) == (groups > layout.MAX_RATES)


@pytest.mark.parametrize(("declared", "all_fit"), [(600, True), (6000, False)])
def test_many_limits_reach_the_daemon_as_whole_json(rig, declared, all_fit):
    job = rig(limits=tuple({"field": f"field {at}", "high": at} for at in range(declared)))
    job.step()
    text = Tail(SpoolReader(job.spool), Redactor([], {})).limits()
    sent = [limit["high"] for limit in json.loads(text)["limits"]]
    assert 64_000 < len(text) < 1 << 20 and sent == list(range(declared if all_fit else len(sent)))


def test_memory_that_the_script_has_freed_is_not_read(rig):
    job = rig()
    job.model[0].register_buffer("offloaded", torch.ones(1 << 16))
    job.step()
    job.model[0].offloaded.untyped_storage().resize_(0)
    job.fetch([job.model[0].offloaded])
    job.forward(job.model)
    assert boundary.tracker.observers == (job.recorder,)
    assert "special type" in job.seal().recording.steps[-1].batches[0].lacks[0]
