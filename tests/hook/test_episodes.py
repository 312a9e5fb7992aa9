from math import nan

import pytest

from lastgood.hook.health.episodes import Episodes
from lastgood.records.faults import StepValues


@pytest.mark.parametrize(("scale", "episodes"), [(1.0, 2), (2.0**-128, 1)])
def test_what_a_collapsed_loss_scale_ruins_is_no_new_episode(scale, episodes):
    health = Episodes()
    for step, now in ((5, 1024.0), (400, scale), (401, scale)):
        assert health.judge(StepValues(loss=nan, gradient_norm=nan, loss_scale=now))
        health.note(step, 0.0)
    assert health.count == episodes
