"""Which limits are learned from a step, and which must not be."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lastgood.batches.structure import take_apart
from lastgood.guards import limits
from lastgood.guards.learning import Learning
from lastgood.intercept.boundary import boundary
from lastgood.records.codec import from_json, to_json
from lastgood.records.limits import PublishedLimit
from lastgood.steps.observer import Observer

TABLE = nn.Embedding(50, 10)


def learned(step, steps=1):
    tracker, learning = boundary.watch(Observer()), Learning()
    known = learning.of("loader", 0)
    try:
        for number in range(steps):
            batch = {
                "x": torch.arange(24).view(4, 6) % 7,
                "y": torch.tensor([1, 0, 3, 2], dtype=torch.int32),
                "n": number,
            }
            followed = learning.follow(known, take_apart(batch).leaves)
            step(batch)
            learning.conclude(followed, 0)
    finally:
        learning.stop()
        assert tracker.observers
        boundary.watch()
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    return [(limit.shown, limit.allowed) for limit in known.limits]


def logits(rows=4):
    return torch.randn(rows, 10)


def test_bounds_come_from_the_model_and_not_from_the_values():
    def step(batch):
        F.cross_entropy(TABLE(batch["x"].to("cpu")).mean(1), batch["y"].long().view(-1), ignore_index=255)

    assert learned(step) == [('batch["x"]', "[0, 49]"), ('batch["y"]', "[0, 9] or 255")]


def test_a_shift_or_a_column_limits_only_that_part():
    def step(batch):
        nn.CrossEntropyLoss()(logits(20), batch["x"][:, 1:].reshape(-1))
        TABLE(batch["x"][:, 0])

    assert learned(step) == [('batch["x"][:, 1:]', "[0, 9] or -100"), ('batch["x"][:, 0]', "[0, 49]")]


CALLS = {
    "[0, 9] or -100": [lambda y: F.cross_entropy(logits(), y), lambda y: F.nll_loss(target=y, input=logits())],
    "[0, 9] or 7": [lambda y: F.cross_entropy(logits(), y, None, None, 7)],
    "[0, 9]": [
        lambda y: F.multi_margin_loss(logits(), y),
        lambda y: F.one_hot(y, 10),
        lambda y: F.one_hot(y, num_classes=10),
        lambda y: torch.gather(logits().requires_grad_(), 1, y.view(4, 1)),
        lambda y: logits().requires_grad_().gather(dim=-1, index=y.view(4, 1)),
    ],
    "[0, 49]": [
        lambda y: F.embedding(y, weight=TABLE.weight),
        lambda y: F.embedding_bag(y.view(2, 2), TABLE.weight),
        lambda y: torch.index_select(index=y, dim=0, input=TABLE.weight),
        lambda y: TABLE.weight.index_select(0, y),
    ],
    "[-50, 49]": [lambda y: TABLE.weight[y]],
    "[0, 1]": [lambda y: F.binary_cross_entropy(torch.rand(0, 4), y.float().expand(0, 4))],
    None: [
        F.one_hot,
        lambda y: F.one_hot(y, -1),
        lambda y: F.cross_entropy(torch.randn(4), y.float()),
        lambda y: logits().index_select(0, y),
        lambda y: logits()[y],
    ],
}


@pytest.mark.parametrize(("allowed", "call"), [(allowed, call) for allowed, calls in CALLS.items() for call in calls])
def test_each_call_gives_its_limit_however_its_arguments_are_passed(allowed, call):
    assert learned(lambda batch: call(batch["y"].long())) == ([('batch["y"]', allowed)] if allowed else [])


def remapped(batch):
    TABLE(batch["x"] + 0)


def clamped(batch):
    TABLE(batch["x"].clamp(max=49))


def masked_in_place(batch):
    batch["x"][batch["x"] == 255] = 0
    TABLE(batch["x"])


def changed_through_a_view(batch):
    batch["x"][0].clamp_(max=49)
    TABLE(batch["x"])


def changed_through_data(batch):
    batch["x"].data.clamp_(max=49)
    TABLE(batch["x"])


def changed_through_numpy(batch):
    batch["x"].numpy().clip(max=49, out=batch["x"].numpy())
    TABLE(batch["x"])


def filtered(batch):
    TABLE(batch["x"][batch["x"] < 50])


def truncated(batch):
    TABLE(batch["x"][:, :4])


def narrowed(batch):
    TABLE(batch["x"].to(torch.uint8).long())


def guarded_by_the_script(batch):
    if batch["x"].max() < 50:
        TABLE(batch["x"])


def caught_by_the_script(batch):
    try:
        TABLE(batch["x"])
    except IndexError:
        TABLE(batch["x"] % 50)


@pytest.mark.parametrize(
    "step",
    [
        *(remapped, clamped, masked_in_place, changed_through_a_view, changed_through_data, changed_through_numpy),
        *(filtered, truncated, narrowed, guarded_by_the_script, caught_by_the_script),
    ],
)
def test_a_field_that_the_script_changes_or_guards_gets_no_limit(step):
    assert learned(step) == []


def test_a_bound_that_changes_from_step_to_step_is_no_limit():
    assert learned(lambda batch: F.one_hot(batch["x"], 10 + batch["n"]), steps=3) == []
    assert learned(lambda batch: F.one_hot(batch["x"], 10), steps=3) == [('batch["x"]', "[0, 9]")]


def test_a_new_model_voids_the_limits():
    learning = Learning()
    known = learning.of("loader", 1)
    known.limits, known.steps, known.generation = [limits.declared("y", 0, 9)], 3, 1
    assert learning.of("loader", 1).limits and not learning.of("loader", 2).limits and known.is_learning


def test_screening_names_the_rows_and_spares_ignored_and_unused_values():
    shifted = limits.Limit('batch["x"]', 0, 9, -100, (((None, None), (1, None)),))
    leaves = {
        'batch["x"]': torch.tensor([[99, 1], [0, -100], [0, 10], [0, -1]]),
        "batch[1]": torch.tensor([0, 1, 0, 1]) / torch.tensor([1, 1, 0, 1]),
    }
    found = [(b.field, b.rows, b.count, str(b.values)) for b in limits.screen(leaves, [shifted], (), 4)]
    assert found == [('batch["x"]', [2, 3], 2, "[-1.0, 10.0]"), ("batch[1]", [2], 1, "[nan]")]
    assert limits.screen(leaves, [], ["batch[1]"], 4) == []
    assert limits.Limit.of(from_json(PublishedLimit, to_json(shifted.published("loader")), "it")) == shifted


def test_large_ids_are_compared_exactly():
    limit = limits.declared(0, 0, 2**24 + 2)
    (breach,) = limits.screen({"batch[0]": torch.tensor([2**24 + 2, 2**24 + 3])}, [limit], (), 2)
    assert breach.rows == [1]
