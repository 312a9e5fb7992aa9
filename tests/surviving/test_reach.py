"""Updates that go round the gate, and a loss scaler that takes no tensor."""

import sys

import pytest

from tests.support.scripts import run
from tests.surviving.test_gate import SKIP

FLAGS = [*SKIP, "--no-replay"]
LOOP = """
    table = torch.ones(3, 3)
    labels[50] = 7
    for x, y in DataLoader(TensorDataset(features, labels), 8):
        loss = (model(x) * table[y + 0]).sum()
"""


def test_with_an_optimizer_in_the_backward_pass_a_bad_batch_fails_as_it_would_bare(space):
    hooks = """
    def step_in_backward(weight):
        optimizers[weight].step()
        weight.grad = None
    optimizers = {weight: torch.optim.SGD([weight], lr=0.01) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(step_in_backward)
    """
    _, report = run(space, hooks + LOOP + "        loss.backward()", flags=FLAGS)
    assert "IndexError" in report and "dropped" not in report
    assert "cannot hold back an update, since an optimizer steps inside the backward pass" in report


def test_with_an_update_that_cannot_be_seen_a_bad_batch_fails_as_it_would_bare(space):
    update = "        model.weight.data -= 0.01 * torch.autograd.grad(loss, model.weight)[0]"
    _, report = run(space, LOOP + update, flags=FLAGS)
    assert "IndexError" in report and "dropped" not in report and "cannot hold back an update" in report


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_scaler_that_was_given_a_device_keeps_its_scale_over_a_dropped_step(space, device):
    script, report = run(
        space,
        f"""
        import sys
        model.to(device := torch.device("{device}"))
        scaler = torch.amp.GradScaler(device, init_scale=4.0)
        features[5] = 1 if "healthy" in sys.argv else float("nan")
        for (x,) in DataLoader(TensorDataset(features[:12]), 2):
            optimizer.zero_grad()
            scaler.scale(model(x.to(device)).mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        print("the scale is", scaler.get_scale(), file=sys.stderr)
        """,
        flags=FLAGS,
    )
    assert "dropped 1 update" in report and "the scale is 4.0" in report
    assert "the scale is 2.0" in space.call(sys.executable, script).stderr


def test_dry_runs_before_training_leave_the_first_step_guarded(space):
    start = """
    for _ in range(3):
        model(torch.ones(1, 4))
    labels[0] = 7
    """
    _, report = run(space, start + LOOP + "        update(loss)", flags=FLAGS)
    assert "dropped the update" in report and "IndexError" not in report and "cannot hold back" not in report
