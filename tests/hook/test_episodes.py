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


OVERFLOW_BETWEEN = """
    import torch

    model = torch.nn.Linear(4, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu")
    for step, rows in enumerate(torch.utils.data.DataLoader(torch.ones(40, 4), 4), 1):
        loss = model(rows).sum() * {5: torch.inf, 6: 1e36, 7: torch.inf, 8: torch.inf}.get(step, 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
"""


def test_a_skipped_overflow_between_bad_losses_leaves_them_one_incident(space):
    assert space.run(space.write(OVERFLOW_BETWEEN), flags=["--no-replay"]).returncode == 0
    assert [entry["step"] for entry in space.ask("list")] == [5]


@pytest.mark.parametrize(("trained", "ruin", "episodes"), [(True, 4, 1), (True, 100, 2), (False, 4, 2)])
def test_a_ruin_soon_after_a_bad_update_is_its_effect(trained, ruin, episodes):
    health = Episodes()
    health.note(2, 0.0, trained=trained)
    health.streak = None
    for step in range(ruin, ruin + 5):
        health.note(step, 0.0)
    assert health.count == episodes
