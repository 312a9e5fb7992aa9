"""Each batch is recorded and screened for what it holds, whatever came before it."""

import math

import pytest
import torch

from lastgood.errors import BadBatchError
from lastgood.intercept.boundary import boundary
from lastgood.spool import layout
from lastgood.spool.reader import SpoolReader
from lastgood.steps.observer import Observer
from lastgood.system import documents

DTYPES = "float64 float32 float16 int64 int32 int16 int8 uint8 bool".split()  # noqa: SIM905
SQUARE = torch.tensor([[3.0, -1.5], [0.0, 7.0]])
BATCHES = {
    "each type": [torch.tensor([5, 0, 100, 2]).to(getattr(torch, name)) for name in DTYPES],
    "extremes": (torch.tensor([-(1 << 63), (1 << 63) - 1]), torch.tensor([-128], dtype=torch.int8), SQUARE * 1e37),
    "odd keys": {'a "b"': SQUARE, "y" * 60: torch.tensor(True), "": torch.tensor(-2.5)},
    "part of a storage": [torch.arange(10)[3:6]],
    "beyond the pool": [torch.ones(5 << 20)],
    "NaN": [SQUARE, torch.tensor([1, math.nan])],
    "both infinities": [torch.tensor([math.inf, -math.inf])],
    "transposed": [SQUARE.t()],
    "negated": [torch._neg_view(SQUARE)],
    "bfloat16": [SQUARE.bfloat16()],
    "empty": [SQUARE, torch.zeros(0)],
    "no tensors": {},
    "number keys": {1: SQUARE},
    "with text": [SQUARE, "name"],
    "with a gradient": [SQUARE.clone().requires_grad_()],
    "sparse": [SQUARE.to_sparse()],
    "many": [SQUARE] * 17,
}


def newest(job):
    bundle, fetches = job.seal(), SpoolReader(job.spool).fetches
    entry = bundle.manifest["recording"]["steps"][-1]["batches"][0]
    contents = [bundle.path(name).read_bytes() for name in (f"{entry['path']}.safetensors", entry["built_rng"])]
    described = documents.read(bundle.path(f"{entry['path']}.json"))
    return contents, described, entry["lacks"], repr(fetches.record(fetches.newest()).fields)


@pytest.mark.parametrize("name", BATCHES)
def test_a_second_batch_is_recorded_as_the_first_was(rig, name):
    job, batch = rig(), BATCHES[name]
    job.fetch(batch)
    first = newest(job)
    job.fetch(batch)
    assert newest(job) == first


def test_each_batch_has_its_own_range_whichever_mode_came_first(rig):
    job = rig()
    for number in range(4):
        with torch.inference_mode(number < 2):
            job.fetch([torch.tensor([number, 9], dtype=torch.int16), torch.full((number + 1,), -1.0 - number)])
    assert [list(vars(field).values()) for field in SpoolReader(job.spool).fetches.record(4).fields] == [
        ["batch[0]", "int16", [2], 3, 9, 0],
        ["batch[1]", "float32", [4], -4, -4, 0],
    ]


@pytest.mark.parametrize(
    ("settings", "lacks"),
    [
        ({"batch_contents": False}, "batch[0]: batch contents are switched off"),
        ({"spool_budget": layout.FIXED_BYTES + (1 << 20)}, "batch[0]: it is over the spool's budget"),
    ],
)
def test_a_later_batch_keeps_no_more_than_is_allowed(rig, settings, lacks):
    job = rig(**settings)
    for _ in range(3):
        job.fetch([torch.ones(1 << 18)])
    assert job.seal().manifest["recording"]["steps"][-1]["batches"][0]["lacks"][0] == lacks


@pytest.mark.parametrize("bad", [-1, (1 << 60) + 1, math.nan])
def test_a_limit_declared_late_is_held_to_the_last_unit(rig, bad):
    job = rig(on_fault="stop")
    for _ in range(3):
        job.fetch({"x": SQUARE, "y": torch.tensor([-7])})
    boundary.run(boundary.tracker.declare_limit, "y", 0, 1 << 60, -100)
    for fine in (0, 1 << 60, -100, 5):
        job.fetch({"x": SQUARE, "y": torch.tensor([fine])})
    with pytest.raises(BadBatchError, match=r'batch\["y"\] is outside'):
        job.fetch({"x": SQUARE, "y": torch.tensor([5, bad, 5])})


def test_a_limit_follows_its_field_to_another_position(rig):
    job = rig(on_fault="stop")
    boundary.run(boundary.tracker.declare_limit, "y", 0, 9, None)
    for _ in range(3):
        job.fetch({"x": torch.tensor([50]), "y": torch.tensor([1])})
    with pytest.raises(BadBatchError, match="is outside"):
        job.fetch({"y": torch.tensor([50]), "x": torch.tensor([1])})


def test_limits_are_learned_again_for_a_new_model(rig):
    job = rig(on_fault="stop", learn_limits=True)

    def train(table, label):
        job.fetch(batch := [torch.tensor([0, label, 1])])
        job.forward(table, *batch)
        table(batch[0])

    large, small = torch.nn.Embedding(10, 2), torch.nn.Embedding(5, 2)
    for table, label in [(large, 9)] * 8 + [(small, 4)] * 8:
        train(table, label)
    with pytest.raises(BadBatchError, match=r"before the op ran: .* outside \[0, 4\]"):
        train(small, 5)
    boundary.tell_ending(Observer.exiting)  # or the batch would still be followed in the next test
