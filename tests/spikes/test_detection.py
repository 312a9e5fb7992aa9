"""What counts as a lasting rise, in made-up curves."""

import math
import random

import pytest

from benchmarks.curves import onsets
from lastgood.faults.spikes import Curve


def noisy(level, steps=2000, seed=0, spread=0.03):
    draw = random.Random(seed)
    return [level(step) * draw.lognormvariate(0, spread) for step in range(steps)]


def found(losses):
    return list(onsets([{"step": str(step), "loss": loss} for step, loss in enumerate(losses)]))


def falling(step):
    return 1 + 4 * math.exp(-step / 100)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("spread", [0.0, 0.03, 0.5, 2.0])
def test_noise_is_no_spike(seed, spread):
    assert found(noisy(falling, seed=seed, spread=spread)) == []


@pytest.mark.parametrize(("length", "expected"), [(1, []), (5, []), (8, [1000]), (300, [1000])])
def test_only_a_rise_that_lasts_counts_and_it_points_at_its_onset(length, expected):
    assert found(noisy(lambda step: falling(step) + 3 * (1000 <= step < 1000 + length))) == expected


def test_a_second_spike_counts_once_the_first_is_over():
    assert found(noisy(lambda step: falling(step) + 3 * (step % 600 < 20 and step > 500))) == [600, 1200, 1800]


def test_a_slow_rise_is_found_near_its_beginning():
    (onset,) = found(noisy(lambda step: falling(step) + max(0, step - 1000) / 2000))
    assert 1000 < onset < 1300


@pytest.mark.parametrize("level", [lambda step: 2 if step < 20 else 1e-4 * (1 + 99 * (step > 900)), lambda step: -1.0])
def test_a_loss_near_or_below_zero_has_no_spikes(level):
    assert found([loss + 3 * (loss < 0 and step > 900) for step, loss in enumerate(noisy(level))]) == []


def test_the_onset_is_the_large_gradient_that_came_before_the_rise():
    curve = Curve()
    for step, loss in enumerate(noisy(lambda step: 1 + (step > 510), steps=520)):
        curve.add(step, loss, 100.0 if step == 500 else 1.0)
    assert (curve.rise.onset, curve.rise.lasts) == (500, True)


@pytest.mark.parametrize(("after", "lasts"), [(2.0, False), (5.0, True)])
def test_a_warm_restart_may_undo_some_of_the_training_but_not_all(after, lasts):
    curve = Curve()
    for step, loss in enumerate(noisy(lambda step: falling(step) if step < 800 else after, steps=812)):
        if step == 800:
            curve.expect_restart()
        curve.add(step, loss, 1.0)
    assert bool(curve.rise and curve.rise.lasts) == lasts
