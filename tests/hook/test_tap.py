import pytest
import torch

from lastgood.hook.device.devices import CpuDevice
from lastgood.hook.device.exchanges import Exchanges
from lastgood.hook.health.provenance import Provenance
from lastgood.intercept.collectives import Exchange
from lastgood.records.kinds import NonFinite
from lastgood.spool.reader import step_values

GOOD, BAD = torch.ones(16), torch.full((16,), -torch.inf)


class Rank:
    def __init__(self, sharded=False):
        self.exchanges, self.provenance = Exchanges(CpuDevice()), Provenance()
        self.exchanges.is_sharded = sharded

    def step(self, forward=(), backward=(), after=(), received=None, fault=NonFinite.GRADIENT, gradients=32):
        if received is not None:
            self.exchanges.exchanging(Exchange.RECEIVE, [received])
        self.exchanges.pass_starting([received], is_backward=False)
        self.send(forward)
        self.exchanges.pass_starting(None, is_backward=True)
        self.send(backward)
        self.exchanges.backward_done()
        self.send(after)
        step, first_bad = self.exchanges.step, int(self.exchanges.first_bad() or 0)
        self.exchanges.end_step(gradients)
        self.provenance.note(step, first_bad)
        self.sent_bad_shards = step_values({"first_bad": first_bad}, step.own_shards).sent_bad_shards
        if fault:
            self.provenance.decide(step, fault)
        else:
            self.provenance.start_over(went_well=True)
        return self.provenance.came_from

    def send(self, exchanges):
        for kind, tensor in exchanges:
            self.exchanges.exchanging(Exchange[kind], [tensor])


BUCKETS = [("REDUCE", GOOD), ("REDUCE", GOOD)]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"backward": [("REDUCE", GOOD), ("REDUCE", BAD)]}, "own"),
        ({"backward": [("REDUCE", GOOD.bfloat16()), ("REDUCE", BAD.half())]}, "own"),
        ({"backward": BUCKETS}, "peer"),
        ({"backward": BUCKETS, "after": [("REDUCE", BAD)]}, "peer"),
        ({"backward": BUCKETS, "gradients": 33}, None),
        ({"backward": [("REDUCE", GOOD), ("REDUCE", GOOD.to_sparse())]}, None),
        ({"backward": BUCKETS, "fault": NonFinite.LOSS}, None),
        ({"forward": [("GATHER", BAD)], "fault": NonFinite.LOSS}, "own"),
        ({"forward": [("GATHER", GOOD)], "backward": [("REDUCE", BAD)]}, "mixed"),
        ({"forward": [("REDUCE", GOOD), ("REDUCE", BAD)], "fault": NonFinite.LOSS}, "mixed"),
        ({"backward": [("REDUCE_SCATTER", GOOD), ("REDUCE", BAD)]}, "mixed"),
        ({"received": GOOD, "forward": [("SEND", BAD)]}, "own"),
        ({"received": BAD, "forward": [("SEND", BAD)], "fault": NonFinite.LOSS}, "peer"),
        ({}, None),
    ],
)
def test_whose_a_nan_is(step, expected):
    assert Rank().step(**step) == expected


def test_a_gradient_that_was_never_shared_is_the_ranks_own():
    rank = Rank()
    rank.step(backward=BUCKETS, fault=None)
    assert rank.step() == "own"


def test_a_victim_stays_one_once_its_weights_are_spoiled():
    rank = Rank()
    rank.step(backward=BUCKETS)
    assert rank.step(backward=[("REDUCE", BAD)], fault=NonFinite.LOSS) == "peer"


def test_infinities_that_good_steps_send_too_show_nothing():
    rank = Rank()
    rank.step(forward=[("SEND", BAD)], fault=None)
    assert rank.step(forward=[("SEND", BAD)]) is None


def test_a_bad_gradient_counts_even_if_this_ranks_shard_of_it_is_finite():
    rank = Rank(sharded=True)
    rank.step(forward=[("GATHER", GOOD)], backward=[("REDUCE_SCATTER", BAD)], fault=None)
    assert rank.sent_bad_shards
